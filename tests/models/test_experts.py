"""Mixtures of experts: the forms in which they are saved, and what runs on top of them."""

import shutil

import pytest
import torch

from tests import adapters, oracle, tiny
from tests.models.logits import (
    PROMPT,
    assert_near_on_average,
    assert_refused,
    assert_same_logprobs,
    served,
)
from tests.serving import serve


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
        ("olmoe", {"num_experts": 8}, r"mlp.gate.weight is of shape \[7, 48\]"),
    ],
)
def test_a_config_that_does_not_fit_is_named(checkpoint, tmp_path, variant, changes, message):
    folder = shutil.copytree(checkpoint(variant), tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("variant", ["granitemoe", "qwen3_moe"])
def test_an_adapter_on_the_attention_layers(checkpoint, tmp_path, variant):
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = adapters.save(checkpoint(variant), tmp_path, target_modules=layers)
    with served(checkpoint(variant), quantize="none", lora_adapters=f"a={tmp_path}") as client:
        assert_same_logprobs(client, model, 3e-4, "a")
    with served(checkpoint(variant), lora_adapters=f"a={tmp_path}") as client:
        assert_near_on_average(client, model, "a")


def test_an_adapter_on_a_gated_shared_expert_is_named(checkpoint, tmp_path):
    adapters.save(checkpoint("qwen2_moe"), tmp_path, target_modules=["shared_expert.up_proj"])
    assert_refused(tmp_path, "changes layers.0.mlp.shared_expert.up_proj")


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
