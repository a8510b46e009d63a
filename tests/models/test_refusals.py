"""A model that cannot be served is refused before its weights leave the hub."""

import json
import shutil
from contextlib import ExitStack

import gguf
import numpy as np
import pytest
import transformers
from huggingface_hub import constants, hf_api, hf_hub_download

from tests import adapters, gguf_files, tiny
from tests.encoders import models as encoders
from tests.models.logits import assert_refused
from tests.models.test_hub import hub
from tests.serving import serve
from tokenmill.backends import devices
from tokenmill.backends.decoder import DecoderBackend
from tokenmill.errors import StartupError
from tokenmill.models.checkpoint import open_checkpoint

NAME, WEIGHTS = "ours/tiny", "model.safetensors"
WHISPER = transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).to_dict()
OWN_CLASS = {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Model"}}


class Hopeful(DecoderBackend):
    def __init__(self, checkpoint, settings):
        raise StartupError(f"the plug-in got {checkpoint.config.model_type}")


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("mistral"), tmp_path / "repository")


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Points this process at a hub with a folder on it. Gives the list of the files sent."""

    def start(folder):
        url, sent = stack.enter_context(hub(folder))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        return sent

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "novel"}, {}, "model_type 'novel', which transformers .* does not know"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Own"}}, {}, "TRUST_REMOTE_CODE"),
        (OWN_CLASS, {}, "TRUST_REMOTE_CODE"),
        ({"architectures": ["MistralForTokenClassification"]}, {}, "labels text"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "'exl2' is not implemented"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "'hqq' is not implemented"),
        ({"hidden_act": "mish"}, {"backend": "decoder"}, "decoder backend cannot run .*'mish'"),
        ({"hidden_act": "mish"}, {"quantize": "int4"}, "no QUANTIZE=int4"),
        ({}, {"backend": "seq2seq"}, "seq2seq backend cannot run"),
        ({}, {"quantize": "awq"}, "not quantized with awq"),
    ],
)
def test_the_config_is_enough_to_refuse(folder, publish, changes, options, message):
    tiny.edit_json(folder / "config.json", **changes)
    sent = publish(folder)
    assert_refused(NAME, message, **options)
    assert "config.json" in sent
    assert WEIGHTS not in sent


@pytest.mark.parametrize(
    ("variant", "mode", "options", "message"),
    [
        ("bert", "median", {}, "'median'"),
        ("electra", "mean", {"quantize": "int8"}, "no QUANTIZE=int8"),
        ("bert", "mean", {"rerank_model_id": NAME}, "belongs in EMBEDDING_MODEL_ID"),
    ],
)
def test_an_encoder_is_refused_before_any_models_weights(
    publish, tmp_path, variant, mode, options, message
):
    folder = encoders.save(variant, tmp_path / "repository")
    sent = publish(encoders.write_modules(folder, encoders.pooling(pooling_mode=mode)))
    assert_refused(NAME, message, **options)
    assert WEIGHTS not in sent


def test_offline_an_encoder_is_not_pooled_by_a_guess(publish, tmp_path, monkeypatch):
    folder = encoders.save("bert", tmp_path / "repository")
    publish(encoders.write_modules(folder, encoders.pooling("cls_token")))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS):
        hf_hub_download(NAME, name)  # as transformers does
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(NAME, "modules.json")


def test_a_bare_encoder_that_was_downloaded_opens_offline(publish, tmp_path, monkeypatch):
    publish(encoders.save("bert", tmp_path / "repository"))
    online = open_checkpoint(NAME).folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME).folder == online


@pytest.mark.parametrize("role", ["model", "draft", "base"])
def test_a_speech_model_is_called_one(checkpoint, folder, publish, tmp_path, role):
    (folder / "config.json").write_text(json.dumps(WHISPER))
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    sent, message = publish(folder), r"is a speech or audio model \(Whisper.*tokenmill serves"
    if role == "draft":
        assert_refused(checkpoint("mistral"), "cannot draft .*'whisper'", draft_model_id=NAME)
    elif role == "base":
        adapters.save(checkpoint("mistral"), adapter := tmp_path / "adapter")
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME)
        assert_refused(adapter, message)
    else:
        assert_refused(NAME, message)
    assert WEIGHTS not in sent


def test_weights_that_cannot_fit_stay_on_the_hub(folder, publish, monkeypatch):
    sent, size = publish(folder), (folder / WEIGHTS).stat().st_size
    monkeypatch.setattr(devices, "free_memory", lambda: size // 2)
    assert_refused(NAME, "the weights need", quantize="none")
    assert WEIGHTS not in sent
    with serve(NAME, max_batch_total_tokens=16) as client:  # in int8 they fit
        assert client.tokens("the rain")
    assert sent.count(WEIGHTS) == 1


def test_a_gguf_file_is_refused_from_its_first_bytes(publish, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    writer = gguf.GGUFWriter(folder / "t-Q8_0.gguf", "rwkv7")
    writer.add_tensor("token_embd.weight", np.zeros((8, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    publish(folder)
    for name in (NAME, f"{NAME}:Q8_0"):
        assert_refused(name, "has the architecture 'rwkv7'")
    assert not [*(tmp_path / "cache").rglob("*.gguf")]


def test_the_config_beside_a_gguf_file_does_not_count(checkpoint, publish, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    shutil.rmtree(gguf_files.write(checkpoint("mistral"), folder / "t-F32.gguf"))
    (folder / "config.json").write_text('{"model_type": "novel"}')
    publish(folder)
    assert_refused(NAME, "reads no GGUF", backend="transformers")
    assert not [*(tmp_path / "cache").rglob("*.gguf")]
    with serve(NAME) as client:
        assert client.tokens("the rain")


def test_plug_ins_and_trusted_code_judge_for_themselves(folder, publish):
    tiny.edit_json(folder / "config.json", **OWN_CLASS)
    (folder / "own.py").write_text("raise ValueError('its own code ran')")
    publish(folder)
    assert_refused(NAME, "the plug-in got vit", backend=f"{__name__}:Hopeful")
    assert_refused(NAME, "its own code ran", trust_remote_code=True)
