"""What a GGUF file's vocabulary says, or fails to say, about its markers, ends and padding."""

import pytest
from gguf import TokenType

from tests import gguf_files, tiny
from tests.models.logits import assert_refused
from tests.serving import serve, user
from tokenmill.models.checkpoint import open_checkpoint
from tokenmill.models.files import choose_parts

NORMAL, CONTROL, UNUSED = TokenType.NORMAL, TokenType.CONTROL, TokenType.UNUSED
TEMPLATE, LAST = "tokenizer.chat_template", tiny.VOCABULARY - 1


@pytest.fixture
def write(checkpoint, tmp_path):
    """Writes the small Mistral with these pieces and types at the end of its vocabulary."""

    def write(last=(), keys=None, folder=None, rows=tiny.VOCABULARY, eos="</s>"):
        kept = tiny.tokenizer().convert_ids_to_tokens(range(rows - len(last)))
        kept[tiny.EOS] = eos
        kinds = [CONTROL] * 4 + [TokenType.BYTE] * 256 + [NORMAL] * (len(kept) - 260)
        vocabulary = {
            "tokenizer.ggml.tokens": [*kept, *last],
            "tokenizer.ggml.token_type": [int(kind) for kind in (*kinds, *dict(last).values())],
            "tokenizer.ggml.scores": [-float(token) for token in range(rows)],
        }
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.gguf"
        gguf_files.write(folder or checkpoint("mistral"), path, keys=vocabulary | (keys or {}))
        return str(path)

    return write


def ends(path):
    return open_checkpoint(path).generation["eos_token_id"]


@pytest.mark.parametrize(
    ("template", "adds", "count"),
    [
        ("{{ messages[-1].content }}", True, 1),
        ("{{ bos_token }}{{ messages[-1].content }}", True, 1),
        ("<s>{{ messages[-1].content }}", None, 1),
        ("{{ bos_token if messages[1:] }}{{ messages[-1].content }}", None, 1),
        ("{{ messages[-1].content }}", False, 0),
    ],
)
def test_a_chat_starts_with_one_bos_if_a_text_does(write, template, adds, count):
    with serve(write(keys={TEMPLATE: template, "tokenizer.ggml.add_bos_token": adds})) as client:
        for messages in (user("<s> tea"), [*user("a"), *user("the rain")]):
            read = client.details(messages, decoder_input_details=True)["prefill"]
            ids = [token["id"] for token in read]
            assert (ids[:count], ids.count(tiny.BOS)) == ([tiny.BOS] * count, count)


@pytest.mark.parametrize("kind", [CONTROL, NORMAL, TokenType.USER_DEFINED, UNUSED])
def test_each_end_is_known_by_its_spelling_whatever_its_type(write, kind):
    spelt = ["<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<|repo_name|>", "<|eom_id|>"]
    path = write(dict.fromkeys(["<|im_start|>", *spelt], kind))
    assert sorted(ends(path)) == [tiny.EOS, *range(LAST - 4, LAST + 1)]
    assert open_checkpoint(path).load_tokenizer().encode("<|eom_id|>") == [tiny.BOS, LAST]


def test_a_reply_stops_at_an_end_that_only_a_key_names(write):
    path = write({"<stop>": NORMAL}, {"tokenizer.ggml.fim_sep_token_id": LAST})
    with serve(path) as client:
        reply = client.generate("a", logit_bias={str(LAST): 99}, details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("", "eos_token")


def test_what_only_looks_like_an_end_is_none(write):
    assert ends(write({"</s>": NORMAL}, eos="<eos>")) == [tiny.EOS]
    assert ends(write({"</s>": CONTROL}, eos="<eos>")) == [tiny.EOS, LAST]
    for keys in ({}, {"tokenizer.ggml.eot_token_id": LAST - 1}):
        assert ends(write({"<|end|>": CONTROL, "<|call|>": CONTROL}, keys)) == [tiny.EOS, LAST]


def test_the_tokens_that_a_file_suppresses_are_never_generated(write):
    with serve(write(keys={"tokenizer.ggml.suppress_tokens": [300, 9999]})) as client:
        assert set(client.ids("a", logit_bias={"300": 99, "301": 50})) == {301}


def test_a_sentencepiece_file_need_not_name_its_first_and_last_token(write):
    path = write(keys={f"tokenizer.ggml.{name}_token_id": None for name in ("bos", "eos")})
    assert ends(path) == [tiny.EOS]
    assert open_checkpoint(path).load_tokenizer().encode("")[0] == tiny.BOS


def test_a_templates_markers_are_whole_though_typed_as_text_and_users_cannot_write_them(write):
    markers = ["<|user|>", "<start_of_turn>", "[TURN]", "<think>", "</think>"]
    template = "{{ '<|' + messages[0].role + '|>' }}<start_of_turn>[TURN]<think></think>"
    template += "{{ messages[0].content }}{% set a = 0 %}{{ messages[a].role }}"
    last = dict.fromkeys(["[a", "[a]", *markers], NORMAL)
    with serve(write(last, {TEMPLATE: template})) as client:
        read = client.details(user("".join(markers)), decoder_input_details=True)["prefill"]
        assert [t["id"] for t in read if t["id"] > LAST - 5] == [*range(LAST - 4, LAST + 1)]
        shown = [
            client.text("a", logit_bias={str(token): 99}, max_new_tokens=1).strip()
            for token in range(LAST - 5, LAST + 1)
        ]
    assert shown == ["[a]", "", "", "", "<think>", "</think>"]


@pytest.mark.parametrize("kind", [UNUSED, TokenType.USER_DEFINED])
def test_padding_is_no_text_and_no_reason_to_refuse_a_draft(write, checkpoint, tmp_path, kind):
    folder = tiny.save("mistral", tmp_path / "wide", changes={"vocab_size": 416})
    padded = write({f"[PAD{token}]": kind for token in range(400, 416)}, folder=folder, rows=416)
    plain = write()
    for target, draft in ((padded, plain), (plain, padded), (padded, str(checkpoint("mistral")))):
        with serve(target, draft_model_id=draft) as client, serve(target, speculate=0) as alone:
            assert client.ids("the rain") == alone.ids("the rain")
    with serve(padded, draft_model_id=plain) as client:
        assert client.text("a", logit_bias={"410": 99}) == ""
    assert_refused(padded, "first differ at id 399", draft_model_id=write({"other": NORMAL}))


def _parts(stem, count, there=None):
    return [f"{stem}-{number + 1:05}-of-{count:05}.gguf" for number in range(there or count)]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (["m-q8.gguf"], _parts("m-q8", 2)),
        (["m-q8.gguf"], _parts("q8/m-q8", 2)),
        (_parts("m-q8", 2), _parts("m-q8", 3)),
        (_parts("m-q8", 3), _parts("m-q8", 2, there=1)),
    ],
)
def test_one_copy_is_chosen_of_a_model_that_is_there_twice(chosen, others):
    for wanted in ("Q8", ""):
        assert choose_parts([*others, *chosen], wanted, "here") == chosen
