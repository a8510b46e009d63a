"""Real models: float32 against transformers, and int8 against float32."""

import re
from pydoc_data.topics import topics

import pytest

from benchmarks.accuracy import divergences
from benchmarks.workloads import EXPERTS, prose, tokenizer_of
from tests import oracle
from tests.serving import CHAT_MODEL, serve, user

T5, FLAN, GPT2 = "google-t5/t5-small", "google/flan-t5-small", "distilbert/distilgpt2"
TEXTS = {
    CHAT_MODEL: "<|im_start|>user\nName a fruit.<|im_end|>\n<|im_start|>assistant\n",
    T5: "translate English to German: The shop is shut.",
    FLAN: "translate English to German: The shop is shut.",
    GPT2: "The harbour",
}
slow, large = pytest.mark.slow, pytest.mark.usefixtures("large_model")


@pytest.mark.parametrize(
    "model", [CHAT_MODEL, T5, pytest.param(FLAN, marks=slow), pytest.param(GPT2, marks=slow)]
)
def test_greedy_text_equals_transformers(shared, model):
    client, tokenizer = shared(model, quantize="none"), tokenizer_of(model)
    ((expected, _),) = oracle.generate(model, tokenizer(TEXTS[model]).input_ids)
    reply = client.generate(TEXTS[model], num_beams=1, details=True)
    assert [token["id"] for token in reply["details"]["tokens"]] == expected
    assert reply["generated_text"] == tokenizer.decode(expected, skip_special_tokens=True)


@slow
@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("model", TEXTS)
def test_beams_equal_transformers(shared, model, length_penalty, early_stopping):
    ids = tokenizer_of(model)(TEXTS[model]).input_ids
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    oracle.assert_same_beams(
        shared(model, quantize="none"), model, ids, num_beams=3, max_new_tokens=16, **options
    )


@slow
@large
def test_bart_large_cnn_follows_its_generation_config():
    model = "facebook/bart-large-cnn"
    ids = tokenizer_of(model)(prose()[:900]).input_ids
    with serve(model, quantize="none") as client:
        oracle.assert_same_beams(
            client, model, ids, num_beams=2, max_new_tokens=60, early_stopping=True
        )


@slow
@large
def test_a_real_mixture_gives_transformers_tokens_and_stays_near_in_int8():
    ids = tokenizer_of(EXPERTS)("The capital of Norway is").input_ids
    network = oracle.reference.__wrapped__(EXPERTS)
    ((expected, _),) = oracle.generate(network, ids)
    assert 0 < divergences("granite", ["rotated int8"], 1024, oracle=network)["rotated int8"] < 0.01
    del network  # it is 5 GB, and so is ours
    with serve(EXPERTS, quantize="none", threads=2) as client:
        assert client.ids(ids) == expected


def test_a_conversation_keeps_its_system_message_and_ends_at_its_marker(real):
    messages = [{"role": "system", "content": "Be terse."}, *user("Name a fruit.")]
    tokenizer = tokenizer_of(CHAT_MODEL)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    reply = real.generate(messages, max_new_tokens=200, decoder_input_details=True)
    assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer(text).input_ids
    assert reply["details"]["finish_reason"] == "eos_token"
    assert "<|" not in reply["generated_text"]


@slow
@large
@pytest.mark.parametrize(
    ("size", "formats", "tokens"),
    [
        ("135M", ["int8", "rotated int8"], 4096),
        ("distilgpt2", ["rotated int8"], 1024),
        ("360M", ["rotated int8"], 4096),
    ],
)
def test_int8_divergence_on_real_text(size, formats, tokens, record_property):
    record_property("mean KL", means := divergences(size, formats, tokens))
    assert all(0 < means[name] <= 0.0035 for name in formats), means


@slow
@pytest.mark.parametrize(("model", "least"), [(T5, 97), (FLAN, 88)])
def test_int8_translations_match_float32(shared, model, least, record_property):
    from sacrebleu import corpus_chrf

    sentences = dict.fromkeys(re.findall(r"[A-Z][a-z]+ [a-zA-Z ,]{50,140}\.", prose(*topics)))
    inputs = [f"translate English to German: {sentence}" for sentence in sentences][:192]
    as_it_stands = {"split": "none", "max_new_tokens": 128}  # so that only the weights are judged
    ours, exact = (
        [
            reply["generated_text"]
            for first in range(0, len(inputs), 48)
            for reply in client.generate(inputs[first : first + 48], **as_it_stands)
        ]
        for client in (shared(model), shared(model, quantize="none"))
    )
    record_property("chrF", score := corpus_chrf(ours, [exact]).score)
    assert len(set(exact)) > 150
    assert score >= least
