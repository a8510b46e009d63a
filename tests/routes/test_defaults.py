"""The obvious call, with no special parameter, gives the right result."""

import shutil

import pytest
from huggingface_hub import snapshot_download

from tests import tiny
from tests.serving import joined, serve, user

TASK = "translate English to German: "
SAID = ["Your trial ends on Friday.", "We will send you a reminder.", "Thank you for your trust."]
LETTER = "{} {}\n\n{}\n".format(*SAID)
OWN_LIMIT = {"max_new_tokens": None}


@pytest.fixture
def t5(shared):
    return shared("google-t5/t5-small")


@pytest.fixture
def german(t5):
    return "{} {}\n\n{}\n".format(*(t5.text(TASK + each, **OWN_LIMIT) for each in SAID))


def completed(client, prompt, **options):
    return client.ok("/v1/completions", {"prompt": prompt} | options)["choices"][0]["text"]


def test_a_translation_is_split_by_sentences_on_every_route(t5, german):
    assert t5.text(TASK + LETTER, **OWN_LIMIT) == german
    assert t5.text(LETTER, prefix=TASK, **OWN_LIMIT) == german
    assert t5.text(TASK + LETTER, split="sentences", **OWN_LIMIT) == german
    assert t5.text(f" {TASK.strip()}{LETTER}", truncation=True, **OWN_LIMIT) == german
    assert joined(t5.frames(TASK + LETTER, **OWN_LIMIT)) == german
    assert t5.ok("/", {"inputs": TASK + LETTER}) == [{"generated_text": german}]
    assert completed(t5, TASK + LETTER) == german
    parts = t5.details(TASK + LETTER, **OWN_LIMIT)["parts"]
    assert [(TASK + LETTER)[part["start"] : part["end"]] for part in parts] == SAID


@pytest.mark.parametrize(
    "task",
    ["translate english to german:", "translate English to German ", "Translate to German: "],
)
def test_a_task_is_put_in_the_wording_that_the_model_knows(t5, german, task):
    assert t5.text(task + LETTER, **OWN_LIMIT) == german
    assert t5.tokens(SAID[0], prefix=task) == t5.tokens(TASK + SAID[0])


def test_split_none_runs_the_text_whole(t5):
    whole = t5.details(TASK + LETTER, split="none", num_beams=2, num_return_sequences=2)
    as_ids = t5.details(t5.encode(TASK + LETTER), num_beams=2, num_return_sequences=2)
    assert whole["sequences"] == as_ids["sequences"]


def test_each_prompt_of_a_list_is_treated_as_it_is_alone(t5):
    prompts = [f"summarize: {LETTER}", TASK + LETTER, TASK + SAID[0], f"{TASK}```\nmake\n```"]
    alone = [t5.text(each) for each in prompts]
    together = t5.generate(prompts, details=True)
    assert [each["generated_text"] for each in together] == alone
    assert ["parts" in each["details"] for each in together] == [False, True, False, False]
    *chunks, _ = t5.ok("/v1/completions", {"prompt": prompts, "max_tokens": 12, "stream": True})
    streamed = [""] * 4
    for chunk in chunks:
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == alone


def test_a_text_without_prose_is_copied(t5):
    code = "```\nmake all\n```\n"
    frames = t5.frames(TASK + code, details=True)
    assert joined(frames) == frames[-1]["generated_text"] == t5.text(TASK + code) == code


def test_warnings_are_in_the_body_whenever_there_are_any(t5):
    lossy = f"{TASK}Мы пьём чай."
    warnings = t5.details(lossy)["warnings"]
    assert "letters that the tokenizer lacks" in warnings[0]
    assert t5.generate(lossy)["warnings"] == t5.frames(lossy)[-1]["warnings"] == warnings
    assert t5.ok("/", {"inputs": lossy})[0]["warnings"] == warnings
    assert t5.generate(f"{TASK}Hello.").keys() == {"generated_text"}


def test_several_sequences_need_one_sentence(t5):
    several = {"num_beams": 3, "num_return_sequences": 3}
    for sentence in (SAID[0], f"- {SAID[0]}"):
        assert len(t5.details(TASK + sentence, **several)["sequences"]) == 3
    assert 'or set `split` to "none"' in t5.refusal(TASK + LETTER, **several)


def test_a_long_sentences_translation_is_not_cut_by_the_default_limit(t5):
    sentence = TASK + "The " + "very old, " * 30 + "garden is closed."
    details = t5.details(sentence, num_beams=1, ignore_eos=True, **OWN_LIMIT)
    assert ("parts" in details, details["generated_tokens"]) == (
        False,
        3 * len(t5.encode(sentence)),
    )


def test_a_seq2seq_model_keeps_its_decoding_on_openais_route(t5):
    long = "Your payment was declined by the bank, so please try another card or call us tomorrow."
    expected = t5.details(TASK + long, **OWN_LIMIT)
    reply = t5.ok("/v1/completions", {"prompt": TASK + long})
    assert reply["choices"][0]["text"] == expected["sequences"][0]["generated_text"]
    assert reply["usage"]["completion_tokens"] == expected["generated_tokens"] > 16
    assert completed(t5, TASK + long, temperature=2, seed=1) != reply["choices"][0]["text"]


@pytest.mark.parametrize("split", [None, "none", "sentences"])
@pytest.mark.parametrize(
    "task",
    [
        "translate English to Spanish: ",
        "Translate German to English:",
        "translate to Dutch:",
        "translate English to Dutch ",
    ],
)
def test_a_pair_that_the_model_lacks_is_refused(t5, task, split):
    pairs = "only English to German, English to French, English to Romanian"
    assert pairs in t5.refusal(task + SAID[0], split=split)
    assert f"`prefix` starts with {task.strip()!r}" in t5.refusal(SAID[0], prefix=task, split=split)


@pytest.mark.parametrize("model", ["instructed", "fine-tuned"])
def test_a_model_that_only_inherits_its_tasks_takes_any_pair(tmp_path, model):
    folder = "google/flan-t5-small"
    if model == "fine-tuned":
        wanted = ["*.json", "*.safetensors", "*.model"]
        original = snapshot_download("google-t5/t5-small", allow_patterns=wanted)
        folder = shutil.copytree(original, tmp_path / "tuned")
        tiny.edit_json(folder / "config.json", _name_or_path="t5-small")
    with serve(folder, quantize="none") as client:
        details = client.details("Translate German to English: Am 3. Mai kam er. Es regnete.")
    assert [part["source"] for part in details["parts"]] == ["Am 3. Mai kam er.", "Es regnete."]


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        ({}, {"temperature": 0.2}),
        ({"do_sample": True}, {"temperature": 0.2}),
        ({"top_k": -1}, {"temperature": 0.2}),
        ({"do_sample": True, "temperature": 1.5, "top_k": 4}, {"temperature": 1.5, "top_k": 4}),
        ({"top_p": 0.6}, {"top_p": 0.6}),
        ({"do_sample": False, "temperature": 1.5}, {"temperature": 0}),
    ],
    ids=str,
)
def test_the_checkpoints_sampling_holds_on_openais_routes(checkpoint, tmp_path, stated, meant):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "copy")
    tiny.edit_json(folder / "generation_config.json", **stated)
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0}
    asked = {"messages": user("tea"), "max_tokens": 40, "seed": 3, "logprobs": True}
    with serve(folder) as client:
        default, told, unfiltered = (
            client.ok("/v1/chat/completions", asked | options)["choices"]
            for options in ({}, neutral | meant, neutral)
        )
        raw = client.tokens(user("tea"), temperature=0, top_n_tokens=5, max_new_tokens=1)[0]
        first = client.ok("/v1/chat/completions", asked | {"top_logprobs": 1})["choices"][0]
    assert default == told != unfiltered
    best = first["logprobs"]["content"][0]["top_logprobs"][0]
    assert best["logprob"] == pytest.approx(raw["logprob"])
