"""compressed-tensors, FP8 and ModelOpt checkpoints, against the floats that they stand for."""

import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests import packed_files, tiny
from tests.models.logits import assert_near_on_average, assert_refused, assert_same_logprobs, served

SIZES = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
SIZES |= {"head_dim": 32, "num_experts": 4}
_FP4 = {"num_bits": 4, "type": "float"}
_FP8 = torch.float8_e4m3fn
# The layout, the scheme, and the bits in which the CPU keeps it.
SCHEMES = {
    "W4A16": ("pack-quantized", {"num_bits": 4, "group_size": 128}, 4),
    "W4A16 with zeros": (
        "pack-quantized",
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        4,
    ),
    "W8A16": ("pack-quantized", {"strategy": "channel", "symmetric": False}, 8),
    "W8A8": ("int-quantized", {"strategy": "channel"}, 8),
    "FP8": ("float-quantized", {"type": "float", "strategy": "tensor"}, 8),
    "FP8 in blocks": (
        "float-quantized",
        {"type": "float", "strategy": "block", "block_structure": [32, 64]},
        8,
    ),
    "NVFP4": (
        "nvfp4-pack-quantized",
        _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": _FP8},
        4,
    ),
    "MXFP4": ("mxfp4-pack-quantized", _FP4 | {"group_size": 32, "scale_dtype": torch.uint8}, 4),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tiny.save("qwen3_moe", tmp_path_factory.mktemp("source"), changes=SIZES)
    tiny.edit_weights(folder, lambda w: {n: t / 4 if t.dim() == 1 else t for n, t in w.items()})
    return folder


def write(source, target, compress, config, is_layer=packed_files.is_layer):
    """`compress` gives a weight's stored tensors by name, and the floats that they stand for."""
    floats, rounded = shutil.copytree(source, target.with_suffix(".floats")), {}

    def pack(weights):
        rounded.update(weights)
        for name in [n for n, w in weights.items() if is_layer(n, w)]:
            stored, rounded[name] = compress(weights.pop(name))
            weights |= {name.removesuffix("weight") + key: each for key, each in stored.items()}
        return weights

    tiny.edit_weights(shutil.copytree(source, target), pack)
    tiny.edit_weights(floats, lambda _: rounded)
    tiny.edit_json(target / "config.json", quantization_config=config)
    return floats


def by_the_library(name):
    layout, settings, _ = SCHEMES[name]
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))

    def compress(weight):
        (outputs, inputs), own = weight.shape, scheme.weights
        rows, columns = own.block_structure or (1, own.group_size or inputs)
        rows = outputs if own.strategy == "tensor" else rows
        blocks = weight.view(outputs // rows, rows, -1, columns)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        overall = generate_gparam(low.min(), high.max()) if name == "NVFP4" else None
        scale, zero = calculate_qparams(low, high, own, overall)
        stored = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        stored |= (
            {"input_scale": torch.ones(1)} if overall is None else {"weight_global_scale": overall}
        )
        stored = BaseCompressor.get_value_from_registry(layout).compress(stored, scheme)
        return stored, fake_quantize(weight, scale, zero, own, global_scale=overall)

    groups = {"group_0": scheme.model_dump(mode="json")}
    return compress, {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
    }


def check(folder, floats, bits):
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, floats, 3e-4)
    with served(folder) as client:
        assert client.get("/info").json()["runtime"].startswith(f"int{bits}")
        assert_near_on_average(client, floats)


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(source, tmp_path, name):
    check(
        tmp_path / "model",
        write(source, tmp_path / "model", *by_the_library(name)),
        SCHEMES[name][2],
    )


def test_groups_in_another_order(source, tmp_path):
    in_order, config = by_the_library("W4A16 with zeros")

    def compress(weight):
        group = torch.randperm(weight.shape[1]).int() // 32
        stored, rounded = in_order(weight[:, order := group.argsort(stable=True)])
        words = stored["weight_packed"].view(torch.uint8)
        codes = torch.stack([words & 15, words >> 4], dim=2).flatten(1)[:, order.argsort()]
        stored["weight_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
        return stored | {"weight_g_idx": group}, rounded[:, order.argsort()].contiguous()

    check(tmp_path / "model", write(source, tmp_path / "model", compress, config), 4)


def test_modelopts_nvfp4(source, tmp_path):
    theirs, _ = by_the_library("NVFP4")

    def compress(weight):
        stored, rounded = theirs(weight)
        overall = 1 / stored.pop("weight_global_scale")[0]
        return {"weight": stored.pop("weight_packed"), "weight_scale_2": overall, **stored}, rounded

    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    check(tmp_path / "model", write(source, tmp_path / "model", compress, config), 4)


@pytest.mark.parametrize(
    ("variant", "block"), [("granitemoe", [32, 32]), ("mistral3", None), ("mixtral", [16, 128])]
)
def test_fp8_with_ragged_blocks_or_one_scale(checkpoint, tmp_path, variant, block):
    def compress(weight):
        *experts, outputs, inputs = weight.shape
        rows, columns = block or (outputs, inputs)
        scales = 0.01 + torch.rand(*experts, -(-outputs // rows), -(-inputs // columns)) / 50
        each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        numbers = (weight / (each := each[..., :outputs, :inputs])).to(_FP8)
        stored = {"weight": numbers, "weight_scale_inv": scales if block else scales.squeeze()}
        return stored | {"activation_scale": torch.ones(())}, numbers.float() * each

    def is_layer(name, weight):
        return weight.dim() == 3 or (packed_files.is_layer(name, weight) and "vision" not in name)

    config = {"quant_method": "fp8", "weight_block_size": block}
    floats = write(checkpoint(variant), tmp_path / "model", compress, config, is_layer)
    check(tmp_path / "model", floats, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "marlin-24"}, "in the marlin-24 layout"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "in the sparse-24-bitmask layout"),
        ({"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "with 3 bits"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "with transforms"),
        ({"weight_block_size": [128]}, "quantization_config is malformed"),
        ({"config_groups": ["a"]}, "quantization_config is malformed"),
    ],
)
def test_what_is_not_covered_is_named(source, tmp_path, changes, message):
    compress, config = by_the_library("W4A16")
    write(source, tmp_path / "model", compress, config | changes)
    assert_refused(tmp_path / "model", message, backend="decoder")


@pytest.mark.parametrize(
    ("name", "suffix", "spoil", "message"),
    [
        ("FP8", "scale", None, "lacks the scale of the FP8 weight"),
        ("NVFP4", "global_scale", None, "lacks the weight .*_global_scale"),
        ("W4A16 with zeros", "zero_point", None, "lacks the weight .*_zero_point"),
        ("W4A16 with zeros", "zero_point", lambda x: x[:3].clone(), "do not fit it"),
        ("W4A16", "scale", lambda x: x[:3].clone(), "do not fit it"),
        ("W8A8", "scale", lambda x: x[:0].clone(), "do not fit it"),
        ("NVFP4", "global_scale", lambda x: x.repeat(3), "do not fit it"),
    ],
)
def test_a_missing_or_misshapen_scale_is_named(source, tmp_path, name, suffix, spoil, message):
    def damage(weights):
        whole = weights.pop(key := f"model.layers.1.self_attn.o_proj.weight_{suffix}")
        return weights | ({key: spoil(whole)} if spoil else {})

    write(source, folder := tmp_path / "model", *by_the_library(name))
    tiny.edit_weights(folder, damage)
    assert_refused(folder, message)


def test_the_room_that_weights_need_is_that_of_their_own_width(source, tmp_path, monkeypatch):
    needs = []
    monkeypatch.setattr(
        "tokenmill.backends.paged.require_room", lambda size, *_: needs.append(size)
    )
    for name in ("W4A16", "NVFP4", "W8A16", "FP8"):
        write(source, tmp_path / name, *by_the_library(name))
        with served(tmp_path / name):
            pass
    layers = 2 * 128 * (3 * 128 + 4 * 3 * 128)
    savings = [(needs[-1] - each) * 8 / layers for each in needs]
    assert savings == pytest.approx([8.25 - 4.25, 8.25 - 4.5, 0, 0], abs=0.01)
