"""GGUF files of the families with recurrent layers, or with windows beside full attention."""

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from safetensors.torch import load_file

from tests import gguf_files, tiny
from tests.models.logits import assert_near_on_average, assert_refused, assert_same_logprobs, served
from tokenmill.kernels.low_bit import LowBit
from tokenmill.kernels.matrices import row_runs
from tokenmill.models.checkpoint import open_checkpoint

# What llama.cpp takes for granted about these, since a file does not say.
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
USUAL = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _DELTA),
    "qwen3_next": _DELTA | {"mlp_only_layers": []},
    "lfm2": {"conv_bias": False, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"head_dim": 12, "routed_scaling_factor": 1.0},
    "granite4": {"intermediate_size": 20},
    "granite4_moe": {"mamba_proj_bias": False},
    **{name: {} for name in ("gemma4", "gemma4_e", "gemma4_moe")},
    "gpt_oss": {"swiglu_limit": 7.0},
}
_BLOCKS = {"hidden_size": 64, "intermediate_size": 64}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_WIDE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_JOINED = ("attn_qkv_gate", "ssm_beta_alpha")
# Converters have changed, and have options, so some layers come joined or apart.
FORMS = [
    *((variant, ()) for variant in USUAL),
    ("qwen3_5", (*_JOINED, "attn_qkv")),
    ("qwen3_next", ("ssm_in", "ffn_gate_up_exps")),
    ("gemma4_e", ("attn_qkv",)),
    ("gpt_oss", ("attn_qkv",)),
]


@pytest.fixture
def write(tmp_path):
    """Returns the file, and the checkpoint that it stands for."""

    def write(variant, changes=None, **options):
        folder = tiny.save(variant, tmp_path / "model", changes=USUAL[variant] | (changes or {}))
        if "kind_of" in options:
            tiny.edit_weights(folder, gguf_files.calmed)
        return (path := tmp_path / "model.gguf"), gguf_files.write(folder, path, **options)

    return write


@pytest.mark.parametrize(("variant", "joins"), FORMS)
def test_each_architecture_gives_the_logits_of_its_checkpoint(write, variant, joins):
    path, folder = write(variant, joins=joins)
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, folder, 3e-4)


@pytest.mark.parametrize(
    ("kind", "gathers"), [(Kind.Q4_K, True), (Kind.Q4_0, False), (Kind.Q8_0, False)]
)
def test_rounded_value_heads_return_to_their_order_and_keep_their_codes(write, kind, gathers):
    path, folder = write("qwen3_5", _WIDE, kind_of=lambda _: kind, joins=_JOINED)
    weights = open_checkpoint(str(path)).open_weights()
    for name, expected in load_file(folder / "model.safetensors").items():
        if "0.linear_attn" in name and "proj" in name:
            matrix = weights.matrix(name.removeprefix("model."), *expected.shape)
            runs = [matrix[rows].to_dense() for rows in row_runs(matrix, weights=25_000)]
            assert torch.equal(torch.cat(runs), expected)
            assert isinstance(matrix, LowBit) == (kind != Kind.Q8_0)
            assert (getattr(matrix, "order", None) is not None) == (gathers and "out_" in name)


@pytest.mark.parametrize(
    ("variant", "changes", "kind"),
    [
        ("qwen3_5", _WIDE, Kind.Q4_K),
        ("gemma4_e", _BLOCKS | {"hidden_size_per_layer_input": 32}, Kind.Q4_0),
        ("gpt_oss", _BLOCKS, Kind.MXFP4),
    ],
)
def test_a_rounded_file_runs_in_its_own_width(write, variant, changes, kind):
    path, folder = write(variant, changes, kind_of=lambda _: kind)
    with served(path) as client:
        assert client.get("/info").json()["runtime"].startswith("int4")
        assert_near_on_average(client, folder)


def test_a_layer_for_a_further_token_is_ignored_and_a_list_may_name_the_recurrent_ones(write):
    keys = {"block_count": 4, "nextn_predict_layers": 1, "full_attention_interval": 3}
    keys["attention.recurrent_layers"] = [True, False, True, False]
    more = {f"blk.3.{name}.weight": torch.ones(48) for name in ("attn_norm", "nextn.enorm")}
    path, folder = write("qwen3_5", keys={f"qwen35.{k}": v for k, v in keys.items()}, more=more)
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, folder, 3e-4)


def test_a_layer_that_borrows_its_keys_may_have_weights_for_them(write):
    more = {f"blk.2.attn_{name}.weight": torch.ones(32, 48) for name in "kv"}
    path, folder = write("gemma4_e", more=more | {"blk.2.attn_k_norm.weight": torch.ones(16)})
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, folder, 3e-4)


@pytest.mark.parametrize(
    ("variant", "keys", "message"),
    [
        ("qwen3_5", {"prism.hadamard.version": 1}, "Hadamard"),
        ("qwen3_5", {"qwen35.ssm.group_count": 4}, "do not have the heads"),
        ("qwen3_5", {"qwen35.expert_count": 4}, "has experts"),
        ("qwen3_next", {"qwen3next.rope.dimension_sections": [1, 1, 0, 0]}, "pictures"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "has a sliding window"),
        ("gemma4", {"gemma4.rope.dimension_count_swa": 8}, "RoPE is not Gemma 4's"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": 3}, "last layer"),
    ],
)
def test_what_is_not_supported_is_named(write, variant, keys, message):
    assert_refused(write(variant, keys=keys)[0], message, quantize="none")
