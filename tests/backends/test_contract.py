"""What every backend must do. A feature that one lacks must be refused by name."""

import base64
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save

from tests import oracle, tiny
from tests.backends.conftest import neuron_host
from tests.serving import body, joined, serve, together

BACKENDS = {
    "decoder": ("mistral", {"quantize": "none"}),
    "decoder-int8": ("mistral", {"threads": 2}),
    "decoder-experts": ("granitemoe", {"quantize": "none"}),
    "memory-experts": ("qwen3_moe", {"backend": "memory", "threads": 2}),
    "seq2seq": ("t5", {"quantize": "none"}),
    "seq2seq-int8": ("m2m_100", {"threads": 2}),
    "memory": ("mistral", {"backend": "memory", "threads": 2}),
    "memory-on-transformers": ("gemma", {"backend": "memory"}),
    "transformers": ("phimoe", {}),
    "transformers-in-turn": ("gpt_neo", {}),
    "transformers-seq2seq": ("blenderbot", {}),
    "neuron": ("mistral", {}),
    "plug-in": ("mistral", {"backend": "examples.plain_backend:PlainBackend"}),
}
_CUDA = {"device": "cuda", "dtype": "float32", "max_batch_size": 8, "max_batch_prefill_tokens": 32}
ON_GPU = {
    "decoder-cuda": ("mistral", _CUDA),
    "seq2seq-cuda": ("t5", _CUDA | {"max_input_tokens": 200}),
    "memory-cuda": ("mistral", _CUDA | {"backend": "memory"}),
    "transformers-cuda": ("gemma", _CUDA),
    "transformers-in-turn-cuda": ("gpt_neo", _CUDA),
}
# What each must refuse. Any other feature must work.
LACKS = {
    "seq2seq": {"embeddings"},
    "neuron": {"beams", "prefill_logprobs"},
    "plug-in": {"embeddings", "prefill_logprobs"},
}
IN_INT8 = ("decoder-int8", "seq2seq-int8", "memory", "memory-experts")
GREEDY = {"temperature": 0, "no_repeat_ngram_size": 0}
PROMPT = [tiny.BOS, *range(270, 290)]


@pytest.fixture(
    scope="module",
    params=[*BACKENDS, *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_GPU)],
)
def backend(request, checkpoint, tmp_path_factory):
    variant, options = (BACKENDS | ON_GPU)[request.param]
    scratch = tmp_path_factory.mktemp("backend")
    with ExitStack() as stack:
        if request.param == "neuron":
            options = stack.enter_context(neuron_host(scratch))
        client = stack.enter_context(serve(checkpoint(variant), data_dir=scratch, **options))
        client.folder, client.info = checkpoint(variant), client.get("/info").json()
        client.seq2seq, client.int8 = (
            variant in (*tiny.SEQ2SEQ, "blenderbot"),
            request.param in IN_INT8,
        )
        client.lacks = LACKS.get("seq2seq" if client.seq2seq else request.param, set())
        yield client


@pytest.fixture
def client(backend):
    yield backend
    backend.assert_unharmed()


def test_info_tells_what_works(client):
    offered = client.info["features"] | {"beams": client.info["max_beams"] > 1}
    lacking = {name for name in ("beams", "embeddings", "prefill_logprobs") if not offered[name]}
    assert (lacking, offered["seq2seq"]) == (client.lacks, client.seq2seq)


def test_logprobs_match_transformers(client):
    tokens = client.tokens(PROMPT, use_memory=False, **GREEDY)[:-1]  # the last may be forced
    ids = [token["id"] for token in tokens]
    expected = oracle.logprobs(client.folder, PROMPT, ids)[range(len(ids)), ids].tolist()
    tolerance = 0.3 if client.int8 else 1e-3
    assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=tolerance)


def test_each_in_a_crowd_gets_its_own_answer(client):
    prompts = [list(range(5, 5 + length)) for length in (1, 2, 127, 1, 128, 129, 200, 3)]
    calls = [
        partial(client.ids, ids, seed=i, temperature=0.8, top_p=1) for i, ids in enumerate(prompts)
    ]
    assert together(*calls) == [call() for call in calls]


def test_a_list_is_answered_in_order(client):
    texts = ["the rain and the night", "a", "what is my name?"]
    assert client.generate(texts, **GREEDY) == [client.generate(text, **GREEDY) for text in texts]


def test_seeds_repeat_and_differ(client):
    sample = partial(client.ids, PROMPT, temperature=2, top_p=1)
    assert sample(seed=0) == sample(seed=0) != sample(seed=1)


def test_a_stream_is_the_same_reply_with_a_timing_for_each_token(client):
    frames = client.frames("the kettle", seed=2, details=True)
    assert joined(frames) == frames[-1]["generated_text"] == client.text("the kettle", seed=2)
    assert frames[-1]["details"]["timings"]["token_ms"] == [frame["latency_ms"] for frame in frames]
    assert [frame["index"] for frame in frames] == list(range(1, len(frames) + 1))


def test_stops_and_ngram_blocking(client):
    letters = {str(tiny.token(letter)): 100 for letter in "abcdef"}
    options = GREEDY | {"logit_bias": letters, "no_repeat_ngram_size": 2}
    ids, text = client.ids(PROMPT, **options), client.text(PROMPT, **options)
    assert len(set(pairwise(ids))) == len(ids) - 1
    assert client.text(PROMPT, stop=[text[3:5]], **options) == text[:5]


def test_output_is_clamped_to_the_context(client):
    if client.seq2seq:
        assert "MAX_INPUT_TOKENS" in client.refusal([5] * (client.info["max_input_tokens"] + 1))
        return
    details = client.details([5] * (tiny.CONTEXT - 3), ignore_eos=True, use_memory=False)
    assert (details["generated_tokens"], details["finish_reason"]) == (3, "length")
    assert str(tiny.CONTEXT) in client.refusal([5] * tiny.CONTEXT)


def test_beams_work_or_are_refused(client):
    if "beams" in client.lacks:
        assert "`num_beams` is not supported by the" in client.refusal(PROMPT, num_beams=2)
        return
    beams = client.details(PROMPT, num_beams=3, num_return_sequences=3)["sequences"]
    assert len({tuple(beam["token_ids"]) for beam in beams}) == 3
    assert joined(client.frames(PROMPT, num_beams=3)) == beams[0]["generated_text"]


def test_prefill_details_work_or_are_refused(client):
    if "prefill_logprobs" in client.lacks:
        assert "`decoder_input_details` is not" in client.refusal(
            PROMPT, decoder_input_details=True
        )
        return
    prefill = client.details(PROMPT, decoder_input_details=True, use_memory=False)["prefill"]
    assert prefill[0]["logprob"] is None
    if not client.seq2seq:
        expected = oracle.logprobs(client.folder, PROMPT[:1], PROMPT[1:])[range(20), PROMPT[1:]]
        assert [token["logprob"] for token in prefill[1:]] == pytest.approx(
            expected.tolist(), abs=0.3
        )


@pytest.mark.parametrize("length", [1, 9])
def test_embeddings_work_or_are_refused(client, length):
    ids = PROMPT[:length]
    vectors = oracle.reference(client.folder).get_input_embeddings()(torch.tensor([ids])).detach()
    if "embeddings" in client.lacks:
        assert "embeddings are not supported" in client.refusal(vectors.tolist())
        return
    packed = {"embeddings": base64.b64encode(save({"x": vectors})).decode()}
    calls = [partial(client.ids, inputs, **GREEDY) for inputs in (vectors.tolist(), packed)]
    assert together(*calls) == [client.ids(ids, **GREEDY)] * 2
    assert client.ids(packed, repetition_penalty=1.2, ignore_eos=True, max_new_tokens=3)
    assert "48 wide, got 2" in client.refusal([[[0.5, 0.5]]])


def test_a_caller_who_hangs_up_frees_everything(client):
    request = body([5], max_new_tokens=500, ignore_eos=True, **GREEDY)
    with client.stream("POST", "/generate_stream", json=request) as response:
        assert next(response.iter_lines()).startswith("data: ")
    client.wait_idle()
