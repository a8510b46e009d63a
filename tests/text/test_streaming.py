"""Streamed pieces against the text of all the tokens decoded at once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import tokenizer_of
from tests import tiny
from tests.serving import CHAT_MODEL
from tokenmill.contracts import Token
from tokenmill.text.arabic import ArabicFilter, tidy
from tokenmill.text.stops import StopFilter, StopStrings
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.transcript import Detokenizer, Transcript, fold, parts_of

WORDS = ["🦩", "龘", " ", "  ", "the", "a", "ab", "\n", "é", ".", "ال", "بال", "كتاب", "،", "؟"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def tokenizer(request):
    return Tokenizer(
        tiny.tokenizer() if request.param == "sentencepiece" else tokenizer_of(CHAT_MODEL)
    )


def streamed(tokenizer, ids, filters=(), prompt=()):
    transcript, text = Transcript(Detokenizer.after_prompt(tokenizer, prompt), filters), ""
    for place, token in enumerate(ids, 1):
        transcript.add(Token(token))
        text += fold(parts_of(transcript.release(final=place == len(ids))), "text")
    return text


@given(texts, texts, st.integers(1, 30))
def test_prompt_plus_reply_is_all_the_ids_decoded_together(tokenizer, start, rest, limit):
    prompt = tokenizer.encode(f"x{start}", False)
    ids = tokenizer.encode(f" {rest}", False)
    assert tokenizer.decode(prompt) + streamed(tokenizer, ids, prompt=prompt) == tokenizer.decode(
        prompt + ids
    )
    cut = streamed(tokenizer, ids[:limit], prompt=prompt)
    assert "\ufffd" not in cut
    assert tokenizer.decode(prompt + ids).startswith(tokenizer.decode(prompt) + cut)


@given(texts, st.integers(0, 20), st.integers(1, 4), st.booleans())
def test_a_stop_string_is_found_wherever_it_lies(tokenizer, text, start, length, keep):
    ids = tokenizer.encode(f"x{text}", False)
    whole = tokenizer.decode(ids)
    stop = whole[start : start + length] or f"{whole[-1]}never"
    stops, taken = StopStrings([stop], Detokenizer(tokenizer)), 0
    while taken < len(ids) and not stops.matched:
        stops, taken = stops.after(ids[taken]), taken + 1
    before, found, _ = whole.partition(stop)
    assert stops.matched == bool(found)
    assert streamed(tokenizer, ids[:taken], [StopFilter([stop], keep)]) == before + found * keep


@given(texts)
def test_arabic_streams_what_it_gives_whole(tokenizer, text):
    ids = tokenizer.encode(text, False)
    assert streamed(tokenizer, ids, [ArabicFilter()]) == tidy(tokenizer.decode(ids))


@pytest.mark.parametrize(
    ("text", "tidied"),
    [
        (" ال كتاب جديد ، لل بيت ؟ ", "الكتاب جديد، للبيت؟"),
        ("وال بال ال قلم , نعم ! لا .", "والبالالقلم, نعم! لا."),
        ("قال لي", "قال لي"),
        ("كتاب ال", "كتاب ال"),
    ],
)
def test_arabic_rules(text, tidied):
    assert tidy(text) == tidied
