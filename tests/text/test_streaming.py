"""Streamed pieces against the text of all the tokens decoded at once."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import tokenizer_of
from tests import tiny
from tests.serving import CHAT_MODEL
from tokenmill.contracts import Token
from tokenmill.text.arabic import ArabicFilter, tidy
from tokenmill.text.codec import Codec
from tokenmill.text.cursor import Cursor
from tokenmill.text.stops import StopFilter, StopStrings
from tokenmill.text.transcript import Transcript, text_of

WORDS = ["🦩", "龘", " ", "  ", "the", "a", "ab", "\n", "é", ".", "ال", "بال", "كتاب", "،", "؟"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def codec(request):
    return Codec(tiny.tokenizer() if request.param == "sentencepiece" else tokenizer_of(CHAT_MODEL))


def streamed(codec, ids, filters=(), prompt=()):
    transcript, text = Transcript(Cursor.after_prompt(codec, prompt), filters), ""
    for place, token in enumerate(ids, 1):
        transcript.add(Token(token))
        text += text_of(transcript.release(final=place == len(ids)))
    return text


@given(texts, texts, st.integers(1, 30))
def test_prompt_plus_reply_is_all_the_ids_decoded_together(codec, start, rest, limit):
    prompt = codec.encode(f"x{start}", False)
    ids = codec.encode(f" {rest}", False)
    assert codec.decode(prompt) + streamed(codec, ids, prompt=prompt) == codec.decode(prompt + ids)
    cut = streamed(codec, ids[:limit], prompt=prompt)
    assert "\ufffd" not in cut
    assert codec.decode(prompt + ids).startswith(codec.decode(prompt) + cut)


@given(texts, st.integers(0, 20), st.integers(1, 4), st.booleans())
def test_a_stop_string_is_found_wherever_it_lies(codec, text, start, length, keep):
    ids = codec.encode(f"x{text}", False)
    whole = codec.decode(ids)
    stop = whole[start : start + length] or f"{whole[-1]}never"
    stops, taken = StopStrings([stop], Cursor(codec)), 0
    while taken < len(ids) and not stops.matched:
        stops, taken = stops.after(ids[taken]), taken + 1
    before, found, _ = whole.partition(stop)
    assert stops.matched == bool(found)
    assert streamed(codec, ids[:taken], [StopFilter([stop], keep)]) == before + found * keep


@given(texts)
def test_arabic_streams_what_it_gives_whole(codec, text):
    ids = codec.encode(text, False)
    assert streamed(codec, ids, [ArabicFilter()]) == tidy(codec.decode(ids))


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
