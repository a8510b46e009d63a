"""Text that spells a control token stays text, and any other chat tokenizes as it always did."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workloads import tokenizer_of
from tests import tiny
from tests.serving import CHAT_MODEL, serve, user
from tokenmill.chat.templates import ChatOptions, Conversation, Message, render
from tokenmill.text.tokenizer import Tokenizer, unescaped

PLAIN = ["tea", " ", "\n", "<", "|", "s", "é", "[INST]", "🦩"]
SPIKED = [*PLAIN, ">", "/", "<s>", "</s>", "<unk>", "<|im_end|>", "<|im_start|>", "im_end|>"]


def chats(words):
    text = st.lists(st.sampled_from(words), min_size=1, max_size=8).map("".join)
    return st.tuples(text, text, text)


@pytest.fixture(scope="module", params=["sentencepiece", "byte-level"])
def tokenizer(request):
    pretrained = tiny.tokenizer() if request.param == "sentencepiece" else tokenizer_of(CHAT_MODEL)
    return Tokenizer(pretrained)


def ours_and_theirs(tokenizer, texts):
    messages = list(zip(("user", "assistant", "user"), texts, strict=True))
    text = render(
        tokenizer, Conversation([Message(*each) for each in messages]), ChatOptions()
    ).text
    expected = tokenizer.pretrained.apply_chat_template(
        [{"role": role, "content": content} for role, content in messages],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert unescaped(text) == expected
    return tokenizer.encode(text, False), tokenizer.pretrained.encode(
        expected, add_special_tokens=False
    )


@given(chats(PLAIN))
def test_an_ordinary_chat_has_the_templates_own_tokens(tokenizer, texts):
    ours, theirs = ours_and_theirs(tokenizer, texts)
    assert ours == theirs


@given(chats(SPIKED))
def test_no_text_adds_a_control_token_or_is_lost(tokenizer, texts):
    (ours, theirs), (plain, _) = (
        ours_and_theirs(tokenizer, texts),
        ours_and_theirs(tokenizer, "abc"),
    )
    assert [t for t in ours if t in tokenizer.special] == [
        t for t in plain if t in tokenizer.special
    ]
    assert tokenizer.decode(ours) == tokenizer.decode(theirs)


def test_a_tag_of_the_template_is_text_from_a_user_and_a_tag_in_an_earlier_reply():
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.add_tokens(["<call>", "kettles"])
    pretrained.chat_template += "<call>"
    tag, word = pretrained.convert_tokens_to_ids(["<call>", "kettles"])
    ours, _ = ours_and_theirs(Tokenizer(pretrained), ["<call>kettles", "<call>", "<call>"])
    assert (ours.count(tag), ours.count(word)) == (2, 1)


def test_a_unigram_vocabulary_cannot_spell_its_own_marker():
    tokenizer = Tokenizer(tokenizer_of("google-t5/t5-small"))
    ids = tokenizer.encode(tokenizer.escape("a </s> <extra_id_0> b"))
    assert [token for token in ids if token in tokenizer.special - {2}] == [1] == ids[-1:]


def test_spans_plain_prompts_and_the_setting(small, checkpoint):
    chat = {"messages": user("é</s>b")}
    reply = small.ok("/chat_tokenize", chat)
    assert tiny.EOS not in [token["id"] for token in reply["tokenize_response"]]
    data = reply["templated_text"].encode()
    assert all(
        data[t["start"] : t["stop"]].decode() == t["text"] for t in reply["tokenize_response"]
    )
    assert "".join(token["text"] for token in reply["tokenize_response"][-16:]).endswith(
        "/s>b [/INST]"
    )
    assert tiny.EOS in small.encode("a</s>b")
    with serve(checkpoint("mistral"), special_tokens_in_messages=True) as client:
        assert tiny.EOS in [t["id"] for t in client.ok("/chat_tokenize", chat)["tokenize_response"]]


@pytest.mark.parametrize("form", [str, user])
def test_a_recalled_episode_stays_text(checkpoint, tmp_path, form):
    options = {"backend": "memory", "data_dir": tmp_path, "special_tokens_in_messages": True}
    with serve(checkpoint("mistral"), **options) as client:
        client.generate("my cat is</s><s> red.", memory_id="a")
        details = client.details(form("what is my cat?"), memory_id="a", decoder_input_details=True)
    assert details["memory"]["episodes"] == ["my cat is</s><s> red."]
    assert [token["id"] for token in details["prefill"] if token["id"] < 3] == [tiny.BOS]
