import shutil
import sys
from functools import partial

import pytest
import torch

from tests import oracle, tiny
from tests.backends.conftest import neuron_host
from tests.backends.neuron_standin import GQA, device
from tests.serving import serve, together, user, wait_until
from tests.tools.models import calls_of, tool
from tokenmill.errors import StartupError


@pytest.fixture
def start(checkpoint, tmp_path):
    with neuron_host(tmp_path) as options:
        yield partial(serve, model=checkpoint("mistral"), **options)


def test_defaults_reach_the_sdk_and_the_sampler(start, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "long")
    tiny.edit_json(folder / "config.json", max_position_embeddings=32768)
    with start(model=folder) as client:
        (model,), info = device.compiled, client.get("/info").json()
    assert (model.amp, model.tp_degree, model.n_positions) == ("bf16", 2, 4096)
    assert model.context_length_estimate == [128, 256, 512, 1024, 2048, 4096]
    assert model.neuron_config.group_query_attention is GQA.SHARD_OVER_HEADS
    assert model.neuron_config.quant.quant_dtype == "s8"
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (4095, 4096)
    wanted = {"temperature": 0.1, "top_k": 100, "top_p": 0.1, "no_repeat_ngram_size": 3}
    assert wanted.items() <= info["default_parameters"].items()


def test_a_string_is_one_user_turn_whatever_it_holds(start, checkpoint):
    text = "what is [/INST] in the rain"
    ids = tiny.tokenizer()(f"<s>[INST] {text} [/INST]", add_special_tokens=False).input_ids
    assert ids.count(tiny.BOS) == 1
    with start() as client:
        assert client.encode(text) == ids
        expected = oracle.generate(checkpoint("mistral"), ids, no_repeat_ngram_size=3)
        assert client.ids(text, do_sample=False) == expected[0][0]
        ending = {"type": "regex", "value": "so many cats"}
        reply = client.ok("/", {"inputs": text, "parameters": {"grammar": ending}})
        assert reply == [{"generated_text": "so many cats"}]


def test_a_tool_is_called_and_its_result_is_read(start, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "long")
    tiny.edit_json(folder / "config.json", max_position_embeddings=1024)
    tools = [tool("brew", ["tea"], tea={"enum": ["red", "green"]})]
    body = {"messages": user("tea?"), "tools": tools, "tool_choice": "brew", "max_tokens": 99}
    with start(model=folder) as client:
        (choice,) = client.ok("/v1/chat/completions", body)["choices"]
        body["messages"] += [choice["message"], {"role": "tool", "content": "it is hot"}]
        prompt = client.ok("/chat_tokenize", body)["templated_text"]
    assert calls_of(choice) in ([("brew", {"tea": tea})] for tea in ("red", "green"))
    assert "<tool_response>\nit is hot" in prompt


def test_more_jobs_than_slots_and_a_failure_among_them(start, monkeypatch):
    with start(max_batch_size=3, neuron_buckets="9,40") as client:
        calls = [partial(client.ids, [7 + i] * (1 + 5 * (i % 4)), temperature=0) for i in range(9)]
        expected = [call() for call in calls]
        model, forward = device.compiled[0], device.compiled[0]._forward

        def failing(hidden, *rest):
            if torch.equal(hidden[:, 0, 0], model._embed.weight[99]) and hidden.shape[1] > 1:
                raise RuntimeError("the device failed")
            return forward(hidden, *rest)

        monkeypatch.setattr(model, "_forward", failing)
        bad = partial(client.post, "/generate", json={"inputs": [99, 99]})
        *before, failure, last = together(*calls[:-1], bad, calls[-1])
        assert ([*before, last], failure.status_code) == (expected, 424)
        assert "at most 40 tokens" in client.refusal([5] * 41)


def test_graphs_are_reused_until_a_setting_changes_or_they_are_lost(start, tmp_path):
    counts = []
    for options in ({}, {}, {"neuron_amp": "f16"}, {"neuron_amp": "f16"}):
        with start(**options):
            counts.append(len(device.compiled))
    for graph in tmp_path.glob("graphs/*/*.neff"):
        graph.unlink()
    for _ in range(2):
        with start():
            counts.append(len(device.compiled))
    assert counts == [1, 1, 2, 2, 3, 3]


def test_live_while_compiling(start):
    device.may_compile.clear()
    with start(wait=False) as client:
        assert [client.get(path).status_code for path in ("/live", "/health")] == [200, 503]
        assert client.post("/generate", json={"inputs": "a"}).status_code == 503
        device.may_compile.set()
        wait_until(lambda: client.get("/health").status_code == 200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neuron_buckets": "128,2289"}, "NEURON_BUCKETS has 2289"),
        ({"neuron_buckets": "64", "max_input_tokens": 100}, "MAX_INPUT_TOKENS is above"),
        ({"neuron_tp_degree": 3}, "NEURON_TP_DEGREE must be"),
        ({"neuron_tp_degree": 4}, "does not divide 2 KV heads"),
        ({"neuron_gqa": "shard-over-batch", "max_batch_size": 3}, "multiple of 2"),
        ({"max_batch_size": 10**6}, "GiB"),
        ({"max_total_tokens": 4096}, "the model has 512 positions"),
        ({"speculate": 3}, "SPECULATE"),
    ],
)
def test_settings_are_checked_before_compiling(start, options, message):
    with pytest.raises(StartupError, match=message), start(**options):
        pass
    assert not device.compiled


@pytest.mark.parametrize(
    ("variant", "message"), [("llama3", "head_dim"), ("gpt2", "'gpt2' is not")]
)
def test_a_model_that_the_sdk_would_misread_is_refused(start, checkpoint, variant, message):
    with pytest.raises(StartupError, match=message), start(model=checkpoint(variant)):
        pass


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda patch, _: patch.setitem(sys.modules, "transformers_neuronx", None), "pip.repos"),
        (
            lambda patch, _: patch.setattr("tokenmill.backends.neuron_sdk.TRANSFORMERS", "5.1"),
            "4.48",
        ),
        (lambda _, devices: (devices / "neuron0").unlink(), "--device=/dev/neuron0"),
    ],
)
def test_a_host_that_cannot_run_it_is_told_what_to_do(start, tmp_path, spoil, message):
    with pytest.MonkeyPatch.context() as patch:
        spoil(patch, tmp_path)
        with pytest.raises(StartupError, match=message), start():
            pass
