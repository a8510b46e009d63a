"""`split` and `prefix`, over HTTP."""

import pytest

from tests import tiny
from tests.serving import body, joined, user, wait_until

TASK = "translate English to German: "
LAYOUT = "\n# {}\n\n{} {}\r\n\r\n  - {}\n  2. {}\n\n42\n"
SAID = ["The garden", "Dr. Lee is at home.", "It rains today.", "We drink tea.", "The cat sleeps."]
TEXT = LAYOUT.format(*SAID)
PLAIN = {"do_sample": False, "ignore_eos": True}


@pytest.fixture
def t5(shared):
    return shared("google-t5/t5-small")


@pytest.fixture(params=["t5", "mistral", "memory"])
def client(request, shared, checkpoint, tmp_path_factory):
    if request.param == "memory":
        return shared(
            checkpoint("mistral"), backend="memory", data_dir=tmp_path_factory.mktemp("m")
        )
    return shared(checkpoint(request.param))


def outputs(client, prompts, **options):
    return [reply["generated_text"].strip() for reply in client.generate(prompts, **options)]


def test_the_parts_outputs_stand_in_the_sources_layout(client):
    expected = outputs(client, [f"say: {each}" for each in SAID], **PLAIN)
    reply = client.generate(TEXT, split="sentences", prefix="say: ", details=True, **PLAIN)
    assert reply["generated_text"] == LAYOUT.format(*expected)
    details = reply["details"]
    assert [TEXT[part["start"] : part["end"]] for part in details["parts"]] == SAID
    assert [(p["source"], p["generated_text"]) for p in details["parts"]] == [
        *zip(SAID, expected, strict=True)
    ]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 5 * 12)
    assert details["warnings"][1].startswith("Part 2 of 5, at character 15: The output was cut")


def test_parts_too_small_for_a_sentence_are_warned_of(t5):
    options = {"split": "sentences", "max_new_tokens": 2, "num_beams": 1, "details": True}
    reply = t5.generate(TEXT, truncate=8, **options)
    assert "`truncate` leaves each part only" in reply["details"]["warnings"][0]


def test_streams_lists_and_openai_give_the_same_text(t5):
    options = {"split": "sentences", "prefix": TASK, "max_new_tokens": 40, "num_beams": 1}
    whole = t5.text(TEXT, **options)
    assert whole == LAYOUT.format(
        *outputs(t5, [TASK + s for s in SAID], max_new_tokens=40, num_beams=1)
    )
    frames = t5.frames(TEXT, details=True, **options)
    assert joined(frames) == frames[-1]["generated_text"] == whole
    assert [frame["generated_text"] for frame in frames[:-1]] == [None] * (len(frames) - 1)
    assert [f["latency_ms"] for f in frames] == frames[-1]["details"]["timings"]["token_ms"]
    both = t5.generate([TEXT, SAID[2], TEXT], **options)
    assert [each["generated_text"] for each in both] == [whole, "Es regnet heute.", whole]
    asked = {"prompt": TEXT, "split": "sentences", "prefix": TASK, "temperature": 0}
    reply = t5.ok("/v1/completions", asked)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (whole, "stop")
    assert reply["usage"]["completion_tokens"] == len(frames)
    *chunks, _ = t5.ok("/v1/completions", asked | {"stream": True})
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole


def test_a_conversations_last_message_is_split(small):
    earlier = [*user("tea"), {"role": "assistant", "content": "red"}]
    expected = outputs(small, [[*earlier, *user(f"say: {each}")] for each in SAID], **PLAIN)
    whole = small.text([*earlier, *user(TEXT)], split="sentences", prefix="say: ", **PLAIN)
    assert whole == LAYOUT.format(*expected)


def test_a_text_far_beyond_the_context_and_the_limit_of_prompts(shared, checkpoint):
    client = shared(checkpoint("t5"), max_request_rows=10)
    said = [f"The {'red ' * (n % 7)}kettle is on." for n in range(150)]
    options = {"max_new_tokens": 3, "num_beams": 2}
    expected = {each: client.text(each, **options).strip() for each in set(said)}
    whole = client.text("\n".join(said), split="sentences", **options)
    assert whole == "\n".join(expected[each] for each in said)


@pytest.mark.parametrize("truncate", [None, 60])
def test_chunks_fill_the_input_and_lose_nothing(shared, checkpoint, truncate):
    client, text = shared(checkpoint("t5")), "The rain is on. The tea is red and green.\n\n" * 90
    details = client.details(text, split="chunks", prefix="what: ", truncate=truncate)
    sources, most = [part["source"] for part in details["parts"]], truncate or tiny.CONTEXT
    sizes = [len(client.encode(f"what: {each}")) for each in sources]
    assert " ".join(sources).split() == text.split()
    assert most - 20 < min(sizes[:-1]) <= max(sizes) <= most
    assert not any("The prompt was cut" in warning for warning in details["warnings"])


@pytest.mark.parametrize("wrap", ["\n", "\r\n", "\n> "])
def test_a_chunk_is_read_with_its_paragraphs_and_code_but_without_its_wraps(small, wrap):
    text = "The rain is on the kettle and the{}tea is red.\n\n- Rain.\n```\na\nb\n```\nTea."
    asked = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    plain = small.ok("/v1/completions", asked | {"prompt": text.format(" ")})
    split = small.ok("/v1/completions", asked | {"prompt": text.format(wrap), "split": "chunks"})
    for count in ("prompt_tokens", "completion_tokens"):
        assert split["usage"][count] == plain["usage"][count]
    assert split["choices"][0]["text"] == plain["choices"][0]["text"].strip()


def test_a_default_limit_grows_with_the_part_and_a_given_one_does_not(small):
    text = "the rain is on the kettle and " * 15
    grown = small.details(text, split="sentences", max_new_tokens=None, **PLAIN)
    assert grown["generated_tokens"] == 3 * len(small.encode(text.strip()))
    assert small.details(text, split="sentences", **PLAIN)["generated_tokens"] == 12


def test_an_empty_output_is_told_and_the_layout_survives(small):
    silent = {"split": "sentences", "logit_bias": {str(tiny.EOS): 100}, "details": True}
    frames = small.frames("- Tea.\n- Rain.\n", **silent)
    assert joined(frames) == frames[-1]["generated_text"] == "- \n- \n"
    assert [w.partition(": ")[2] for w in frames[-1]["details"]["warnings"]] == [
        "The model gave nothing for this part."
    ] * 2


@pytest.mark.parametrize(("output", "whole"), [("tea", "tea tea"), ("茶", "茶茶")])
def test_sentences_without_spaces_get_them_where_the_output_has_them(small, output, whole):
    fixed = {"type": "regex", "value": output}
    assert small.text("他来了。她走了。", split="sentences", grammar=fixed) == whole


@pytest.mark.parametrize("text", ["</s></s>\n\nTea.\n\nRain.", "Tea.\n\n</s></s>\n\nRain."])
def test_every_part_is_held_to_the_grammar(small, text):
    """After a part of markers alone, the output's first space is dropped."""
    details = small.details(text, split="sentences", grammar={"type": "regex", "value": "yes|no"})
    assert len(details["parts"]) == len(text.split("\n\n"))
    assert {part["generated_text"] for part in details["parts"]} <= {"yes", "no"}


def test_hanging_up_ends_the_rest(small):
    before, asked = small.metric("tokenmill_generated_tokens_total"), {"split": "sentences"}
    with small.stream(
        "POST", "/generate_stream", json=body("Tea.\n" * 9000, **asked, **PLAIN)
    ) as r:
        lines = r.iter_lines()
        next(lines)
        assert small.text("the rain")  # another caller gets its turn
    wait_until(lambda: not small.metric("tokenmill_active_requests"))
    assert small.metric("tokenmill_generated_tokens_total") - before < 9000 * 12 / 2


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ([5, 6], {}, "`split` needs `inputs` to be text"),
        ([5, 6], {"split": None, "prefix": "a"}, "`prefix` needs `inputs` to be text"),
        (" \n", {}, "cannot be empty"),
        ("a", {"num_beams": 2, "num_return_sequences": 2}, "`num_return_sequences` cannot be"),
        ("a", {"decoder_input_details": True}, "`decoder_input_details` cannot be combined"),
        ("a", {"truncate": 4, "prefix": "the rain is on"}, "no room for a part"),
        ("a" * 500_001, {}, "at most 500000 (MAX_DOCUMENT_CHARACTERS)"),
        ("a\n" * 50_001, {}, "at most 50000 sentences"),
        ("tea " * 600, {"split": None}, "in parts with `split`"),
        (
            "tea " * 9,
            {"split": None, "truncate": 4, "prefix": "the rain is "},
            "would cut `prefix`",
        ),
        (
            user("tea " * 30),
            {"split": None, "truncate": 20, "prefix": "red "},
            "would cut `prefix`",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(small, inputs, options, words):
    assert words in small.refusal(inputs, **{"split": "sentences"} | options)


def test_the_reply_limit_holds(shared, checkpoint):
    client = shared(checkpoint("mistral"), max_reply_tokens=50)
    assert "MAX_REPLY_TOKENS" in client.refusal("Tea.\n" * 5, split="sentences", **PLAIN)


@pytest.mark.parametrize(("side", "kept"), [("left", "night cats"), ("right", "tea rain")])
def test_truncation_keeps_the_prefix(small, side, kept):
    options = {"prefix": "my name ", "truncate": 5, "truncate_side": side}
    read = small.details("tea rain red green night cats", decoder_input_details=True, **options)
    assert [token["id"] for token in read["prefill"]] == small.encode(f"my name {kept}")


def test_what_a_whole_text_loses_is_told(t5):
    text = (
        "The museum opens at nine.\n\nTickets are sold at the door. Children pay half.\n\n"
        "The garden is closed in winter. Dogs must stay outside.\n\nPlease do not take photographs."
    )
    options = {"prefix": TASK, "max_new_tokens": None}
    (warning,) = t5.details(f"{text}\n\n" * 3, split="none", **options)["warnings"]
    assert 'set `split` to "sentences"' in warning
    split = t5.generate(text, split="sentences", details=True, **options)
    assert (split["generated_text"].count("."), split["details"]["warnings"]) == (6, [])
    options["split"] = "none"
    assert "wrote 1 unknown" in t5.details("Changes are not allowed.", **options)["warnings"][0]
    assert "(ł 茶)" in t5.details("Tea is 茶 in Wrocław.", **options)["warnings"][0]
