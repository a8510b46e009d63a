"""Servers on the card give the answers that they give on the CPU."""

import sys
from contextlib import contextmanager
from functools import partial

import pytest
from gguf import GGMLQuantizationType

from tests import gguf_files, packed_files, tiny
from tests.serving import serve, together

pytestmark = pytest.mark.gpu
# Few and small graphs, since the interpreter runs each of them.
SMALL = {"max_batch_size": 4, "max_batch_prefill_tokens": 24, "max_batch_total_tokens": 400}
SMALL["max_input_tokens"] = 30
ON_A_GPU = "tests.cuda.pretend" not in sys.modules
VARIANTS = (
    [*tiny.DECODERS, *tiny.SEQ2SEQ]
    if ON_A_GPU
    else [
        "qwen2",
        "qwen3",
        "phi3",
        "gemma2",
        "t5-gated",
        "bart",
        "granite",
        "mistral3",
        *tiny.MIXTURES,
        *(variant for variant in tiny.HYBRIDS if "vision" not in variant),
    ]
)
PROMPT = [*range(270, 300)]
OPTIONS = [
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.95, "seed": 1},
    {"mask_tokens": [*range(3, 200)], "logit_bias": {"300": 3}, "min_new_tokens": 3},
    {"grammar": {"type": "regex", "value": "[a-f ]+"}, "temperature": 1.5, "seed": 2},
    {"decoder_input_details": True, "top_n_tokens": 3},
    {"num_beams": 3},
]


@contextmanager
def on_card(folder, **settings):
    with serve(folder, **{"device": "cuda", "dtype": "float32"} | SMALL | settings) as client:
        assert "Triton" in client.get("/info").json()["runtime"]
        yield client


def answer(client, prompt, **options):
    details = client.details(prompt, **{"max_new_tokens": 4, "num_beams": 1} | options)
    tops = [token for top in details.get("top_tokens", ()) for token in top]
    tokens = [*details["prefill"][1:], *details["tokens"], *tops]
    return [token["id"] for token in tokens], [token["logprob"] for token in tokens]


def assert_alike(cpu, gpu, cases):
    """The card gets them all at once, so that its steps mix prompts, beams and single tokens."""
    answers = together(*(partial(answer, gpu, prompt, **options) for prompt, options in cases))
    for (prompt, options), (ids, logprobs) in zip(cases, answers, strict=True):
        expected = answer(cpu, prompt, **options)
        assert (ids, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-3))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family(shared, checkpoint, variant):
    cases = [(PROMPT, {}), ([5], {}), (PROMPT[:9], {"num_beams": 2})]
    with on_card(checkpoint(variant)) as client:
        assert_alike(shared(checkpoint(variant), quantize="none"), client, cases)


@pytest.mark.parametrize("graphs", [True, False])
def test_every_option(shared, checkpoint, graphs):
    cases = [(PROMPT[: 5 + 3 * place], options) for place, options in enumerate(OPTIONS)]
    with on_card(checkpoint("mistral"), enforce_eager=not graphs) as client:
        assert_alike(shared(checkpoint("mistral"), quantize="none"), client, cases)


@pytest.mark.parametrize("variant", ["mistral", "qwen3_5", "gemma3"])
def test_drafts_and_a_cached_prefix(shared, checkpoint, variant):
    folder = checkpoint(variant)
    cases = [([7] * 12, {"logit_bias": {"7": 3}, "max_new_tokens": 9, "repetition_penalty": 0.1})]
    with on_card(folder) as client:
        for _ in range(2):
            assert_alike(shared(folder, quantize="none", speculate=0), client, cases)
        assert client.metric("tokenmill_accepted_draft_tokens_total") > 0
        assert client.metric("tokenmill_prefix_hit_tokens_total") > 0


def test_drafts_under_a_grammar(shared, checkpoint):
    folder, grammar = checkpoint("mistral"), {"type": "regex", "value": "[a-f]0123[a-f]4"}
    cases = [([5], {"grammar": grammar, "max_new_tokens": 7})]
    with on_card(folder) as client:
        assert_alike(shared(folder, quantize="none", speculate=0), client, cases)
        assert client.metric("tokenmill_accepted_draft_tokens_total") > 2


def test_a_draft_model(shared, checkpoint, tmp_path):
    folder = checkpoint("mistral")
    cases = [(PROMPT[:9], {"max_new_tokens": 12} | options) for options in ({}, OPTIONS[1])]
    with on_card(folder, draft_model_id=tiny.blurred(folder, tmp_path)) as client:
        assert_alike(shared(folder, quantize="none", speculate=0), client, cases)
        assert client.metric("tokenmill_accepted_draft_tokens_total") > 2


def test_a_prompt_with_rotations_of_its_own(shared, tmp_path):
    folder = tiny.save("llama-dynamic", tmp_path)
    tiny.edit_json(folder / "config.json", max_position_embeddings=20)
    with on_card(folder) as client:
        assert_alike(shared(folder, quantize="none"), client, [(PROMPT, {}), (PROMPT[:25], {})])


def test_a_memory_is_read_and_written(checkpoint, tmp_path):
    def turns(client):
        options = {"memory_id": "m", "do_sample": False}
        return [
            answer(client, "my name", update_rule=rule, **options) for rule in ("surprise", "ema")
        ]

    folder, settings = checkpoint("mistral"), {"backend": "memory", "memory_max_norm": 0}
    settings["memory_recall_tokens"] = 0
    with serve(folder, quantize="none", data_dir=tmp_path / "cpu", **settings) as client:
        expected = turns(client)
    assert expected[0] != expected[1]
    with on_card(folder, data_dir=tmp_path / "gpu", **settings) as client:
        assert turns(client) == [(ids, pytest.approx(each, abs=1e-3)) for ids, each in expected]


def test_slots_are_learned_and_read(checkpoint, tmp_path):
    def scores(client):
        options = {"memory_id": "m", "do_sample": False, "max_new_tokens": 2}
        client.generate(PROMPT[:12], update_rule="associative", **options)
        read = client.details(PROMPT[:8], update_rule="none", decoder_input_details=True, **options)
        return [token["logprob"] for token in read["prefill"][1:] + read["tokens"]]

    folder = checkpoint("mistral")
    with serve(
        folder, backend="memory", quantize="none", data_dir=tmp_path / "cpu", **SMALL
    ) as client:
        expected = scores(client)
    assert min(expected[-2:]) > -2  # by itself, the model is far less sure
    with on_card(folder, backend="memory", data_dir=tmp_path / "gpu") as client:
        assert scores(client) == pytest.approx(expected, abs=0.05)  # keys may round otherwise


@pytest.mark.parametrize(("quantize", "tolerance"), [("none", 0.02), ("int8", 0.15)])
def test_narrow_weights_stay_near(shared, checkpoint, quantize, tolerance):
    scored = partial(answer, prompt=PROMPT, decoder_input_details=True, max_new_tokens=1)
    _, expected = scored(shared(checkpoint("llama-tied-biased"), quantize="none"))
    with on_card(checkpoint("llama-tied-biased"), dtype="float16", quantize=quantize) as client:
        assert scored(client)[1] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("source", ["gptq", "gguf"])
def test_4_bit_checkpoints(shared, tmp_path, source):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    folder, model = (
        tiny.save("llama", tmp_path / "source", changes=sizes),
        tmp_path / f"model.{source}",
    )
    if source == "gptq":
        floats = packed_files.write(folder, model, desc_act=True)
    else:
        floats = gguf_files.write(folder, model, lambda _: GGMLQuantizationType.Q4_1)
    with on_card(model) as client:
        assert client.get("/info").json()["runtime"].startswith("int4")
        assert_alike(shared(floats, quantize="none"), client, [(PROMPT, {})])


@pytest.mark.parametrize("variant", ["mistral", "t5"])
def test_adapters(shared, checkpoint, tmp_path, variant):
    adapters = pytest.importorskip("tests.adapters", reason="needs PEFT")
    adapters.save(checkpoint(variant), tmp_path / "a")
    adapters.save(checkpoint(variant), tmp_path / "b", target_modules=["embed_tokens", "lm_head"])
    listed = f"a={tmp_path / 'a'},b={tmp_path / 'b'}"
    cases = [(PROMPT[:9], {"adapter_id": name}) for name in ("a", None, "b")]
    with on_card(checkpoint(variant), lora_adapters=listed) as client:
        assert_alike(
            shared(checkpoint(variant), quantize="none", lora_adapters=listed), client, cases
        )


@pytest.mark.pretend
def test_any_mix_of_options_takes_two_uploads_and_one_read_back(checkpoint, card):
    device = card()
    with on_card(checkpoint("mistral"), max_batch_size=8) as client:
        device.counts.clear()
        together(*(partial(answer, client, [5, 6], **options) for options in OPTIONS))
    steps = device.counts["replays"]
    assert steps >= 4
    transfers = {name: n for name, n in device.counts.items() if name not in ("eager", "graphed")}
    assert transfers == {"replays": steps, "uploads": 2 * steps, "read-backs": steps}
