import shutil
import struct

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import gguf_files, tiny
from tests.models.logits import assert_refused, assert_same_logprobs, served
from tests.serving import CHAT_MODEL, serve, user
from tokenmill.kernels.low_bit import LAYOUTS, dequantized
from tokenmill.models.sources.gguf import read_gguf, tokenizer_of
from tokenmill.models.sources.gguf.blocks import Blocks

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
# What llama.cpp takes for granted about these, since a file does not say.
_USUAL_GEMMA = {"query_pre_attn_scalar": 16}
ARCHITECTURES = {
    **{name: {} for name in ("llama", "llama-tied-biased", "llama3", "llama-linear")},
    **{name: {} for name in ("qwen2-yarn", "qwen3", "phi3", "phi3-longrope")},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    **{name: {} for name in ("granite", "ministral3", *tiny.MIXTURES)},
    "mixtral": {"sliding_window": None},
    "gemma2": _USUAL_GEMMA,
    "gemma3": _USUAL_GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6},
}
TEXTS = [
    "Hello,  world!\n\n\tIt's 2024: 1234567 cats",
    " naïve 日本語 🙂 ",
    "<|im_start|>user\nI'LL",
]


@pytest.fixture
def file(checkpoint, tmp_path):
    gguf_files.write(checkpoint("mistral"), path := tmp_path / "tiny-F32.gguf")
    return path


@pytest.mark.parametrize("variant", ARCHITECTURES)
def test_each_architecture_gives_the_logits_of_its_checkpoint(tmp_path, variant):
    folder = tiny.save(variant, tmp_path / "model", changes=ARCHITECTURES[variant])
    gguf_files.write(folder, path := tmp_path / "model.gguf")
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, folder, 3e-4)


def test_joined_queries_keys_and_values_are_put_back_in_their_order(checkpoint, tmp_path):
    folder = checkpoint("llama-tied-biased")
    gguf_files.write(folder, path := tmp_path / "model.gguf", joins=["attn_qkv"])
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, folder, 3e-4)


def _q4_k_m(name):
    return Kind.Q6_K if any(part in name for part in ("attn_v", "embd")) else Kind.Q4_K


@pytest.mark.parametrize(
    ("kind_of", "runtime"),
    [
        (_q4_k_m, "int4"),
        (lambda name: Kind.Q4_1 if "attn_k" in name else Kind.Q4_0, "int4"),
        (lambda name: Kind.Q5_0 if "ffn" in name else Kind.Q8_0, "int5"),
        (lambda name: Kind.IQ4_XS if "attn" in name else Kind.MXFP4, "int4"),
        (lambda name: Kind.BF16 if "ffn" in name else Kind.F16, "int8"),
    ],
    ids=["Q4_K_M", "Q4_0", "Q5_0", "tables", "F16"],
)
@pytest.mark.parametrize("variant", ["llama", "granitemoe"])
def test_each_type_gives_the_logits_of_its_dequantized_weights(tmp_path, variant, kind_of, runtime):
    folder = tiny.save(variant, tmp_path / "model", changes=WIDE)
    tiny.edit_weights(folder, gguf_files.calmed)
    floats = gguf_files.write(folder, path := tmp_path / "model.gguf", kind_of)
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, floats, 2e-4)
    with served(path) as client:
        assert client.get("/info").json()["runtime"].startswith(runtime)
        assert_same_logprobs(client, floats, 0.2)


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() & Kind.__members__))
def test_a_type_keeps_its_width_and_its_values(name):
    kind, layout = Kind[name], LAYOUTS[name]
    data = gguf_files.stored(torch.randn(5, 512).numpy(), kind)
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    assert torch.equal(dequantized(layout, Blocks(data, kind, (5, 512)).codes()), expected)
    assert 1 <= layout.weight_bytes * 5 * 512 / data.nbytes < 1.015


def test_a_tensors_own_scale_multiplies_each_expert(tmp_path):
    folder, gains = tiny.save("olmoe", tmp_path / "model", changes=WIDE), torch.rand(7) + 0.5
    tiny.edit_weights(folder, gguf_files.calmed)
    scales = {"blk.0.ffn_up_exps.scale": gains, "blk.0.ffn_up_exps.input_scale": gains * 9}
    path = tmp_path / "model.gguf"
    floats = gguf_files.write(folder, path, lambda _: Kind.NVFP4, more=scales)

    def gain(name):
        return gains[int(name.split(".")[-3])] if "up_proj" in name else 1

    tiny.edit_weights(floats, lambda w: {name: each * gain(name) for name, each in w.items()})
    for quantize, tolerance in (("none", 2e-4), ("auto", 0.2)):
        with served(path, quantize=quantize) as client:
            assert_same_logprobs(client, floats, tolerance)


def test_transformers_reads_our_test_files_as_we_do(file):
    theirs = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
    with served(file, quantize="none") as client:
        assert_same_logprobs(client, theirs.eval(), 2e-4)


def test_a_size_may_be_listed_for_each_layer(checkpoint, tmp_path):
    keys = {"granite.attention.head_count_kv": [2, 2], "granite.feed_forward_length": [70, 70]}
    gguf_files.write(checkpoint("granite"), path := tmp_path / "model.gguf", keys=keys)
    with served(path, quantize="none") as client:
        assert_same_logprobs(client, checkpoint("granite"), 2e-4)


def test_text_chat_and_the_end_token_come_from_the_file(small, file):
    with serve(file) as client:
        assert client.tokens("the rain, é") == small.tokens("the rain, é")
        assert client.details("a", logit_bias={"2": 99})["finish_reason"] == "eos_token"
        chat = client.ok("/chat_tokenize", {"messages": user("tea")})
        assert chat["templated_text"] == "<s>[INST] tea [/INST]"


def test_the_sampling_that_a_file_states_is_the_default(small, checkpoint, tmp_path):
    stated = {"temp": 1.7, "top_k": 5, "top_p": 0.95, "min_p": 0.0}
    keys = {f"general.sampling.{key}": value for key, value in stated.items()}
    gguf_files.write(checkpoint("mistral"), path := tmp_path / "model.gguf", keys=keys)
    with serve(path) as client:
        sampled = client.ids("tea", seed=1, do_sample=True)
    assert sampled == small.ids("tea", seed=1, temperature=1.7, top_k=5, top_p=0.95)
    assert sampled != small.ids("tea", seed=1, do_sample=True)


def test_the_token_that_ends_a_turn_in_the_template_ends_a_reply(checkpoint, tmp_path):
    pieces = [*tiny.tokenizer().convert_ids_to_tokens(range(399)), "<|end|>"]
    keys = {"tokenizer.ggml.tokens": pieces, "tokenizer.chat_template": "{{ messages }}<|end|>"}
    gguf_files.write(checkpoint("mistral"), path := tmp_path / "model.gguf", keys=keys)
    with serve(path) as client:
        assert client.details("a", logit_bias={"399": 99})["finish_reason"] == "eos_token"


@pytest.mark.parametrize(
    ("model", "pre"), [(CHAT_MODEL, "smollm"), ("distilbert/distilgpt2", "gpt-2")]
)
def test_a_real_vocabulary_tokenizes_as_in_transformers(tmp_path, model, pre):
    theirs, writer = (
        AutoTokenizer.from_pretrained(model),
        gguf.GGUFWriter(tmp_path / "v.gguf", "llama"),
    )
    gguf_files.add_tokenizer(writer, theirs, pre)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ours = tokenizer_of(read_gguf([writer.path]))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("pre", "words", "bos"),
    [
        ("qwen2", ["cafe", "\u0301s", " ", "1", "2", "3", "4"], []),
        ("qwen35", ["cafe\u0301s", " ", "1", "2", "3", "4"], []),
        ("lfm2", ["cafe", "\u0301s", " ", "123", "4"], [tiny.BOS]),
        ("granite-docling", ["cafe", "\u0301", "s", " 1234"], []),
    ],
)
def test_a_file_names_its_split(checkpoint, tmp_path, pre, words, bos):
    keys = {"model": "gpt2", "pre": pre, "merges": ["▁ t"]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    gguf_files.write(checkpoint("mistral"), path := tmp_path / "model.gguf", keys=keys)
    ours, text = tokenizer_of(read_gguf([path])), "".join(words)
    split = ours.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in split] == words
    assert ours.encode("") == bos


def test_gemma_4_merges_by_its_list_and_always_starts_with_bos(checkpoint, tmp_path):
    keys = {"model": "gemma4", "merges": ["▁ t", "▁t e"], "add_bos_token": False}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    gguf_files.write(checkpoint("mistral"), path := tmp_path / "model.gguf", keys=keys)
    ours = tokenizer_of(read_gguf([path]))
    pieces = ["<s>", "a", "▁te", "a", "<0x0A>", "▁", "<0xC3>", "<0xA9>"]
    assert ours.convert_ids_to_tokens(ours.encode("a tea\n é")) == pieces
    assert ours.decode(ours.encode(" a tea\n é")[1:]) == " a tea\n é"


def test_parts_and_folders_open(small, checkpoint, file, tmp_path):
    gguf_files.write(checkpoint("mistral"), tmp_path / "tiny-F16.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*-of-00003.gguf"))
    (alone := tmp_path / "alone").mkdir()
    for name in ("only.gguf", "mmproj-only.gguf"):
        shutil.copy(file, alone / name)
    for model in (parts[1], f"{tmp_path}:f16", alone):
        with serve(model) as client:
            assert client.tokens("the rain") == small.tokens("the rain")
    assert_refused(tmp_path, "several GGUF files.*tiny-F16.gguf, tiny-F32.gguf")
    assert_refused(f"{tmp_path}:Q4_K_M", "no GGUF file of type Q4_K_M")
    assert_refused(shutil.copy(parts[0], tmp_path / "renamed.gguf"), "one of 3 parts")
    parts[2].unlink()
    assert_refused(parts[0], "lacks tiny-F16-00003-of-00003.gguf")


def _with_type(data, number):
    at = data.index(name := b"token_embd.weight") + len(name) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:3000], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
        (lambda data: _with_type(data, 222), "tensors of type 222"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "lacks the weight.*up_proj"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(file, message)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "the architecture 'mamba'"),
        ({"general.type": "adapter"}, "'adapter', and not a model"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "lacks the weight.*mlp.gate"),
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"llama.block_count": 1}, "does not explain: layers.1"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv' tokenizer"),
        (
            {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "viking"},
            "pre-tokenizer 'viking'",
        ),
    ],
)
def test_what_is_not_supported_is_named(checkpoint, tmp_path, keys, message):
    gguf_files.write(checkpoint("mistral"), path := tmp_path / "model.gguf", keys=keys)
    assert_refused(path, message)


def test_a_wrong_name_or_backend_is_named(file):
    assert_refused(file.with_name("other.gguf"), "there is no file .*other.gguf")
    assert_refused(file, "transformers backend reads no GGUF", backend="transformers")


def test_a_memory_and_a_draft_model_work_from_a_file(small, file, tmp_path):
    options = {"backend": "memory", "data_dir": tmp_path, "draft_model_id": str(file)}
    with serve(file, **options) as client:
        assert client.ids("tea", do_sample=False, use_memory=False) == small.ids("tea")
        assert client.metric("tokenmill_accepted_draft_tokens_total") > 0
        client.text("my name is red", memory_id="m")
    with serve(file, **options) as client:
        assert client.get("/memories/m").status_code == 200
