import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from tests import tiny
from tests.models.logits import assert_refused
from tests.serving import CHAT_MODEL, serve
from tokenmill.errors import ModelTooLargeError
from tokenmill.models.checkpoint import open_checkpoint


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("mistral"), tmp_path / "model")


def test_sharded_and_bin_checkpoints_load(small, folder, tmp_path):
    sharded = tiny.save("mistral", tmp_path / "sharded", max_shard_size="60KB")
    assert len(list(sharded.glob("*.safetensors"))) > 1
    weights = load_file(folder / "model.safetensors")
    leftover = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    torch.save(weights | leftover, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for model in (sharded, folder):
        with serve(model) as client:
            assert client.tokens("the rain") == small.tokens("the rain")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "model.norm.weight"}, "lacks.*norm.weight"),
        (lambda w: w | {"model.extra": torch.ones(1)}, "does not explain: extra"),
        (lambda w: w | {"model.norm.weight": torch.ones(3)}, r"norm.weight is .*\[3\]"),
    ],
)
def test_loading_is_strict(folder, change, message):
    tiny.edit_weights(folder, change)
    assert_refused(folder, message)


def test_a_config_that_we_do_not_cover_is_refused_or_falls_back(folder):
    tiny.edit_json(folder / "config.json", hidden_act="mish")
    assert_refused(folder, "'mish' is not implemented", backend="decoder")
    with serve(folder) as client:
        assert client.get("/info").json()["backend"] == "transformers"


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(folder, r"model\.safetensors.*download again")


@pytest.mark.parametrize("text", ["[]", '{"weight_map": ["a"]}', '{"weight_map": {"a": 1}}', "{"])
def test_a_damaged_index_is_named(folder, text):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(text)
    assert_refused(folder, "download .* again")


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_is_read_as_one_whatever_class_it_declares(tmp_path, declared):
    own, text = AutoTokenizer.from_pretrained(CHAT_MODEL), "Snow is white,\n  and tea is hot."
    tiny.save_around(own, tmp_path)
    config = {"tokenizer_class": declared, "legacy": True, "eos_token": own.eos_token}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = open_checkpoint(str(tmp_path)).load_tokenizer()
    assert ours.encode(text, add_special_tokens=False) == own.encode(text)
    assert ours.decode(own.encode(text)) == text


def test_mistral_smalls_tokenizer_and_template_as_they_were_published(checkpoint, tmp_path):
    shutil.copy(checkpoint("mistral3") / "config.json", tmp_path)
    (tmp_path / "model.safetensors").touch()
    tiny.edit_json(tmp_path / "config.json", transformers_version="4.50.0")
    pieces = {piece: token for token, piece in enumerate([*"iPhone", *map(str, range(131072))])}
    core = Tokenizer(models.BPE(pieces | {"iP": len(pieces)}, [("i", "P")]))
    words = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, False, False)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "[INST]"}))
    tokenizer = open_checkpoint(str(tmp_path)).load_tokenizer()
    assert (tokenizer.tokenize("iPhone")[:2], tokenizer.chat_template) == (["i", "P"], "[INST]")


def test_transformers_takes_a_file_that_we_cannot_size(small, folder):
    weights = load_file(folder / "model.safetensors")
    torch.save(weights | {"model._extra_state": None}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with serve(folder, backend="transformers") as client:
        assert client.ids("tea", max_new_tokens=1) == small.ids("tea", max_new_tokens=1)


def test_a_model_too_large_for_one_of_several_gpus_goes_to_transformers(
    folder, tmp_path, monkeypatch
):
    def refuse(*_):
        raise ModelTooLargeError("no room")

    monkeypatch.setattr("tokenmill.backends.paged.require_room", refuse)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that it runs anywhere
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for backend, name in (("auto", "transformers"), ("memory", "memory")):
        with serve(folder, backend=backend, device="auto", data_dir=tmp_path) as client:
            info = client.get("/info").json()
            assert (info["backend"], "MistralForCausalLM" in info["runtime"]) == (name, True)
    for options in ({"backend": "decoder"}, {"quantize": "int8"}, {"device": "cpu"}):
        assert_refused(folder, "no room", **{"device": "auto"} | options)


@pytest.mark.parametrize("backend", ["decoder", "transformers"])
def test_too_little_memory_is_named(folder, monkeypatch, backend):
    monkeypatch.setattr("tokenmill.backends.devices.free_memory", lambda: 1000)
    assert_refused(folder, "the weights need.*smaller model", backend=backend)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "vllm"}, "BACKEND 'vllm' is unknown"),
        ({"backend": "json:loads"}, "not a subclass"),
        ({"max_total_tokens": 9999}, "MAX_TOTAL_TOKENS is 9999.*512"),
        ({"max_batch_total_tokens": 10**12}, "lower MAX_BATCH_TOTAL_TOKENS"),
        ({"dtype": "float16"}, "needs a GPU"),
        ({"device": "cuda:99"}, "DEVICE is cuda:99"),
        ({"generation_defaults": {"top_q": 1}}, "GENERATION_DEFAULTS.*top_q"),
        ({"generation_defaults": {"memory_id": "a"}}, "GENERATION_DEFAULTS.*memory_id"),
    ],
)
def test_a_bad_setting_is_named(folder, options, message):
    assert_refused(folder, message, **options)


def test_a_slow_load_shows_its_progress(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr("tokenmill.models.sources.PROGRESS_SECONDS", 0)
    caplog.set_level("INFO", "tokenmill")
    with serve(checkpoint("llama")):
        shares = [int(share) for share in re.findall(r"Loaded (\d+)%", caplog.text)]
    assert shares == sorted(shares)
    assert shares[0] == 0 < 70 < shares[-1] < 100
