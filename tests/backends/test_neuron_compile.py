"""Compiling for Neuron, and the graphs that are kept."""

import logging
import signal
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from benchmarks.server import server_process
from tests.backends.neuron_standin import device
from tests.serving import wait_until
from tokenmill import cli, launcher
from tokenmill.backends.neuron import graphs
from tokenmill.errors import StartupError


def compiles(start, **options):
    before = len(device.compiled)
    with start(**options):
        return len(device.compiled) > before


def test_graphs_are_reused_until_a_setting_changes(start):
    changes = ({}, {"neuron_compile_workers": 2}, {"neuron_amp": "f16"}, {"neuron_amp": "f16"})
    assert [compiles(start, **options) for options in changes] == [True, False, True, False]


@pytest.mark.parametrize("text", [None, "cut", ""])
@pytest.mark.parametrize("name", ["*.neff", "checksums.json"])
def test_a_lost_or_damaged_graph_is_compiled_again_once(start, tmp_path, name, text):
    compiles(start)
    (file,) = tmp_path.glob(f"graphs/*/{name}")
    file.rename(file.with_stem("another")) if text is None else file.write_text(text)
    assert [compiles(start), compiles(start)] == [True, False]


def test_a_failure_is_not_cached_unless_the_operator_names_a_cache(start, tmp_path, monkeypatch):
    def fail_once():
        device.fault = "compiler"
        with pytest.raises(StartupError, match="NEURON_COMPILE_WORKERS"):
            compiles(start, neuron_amp="f16")
        device.fault = None

    fail_once()
    assert compiles(start)
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", str(tmp_path / "named"))
    fail_once()
    assert (tmp_path / "named/failed.log").exists()


@pytest.mark.parametrize(
    ("gibibytes", "setting", "workers"), [(14, None, 1), (50, None, 4), (14, 3, 3)]
)
def test_compilers_fit_the_memory(start, monkeypatch, gibibytes, setting, workers):
    monkeypatch.setattr(graphs, "free_memory", lambda: gibibytes << 30)
    monkeypatch.setattr(graphs, "usable_cores", lambda: 32)
    compiles(start, neuron_compile_workers=setting)
    assert device.compiled[0].neuron_config.compilation_worker_count == workers


def test_live_and_logging_progress_while_compiling(start, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "PROGRESS_SECONDS", 0.05)
    device.may_compile.clear()
    with caplog.at_level(logging.INFO, "tokenmill"), start(wait=False) as client:
        assert [client.get(path).status_code for path in ("/live", "/health")] == [200, 503]
        assert client.post("/generate", json={"inputs": "a"}).status_code == 503
        wait_until(lambda: "Compiled 1 of 6 graphs in 0 min" in caplog.text)
        device.may_compile.set()
        wait_until(lambda: client.get("/health").status_code == 200)


def test_the_compile_command_needs_no_device_and_makes_the_next_start_warm(
    start, checkpoint, tmp_path, monkeypatch, caplog
):
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    (tmp_path / "neuron0").rename(tmp_path / "away")
    words = ["compile", "--backend=neuron", f"--model-id={checkpoint('mistral')}"]
    assert cli.run([*words, f"--neuron-cache-dir={tmp_path}/away/graphs"]) == 1
    assert ("see NEURON_CACHE_DIR" in caplog.text, device.compiled) == (True, [])
    assert [cli.run([*words, f"--neuron-cache-dir={tmp_path}/graphs"]) for _ in "12"] == [0, 0]
    (tmp_path / "away").rename(tmp_path / "neuron0")
    assert (compiles(start), len(device.compiled)) == (False, 1)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_compilers_hold_no_socket_and_end_with_the_server(checkpoint, tmp_path, ending):
    (tmp_path / "neuron0").touch()
    command = [sys.executable, "-m", "tests.backends.neuron_standin", str(tmp_path)]
    options = {"backend": "neuron", "neuron_cache_dir": tmp_path, "neuron_compile_workers": 2}
    with server_process(checkpoint("mistral"), command=command, ready=False, **options) as server:
        address, parent = urlsplit(server.url), psutil.Process(server.process.pid)
        with socket.create_connection((address.hostname, address.port)):
            wait_until(lambda: len(parent.children(recursive=True)) == 3)
            children = parent.children(recursive=True)
            wait_until(lambda: not any(child.net_connections() for child in children), 10)
        server.process.send_signal(ending)
        assert server.process.wait(60) == (0 if ending == signal.SIGTERM else -ending)

    def ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, children)), 30)
