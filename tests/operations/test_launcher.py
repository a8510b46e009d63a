import logging
import os

import pytest

from tests.serving import serve
from tokenmill import cli, launcher
from tokenmill.errors import StartupError
from tokenmill.machine import usable_cores


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(launcher, "configure_logging", lambda *_: None)

    def load(flags="", **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return launcher.load_settings(
                cli.given_settings(cli._parser().parse_args(["serve", *flags.split()]))
            )

    return load


def test_flags_beat_variables_which_beat_foreign_names(load):
    assert load(HF_MODEL_ID="c").model_id == "c"
    assert load(HF_MODEL_ID="c", MODEL_ID="b").model_id == "b"
    assert load("--model-id a", MODEL_ID="b").model_id == "a"
    assert (
        load("--max-input-length 7 --trust-remote-code -p 9", QUANTIZE="s8").max_input_tokens == 7
    )
    assert [load(f"--dtype {each}").dtype for each in ("half", "float")] == ["float16", "float32"]
    assert load(PORT="80", SAGEMAKER_BIND_TO_PORT="9").port == 9


def test_a_flag_for_the_hub_beats_the_hubs_own_variable(load, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "variable")
    load(HF_API_TOKEN="foreign")
    assert os.environ["HF_TOKEN"] == "variable"
    load("--hf-api-token flag")
    assert os.environ["HF_TOKEN"] == "flag"


def test_an_inherited_hostname_is_ignored(load):
    assert load(HOSTNAME="pod-7").hostname == "127.0.0.1"
    assert load(HOSTNAME="pod-7", DEFAULT_HOSTNAME="0.0.0.0").hostname == "0.0.0.0"
    assert load(HOSTNAME="::1").hostname == "::1"
    assert load("--hostname localhost").hostname == "localhost"


@pytest.mark.parametrize("file", ["config.json", "adapter_config.json", "model.gguf"])
def test_a_mounted_model_is_the_default(load, tmp_path, monkeypatch, file):
    monkeypatch.setattr(launcher, "MOUNTED_MODELS", [tmp_path])
    assert load().model_id is None
    (tmp_path / file).touch()
    assert (load().model_id, load(HF_MODEL_ID="a").model_id) == (str(tmp_path), "a")


def test_engine_settings_are_logged_and_output_settings_refused(load, caplog):
    with caplog.at_level(logging.INFO, "tokenmill"):
        load("--num-shard 2 --disable-custom-kernels", CUDA_GRAPHS="0")
    assert "NUM_SHARD, CUDA_GRAPHS, DISABLE_CUSTOM_KERNELS" in caplog.text
    with pytest.raises(StartupError, match="ROPE_SCALING"):
        load("--rope-scaling dynamic")
    with pytest.raises(StartupError, match="set only one"):
        load(MAX_INPUT_LENGTH="1", MAX_INPUT_TOKENS="1")


def test_a_bad_key_is_not_echoed(load):
    with pytest.raises(StartupError, match="API_KEY") as refusal:
        load(API_KEY="a:s3cret,b:s3cret")
    assert "s3cret" not in str(refusal.value)


def test_threads_follow_the_cgroup_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000")
    assert usable_cores(tmp_path) == 1


def test_listening_beyond_loopback_without_a_key_warns(checkpoint, caplog):
    with serve(checkpoint("mistral"), hostname="0.0.0.0"):
        assert "no API_KEY" in caplog.text


def test_speculate_none_is_off(load):
    assert [load(SPECULATE=value).speculate for value in ("none", "auto", "3")] == [0, None, 3]


def test_a_switch_does_not_take_the_file_that_follows_it(monkeypatch):
    seen = []
    monkeypatch.setattr(cli, "configure_logging", lambda *_, **__: None)
    monkeypatch.setattr(cli, "_batch", lambda a: seen.append((a.source.name, a.trust_remote_code)))
    for words in ("--trust-remote-code in out", "--trust-remote-code false in out"):
        cli.run(["batch", *words.split()])
    assert seen == [("in", "true"), ("in", "false")]


def test_settings_that_a_backend_does_not_use_are_logged(checkpoint, caplog):
    unused = {"speculate": 3, "prefix_cache_tokens": 99, "max_episodes": 5}
    with serve(checkpoint("gpt_neo"), **unused):
        assert "has no use for SPECULATE, MAX_EPISODES, PREFIX_CACHE_TOKENS" in caplog.text


def test_help_groups_the_flags_and_shows_their_values(capsys):
    with pytest.raises(SystemExit):
        cli.run(["serve", "--help"])
    neuron = capsys.readouterr().out.partition("\nNeuron:")[2].partition("\n\n")[0]
    assert "--neuron-amp {bf16,f16,f32}" in neuron
    assert "--neuron-tp-degree N" in neuron
    assert "--port" not in neuron
