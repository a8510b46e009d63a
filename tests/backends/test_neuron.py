import json
import shutil
import sys
from functools import partial

import pytest
import torch

from tests import oracle, tiny
from tests.backends.neuron_standin import F16_OVERFLOW, GQA, device
from tests.serving import body, together, user
from tests.tools.models import calls_of, tool
from tokenmill.errors import StartupError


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
    assert "it is hot" in prompt.rpartition("[INST]")[2]


def test_more_jobs_than_cache_lines_and_a_failure_among_them(start, monkeypatch):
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


def test_chat_streams_and_warns(start):
    body = {"messages": user("tea?"), "max_tokens": 6, "temperature": 0, "odd": 1}
    with start() as client:
        reply = client.ok("/v1/chat/completions", body)
        *chunks, _ = client.ok("/v1/chat/completions", body | {"stream": True})
    streamed = "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks)
    assert streamed == reply["choices"][0]["message"]["content"] != ""
    assert "'odd' is unknown" in reply["warnings"][0]


def assert_like_transformers(client, folder, prompt=range(270, 290)):
    tokens = client.tokens([*prompt], temperature=0)
    ids = [token["id"] for token in tokens]
    expected = oracle.logprobs(folder, [*prompt], ids)[range(len(ids)), ids].tolist()
    assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backend", ["neuron", "transformers"])
@pytest.mark.parametrize("variant", ["mistral", "llama3"])
def test_a_checkpoint_that_transformers_5_saved(start, tmp_path, variant, backend):
    original = tiny.save(
        variant, tmp_path / "original", changes={"head_dim": 12, "rope_theta": 1e6}
    )
    folder = shutil.copytree(original, tmp_path / "resaved")
    config = json.loads((folder / "config.json").read_text())
    if "rope_theta" in config:  # transformers 4 is running
        scaling = config.pop("rope_scaling", None) or {"rope_type": "default"}
        config["rope_parameters"] = scaling | {"rope_theta": config.pop("rope_theta")}
        (folder / "config.json").write_text(json.dumps(config))
    newer = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<unk>"]}
    tiny.edit_json(folder / "tokenizer_config.json", backend="tokenizers", **newer)
    with start(model=folder, backend=backend, device="auto" if backend == "neuron" else "cpu") as c:
        assert_like_transformers(c, original)
        assert tiny.token("▁tea") in c.encode("the tea")


def test_the_context_ends_at_a_sliding_window(start, tmp_path):
    folder = tiny.save("mistral", tmp_path / "windowed", changes={"sliding_window": 40})
    with start(model=folder) as client:
        assert client.get("/info").json()["max_total_tokens"] == 40
        assert_like_transformers(client, folder)
    with (
        pytest.raises(StartupError, match="sliding_window"),
        start(model=folder, max_total_tokens=41),
    ):
        pass


def test_shard_over_batch_gives_way_to_what_works(start, checkpoint, caplog):
    with start(neuron_gqa="shard-over-batch", neuron_tp_degree=1) as client:
        assert_like_transformers(client, checkpoint("mistral"))
    assert "using shard-over-heads" in caplog.text


@pytest.mark.parametrize("in_prompt", [True, False])
def test_an_overflow_leaves_nothing_in_its_cache_line(start, checkpoint, tmp_path, in_prompt):
    def with_a_huge_token(weights):
        weights["model.embed_tokens.weight"][99] = F16_OVERFLOW
        return weights

    tiny.edit_weights(
        folder := shutil.copytree(checkpoint("mistral"), tmp_path / "f"), with_a_huge_token
    )
    # The largest prefill can overwrite a prompt, but not all that is decoded after one.
    overflowing = body([5] * 39 + [99] if in_prompt else [5] * 40, logit_bias={"99": 100})
    with start(model=folder, neuron_amp="f16", neuron_buckets="24,40", max_batch_size=1) as client:
        assert client.post("/generate", json=overflowing).status_code == 424
        assert_like_transformers(client, folder)


def test_graphs_whose_decoding_disagrees_with_their_prefill_are_not_served(start):
    device.fault = "decoding"
    with pytest.raises(StartupError, match="a prefill and decoding disagree"), start():
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neuron_buckets": "128,2289"}, "NEURON_BUCKETS has 2289"),
        ({"neuron_buckets": "64", "max_input_tokens": 100}, "MAX_INPUT_TOKENS is above"),
        ({"neuron_tp_degree": 3}, "NEURON_TP_DEGREE must be"),
        ({"neuron_tp_degree": 4}, "does not divide 2 KV heads"),
        ({"neuron_gqa": "replicated-heads", "max_batch_size": 200_000}, "need 37 GiB"),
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
    ("variant", "changes", "message"),
    [
        ("llama3", {}, "head_dim"),
        ("gpt2", {}, "'gpt2' is not"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act"),
        ("mistral", {"num_attention_heads": 6, "num_key_value_heads": 3}, "as all-gather-heads"),
    ],
)
def test_a_model_that_the_sdk_would_misread_is_refused(start, tmp_path, variant, changes, message):
    folder = tiny.save(variant, tmp_path / "model", changes=changes)
    with (
        pytest.raises(StartupError, match=message),
        start(model=folder, neuron_gqa="all-gather-heads"),
    ):
        pass


def test_a_missing_head_is_refused_unless_it_is_tied(start, tmp_path):
    folder = tiny.save("mistral", tmp_path / "model", changes={"tie_word_embeddings": True})
    with start(model=folder) as client:
        assert_like_transformers(client, folder)
    tiny.edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(StartupError, match="lacks the weight lm_head"), start(model=folder):
        pass


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda patch, _: patch.setitem(sys.modules, "transformers_neuronx", None), "pip.repos"),
        (
            lambda patch, _: patch.setattr("tokenmill.backends.neuron.sdk.TRANSFORMERS", "5.1"),
            "4.48",
        ),
        (lambda _, devices: (devices / "neuron0").unlink(), "--device=/dev/neuron0"),
        (lambda _, at: (at / "neuron0").unlink() or (at / "neuron0").mkdir(), "cannot open"),
    ],
)
def test_a_host_that_cannot_run_it_is_told_what_to_do(start, tmp_path, spoil, message):
    with pytest.MonkeyPatch.context() as patch:
        spoil(patch, tmp_path)
        with pytest.raises(StartupError, match=message), start():
            pass
