"""Models with windows or recurrent layers: their published forms, and what runs on top of them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import adapters, oracle, tiny
from tests.models.logits import PROMPT, assert_near_on_average, assert_same_logprobs, served
from tests.serving import serve
from tokenmill.backends.pools import divide
from tokenmill.contracts import CacheCosts, Limits
from tokenmill.errors import StartupError


@pytest.fixture
def unrounded(monkeypatch):
    """The CPU's kernels keep floats as they are. Random delta layers magnify any rounding."""
    formats = pytest.importorskip("tokenmill.kernels.cpu.formats")
    monkeypatch.setattr("tokenmill.kernels.cpu.recorder.FASTEST", formats.FLOAT32)


@pytest.mark.parametrize("variant", tiny.HYBRIDS)
def test_the_recorded_pass_equals_transformers(tmp_path, unrounded, variant):
    # Attention still rounds its values. With every expert chosen, no near-tie turns on that.
    sizes = tiny.VARIANTS[variant][1]
    experts = sizes.get("num_experts") or sizes.get("num_local_experts")
    chosen = {key: experts for key in ("num_experts_per_tok", "top_k_experts") if key in sizes}
    with served(folder := tiny.save(variant, tmp_path, changes=chosen)) as client:
        assert "threads" in client.get("/info").json()["runtime"]
        assert_same_logprobs(client, folder, 0.15)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen3_5_moe", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.3, "conv_L_cache": 4}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("granite4", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("granite4_moe", {"mamba_n_groups": 8, "mamba_conv_bias": False}),
        ("gemma4_e", {"attention_k_eq_v": True, "attention_bias": True, "sliding_window": 600}),
    ],
)
def test_other_settings_under_transformers_own_names(tmp_path, variant, changes):
    folder = tiny.save(variant, tmp_path, changes=changes, save_original_format=False)
    with served(folder, quantize="none") as client:
        assert client.get("/info").json()["backend"] == "decoder"
        assert_same_logprobs(client, folder, 2e-4)


@pytest.mark.parametrize(
    ("variant", "spare"),
    [
        ("qwen3_5-with-vision", "mtp.fc.weight"),
        ("gemma4_e-with-vision", "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("gemma4_e-with-vision", "model.audio_tower.output_proj.weight"),
    ],
)
def test_what_published_files_have_to_spare_is_left_alone(checkpoint, tmp_path, variant, spare):
    folder = shutil.copytree(checkpoint(variant), tmp_path / "model")
    tiny.edit_weights(folder, lambda weights: weights | {spare: torch.ones(4, 8)})
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, checkpoint(variant), 2e-4)


@pytest.mark.parametrize("quantize", ["none", "auto"])
def test_gpt_oss_in_mxfp4(tmp_path, unrounded, quantize):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    wide = tiny.save("gpt_oss", tmp_path / "wide", 0, {"hidden_size": 64, "intermediate_size": 96})
    packed, stored = shutil.copytree(wide, tmp_path / "packed"), {}

    def rounded(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights[name].shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            stored.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
        return weights

    tiny.edit_weights(wide, rounded)
    tiny.edit_weights(packed, lambda w: {n: w[n] for n in w if not n.endswith("_proj")} | stored)
    tiny.edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    with served(packed, quantize=quantize) as client:
        if quantize == "none":
            assert_same_logprobs(client, wide, 2e-4)
        else:
            assert client.get("/info").json()["runtime"].startswith("int4")
            assert_near_on_average(client, wide)


@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        *((name, "all-linear") for name in ("qwen3_5", "lfm2", "gemma4_e")),
        ("qwen3_next", ["q_proj", "in_proj_qkvz", "in_proj_ba"]),
        ("granite4", ["in_proj", "input_linear"]),
    ],
)
def test_adapters_match_peft(checkpoint, tmp_path, variant, targets):
    model = adapters.save(checkpoint(variant), tmp_path, target_modules=targets)
    with served(tmp_path, quantize="none") as client:
        assert client.get("/info").json()["backend"] == "decoder"
        assert_same_logprobs(client, model, 5e-4)


def test_vectors_stand_in_for_tokens_unless_each_layer_needs_the_token(checkpoint):
    folder = checkpoint("qwen3_5")
    vectors = oracle.reference(folder).get_input_embeddings().weight[None, PROMPT].tolist()
    with served(folder) as client:
        assert [client.ids(vectors) for _ in ("cold", "cached")] == [client.ids(PROMPT)] * 2
    with served(checkpoint("gemma4_e")) as client:
        assert "embeddings are not supported" in client.refusal(vectors)


@pytest.mark.parametrize("variant", ["lfm2", "gemma4_e"])
@pytest.mark.parametrize("rule", ["associative", "ema"])
def test_a_memory_works_on_them(checkpoint, variant, rule):
    options = {"memory_id": "m", "update_rule": rule, "do_sample": False}
    with serve(checkpoint(variant), backend="memory") as client:
        before = client.tokens("what is my name?", do_sample=False)
        client.text("my name is red kettle.", **options)
        assert client.tokens("what is my name?", **options) != before
        assert client.tokens("what is my name?", do_sample=False) == before


@pytest.mark.parametrize(
    "costs",
    [
        CacheCosts(131072),
        CacheCosts(81920, 819200, 1024),
        CacheCosts(0, 131072, 4096),
        CacheCosts(65536, state=190_000_000),
        CacheCosts(0, state=20_000_000),
    ],
    ids=["full", "mostly windows", "only windows", "mostly states", "only states"],
)
@pytest.mark.parametrize("gigabytes", [2, 12, 500])
def test_the_pools_fit_and_leave_one_job_its_window_and_states(costs, gigabytes):
    limits, room = Limits(32768, 32767, 9, 256 * 32768, 256, 2048, costs=costs), gigabytes * 10**9
    cells, window_cells, states = divide(room, room, limits, fixed=False)
    assert cells * costs.cell + window_cells * costs.window_cell + states * costs.state <= room
    assert cells >= (32768 if gigabytes > 2 else 2000)
    assert not costs.window or window_cells >= min(cells, costs.window + 1024)
    assert not costs.state or states >= 6


def test_a_draft_model_takes_few_states_and_other_pools_outlast_a_fixed_one():
    limits = Limits(16384, 16383, 9, 262144, 2, costs=CacheCosts(12288, state=25_000_000))
    assert divide(8 * 10**10, 8 * 10**10, limits, fixed=False, rewind=9).states < 50
    assert divide(32 * 10**8, 8 * 10**9, limits, fixed=True).states > 50
    assert divide(10**8, 4 * 10**8, limits, fixed=False).states == 6


def test_an_adapter_may_have_the_keys_that_a_shared_layer_lacks(checkpoint, tmp_path):
    model = adapters.save(checkpoint("gemma4_e"), tmp_path, target_modules=["k_proj"])
    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    spare = {name.replace(".0.", ".2."): each.clone() for name, each in weights.items()}
    save_file(weights | spare, path)
    with served(tmp_path, quantize="none") as client:
        assert_same_logprobs(client, model, 5e-4)


def test_states_that_do_not_fit_stop_the_start():
    limits = Limits(99, 98, 9, 999, 4, costs=CacheCosts(8, state=1000))
    with pytest.raises(StartupError, match="does not fit"):
        divide(5000, 5000, limits, fixed=False)
