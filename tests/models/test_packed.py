"""GPTQ and AWQ checkpoints, and QUANTIZE=int4."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import packed_files, tiny
from tests.models.logits import assert_near_on_average, assert_refused, assert_same_logprobs, served
from tests.serving import serve, together
from tokenmill.kernels.low_bit import to_int4

SIZES = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save("qwen2", tmp_path_factory.mktemp("source"), changes=SIZES)


@pytest.mark.parametrize(
    ("options", "runtime"),
    [
        ({}, "int4"),
        ({"desc_act": True}, "int4"),
        ({"group_size": -1, "checkpoint_format": "gptq_v2"}, "int4"),
        ({"group_size": 64}, "int4"),  # which leaves a smaller last group
        ({"group_size": 16}, "int8"),
        ({"bits": 8, "desc_act": True}, "int8"),
        ({"method": "awq", "version": "GEMM", "zero_point": True}, "int4"),
    ],
    ids=str,
)
def test_the_logits_are_those_of_the_dequantized_weights(source, tmp_path, options, runtime):
    floats = packed_files.write(source, folder := tmp_path / "model", **options)
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, floats, 2e-4)
    with served(folder, quantize=options.get("method", "gptq")) as client:
        assert client.get("/info").json()["runtime"].startswith(runtime)
        assert_same_logprobs(client, floats, 0.6)


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("gpt2", {"n_embd": 64}),
        ("bart", {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}),
    ],
)
def test_other_families(tmp_path, variant, sizes):
    source = tiny.save(variant, tmp_path / "source", changes=sizes)
    floats = packed_files.write(source, folder := tmp_path / "model")
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, floats, 2e-4)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("mixtral", {"desc_act": True}),
        ("qwen3_moe", {"group_size": 128}),
        ("qwen2_moe", {"method": "awq", "group_size": 128}),
        ("glm4_moe", {"bits": 8}),
        ("granite", {"desc_act": True}),
    ],
)
def test_experts_and_multipliers(tmp_path, variant, options):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    sizes |= {"shared_expert_intermediate_size": 256, "head_dim": 32}
    source = tiny.save(variant, tmp_path / "source", changes=sizes)
    tiny.edit_weights(source, lambda w: {n: t / 4 if t.dim() == 1 else t for n, t in w.items()})
    floats = packed_files.write(source, folder := tmp_path / "model", **options)
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, floats, 2e-4)
    with served(folder) as client:
        assert client.get("/info").json()["runtime"].startswith(f"int{options.get('bits', 4)}")
        assert_near_on_average(client, floats)


def test_settings_in_a_file_of_their_own_and_int8_on_request(source, tmp_path):
    floats = packed_files.write(source, folder := tmp_path / "model")
    (folder / "config.json").write_bytes((floats / "config.json").read_bytes())
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    with served(folder, quantize="int8") as client:
        assert client.get("/info").json()["runtime"].startswith("int8")
        assert_same_logprobs(client, floats, 0.5)


@pytest.mark.parametrize(
    ("stated", "file"),
    [
        ("own.v2", "own.v2.safetensors"),
        ("own", "own.bin"),
        (None, "gptq_model-4bit-32g.safetensors"),
        ("renamed since", "model.safetensors"),
    ],
)
def test_autogptqs_file_is_found_and_preferred_to_the_floats(source, tmp_path, stated, file):
    floats = packed_files.write(source, folder := tmp_path / "model")
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    shutil.copy(source / "model.safetensors", folder)
    (torch.save if file.endswith(".bin") else save_file)(weights, folder / file)
    settings = {"bits": 4, "group_size": 32, "model_file_base_name": stated}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, floats, 2e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 8}}}, "mixed bit widths"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "AWQ in the gemv layout"),
        ({"quant_method": "awq", "bits": 4}, r"qweight is of shape"),
        ({"quant_method": "exl2"}, "method 'exl2'"),
    ],
)
def test_what_is_not_covered_is_named(source, tmp_path, config, message):
    packed_files.write(source, folder := tmp_path / "model")
    tiny.edit_json(folder / "config.json", quantization_config=config)
    assert_refused(folder, message)


def test_quantize_must_be_possible(source):
    assert_refused(source, "not quantized with awq; leave QUANTIZE unset", quantize="awq")
    assert_refused(source, "no QUANTIZE=int4", quantize="int4", backend="transformers")


def test_int4_is_nearer_than_rounding_over_each_blocks_range():
    weight = torch.distributions.StudentT(4).sample((64, 1000))
    blocks = weight[:, :992].reshape(-1, 32)
    low, high = blocks.aminmax(dim=1, keepdim=True)
    plain = ((blocks - low) / (high - low) * 15).round() * (high - low) / 15 + low
    fitted = to_int4(weight, torch.device("cpu")).to_dense()
    assert (fitted - weight).std() < 0.9 * (plain - blocks).std()
    assert not to_int4(torch.zeros(2, 70), torch.device("cpu")).to_dense().any()


@pytest.mark.parametrize("variant", ["llama-tied-biased", "t5-gated"])
def test_int4_runs_its_rounded_weights_and_is_the_same_in_company(checkpoint, tmp_path, variant):
    floats = tiny.save(variant, tmp_path)

    def rounded(name, weight):
        inner = weight.dim() == 2 and ".layer" in name and "attention_bias" not in name
        return to_int4(weight, torch.device("cpu")).to_dense().contiguous() if inner else weight

    tiny.edit_weights(floats, lambda w: {name: rounded(name, each) for name, each in w.items()})
    with served(checkpoint(variant), quantize="int4") as client:
        assert_same_logprobs(client, floats, 0.5)
    with serve(checkpoint(variant), quantize="int4", prefix_cache_tokens=0) as client:
        calls = [partial(client.tokens, [*range(5, 5 + n)]) for n in (1, 9, 40, 200)]
        assert together(*calls) == [call() for call in calls]
