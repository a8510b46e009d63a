"""Mixtures of experts: the forms in which they are saved, and what runs on top of them."""

import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file, save_file

from tests import adapters, gguf_files, oracle, packed_files, tiny
from tests.models.logits import (
    PROMPT,
    assert_near_on_average,
    assert_refused,
    assert_same_logprobs,
    served,
)
from tests.serving import serve
from tokenmill.kernels.interface import Experts
from tokenmill.models.blocks import parts_of

WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96}


@pytest.mark.parametrize("variant", tiny.MIXTURES)
def test_int8_stays_close(checkpoint, variant):
    with served(checkpoint(variant)) as client:
        assert "int8" in client.get("/info").json()["runtime"]
        assert_near_on_average(client, checkpoint(variant))


@pytest.mark.parametrize("variant", ["mixtral", "granitemoe", "qwen2_moe", "mistral3"])
def test_weights_under_transformers_own_names(tmp_path, variant):
    folder = tiny.save(variant, tmp_path, save_original_format=False)
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, folder, 2e-4)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": False, "attention_bias": True}),
        ("olmoe", {"num_key_value_heads": 4, "norm_topk_prob": True}),
        (
            "glm4_moe",
            {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "use_qk_norm": False},
        ),
        ("mixtral", {"num_experts_per_tok": 4, "head_dim": 20}),
    ],
)
def test_other_settings(tmp_path, variant, changes):
    folder = tiny.save(variant, tmp_path, changes=changes)
    with served(folder, quantize="none") as client:
        assert client.get("/info").json()["backend"] == "decoder"
        assert_same_logprobs(client, folder, 2e-4)


def test_glms_layer_for_a_second_token_is_left_alone(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("glm4_moe"), tmp_path / "model")
    tiny.edit_weights(folder, lambda w: w | {"model.layers.2.eh_proj.weight": torch.ones(4, 8)})
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, checkpoint("glm4_moe"), 2e-4)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "asks for 5 of 4 experts"),
        ("glm4_moe", {"n_group": 5}, "2 of 5 equal groups"),
        ("glm4_moe", {"n_group": 0}, "2 of 0 equal groups"),
        ("glm4_moe", {"n_group": 12, "topk_group": 6}, "6 of 12 equal groups"),
        ("olmoe", {"num_experts": 8}, r"mlp.gate.weight is of shape \[7, 48\]"),
    ],
)
def test_a_config_that_does_not_fit_is_named(checkpoint, tmp_path, variant, changes, message):
    folder = shutil.copytree(checkpoint(variant), tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("variant", "others"),
    [
        ("qwen3_moe", []),
        ("granitemoeshared", ["shared_mlp.input_linear", "shared_mlp.output_linear"]),
        ("qwen2_moe", ["shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"]),
    ],
)
def test_an_adapter_on_attention_and_a_shared_expert(checkpoint, tmp_path, variant, others):
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", *others]
    model = adapters.save(checkpoint(variant), tmp_path, target_modules=layers)
    with served(checkpoint(variant), quantize="none", lora_adapters=f"a={tmp_path}") as client:
        assert_same_logprobs(client, model, 3e-4, "a")
    with served(checkpoint(variant), lora_adapters=f"a={tmp_path}") as client:
        assert_near_on_average(client, model, "a")


def test_an_adapter_on_a_routed_expert_is_named(checkpoint, tmp_path):
    adapters.save(checkpoint("olmoe"), tmp_path, target_modules=["q_proj"])
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    moved = {n.replace("self_attn.q", "mlp.experts.0.up"): t.clone() for n, t in tensors.items()}
    save_file(moved, path)
    assert_refused(tmp_path, "changes layers.0.mlp.experts.0.up_proj")


def packed_formats(client):
    parts = parts_of(client.llm.model.backend.network.decoder)
    mixtures = [part for part in parts if isinstance(part, Experts)]
    return {layer.format for each in mixtures for layer in (*each.ups, each.down)}


def test_experts_keep_their_widths_where_gate_and_up_differ(tmp_path):
    folder = tiny.save("olmoe", tmp_path / "model", changes=WHOLE_BLOCKS)
    floats = gguf_files.write(
        folder, path := tmp_path / "a.gguf", lambda name: Kind.Q5_0 if "gate" in name else Kind.Q4_0
    )
    with served(path) as client:
        assert packed_formats(client) == {"Q4_0", "Q5_0"}
        assert_near_on_average(client, floats)


def test_experts_keep_their_widths_where_only_some_are_reordered(tmp_path):
    source = tiny.save("olmoe", tmp_path / "source", changes=WHOLE_BLOCKS)
    floats = packed_files.write(source, folder := tmp_path / "model", desc_act=True)
    plain = packed_files.write(source, in_order := tmp_path / "plain")
    for target, other in ((folder, in_order), (floats, plain)):
        own = {n: t for n, t in load_file(other / "model.safetensors").items() if "experts.3" in n}
        tiny.edit_weights(target, lambda weights, own=own: weights | own)
    with served(folder) as client:
        assert packed_formats(client) == {"Q4_1"}
        assert_near_on_average(client, floats)


def test_a_draft_model_changes_no_token(checkpoint, tmp_path):
    folder = checkpoint("granitemoe")
    options = {"max_new_tokens": 30, "ignore_eos": True, "no_repeat_ngram_size": 2}
    with serve(folder, speculate=0) as client:
        expected = client.tokens(PROMPT, **options)
    with serve(folder, draft_model_id=tiny.blurred(folder, tmp_path)) as client:
        assert client.tokens(PROMPT, **options) == expected
        assert client.metric("tokenmill_accepted_draft_tokens_total") > 0


def test_granites_memory_gets_the_vectors_that_transformers_would_take(shared, checkpoint):
    folder = checkpoint("granitemoe")
    ours = shared(folder, quantize="none").llm.model.backend.embed(PROMPT)
    assert torch.equal(ours, oracle.reference(folder).get_input_embeddings().weight[PROMPT])
