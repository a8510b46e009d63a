"""Start-up, signals and limits of a real process."""

import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

from benchmarks import costly
from benchmarks.server import server_process
from tests import faulty
from tests.operations.test_connections import send
from tests.postgres import free_port
from tests.serving import CHAT_MODEL, Client, body, wait_until
from tokenmill.cli.serve import TRIM_AFTER_BYTES


@pytest.mark.slow
def test_sigterm_drains_and_the_log_holds_no_secret(checkpoint):
    options = {"backend": faulty.NAME, "speculate": 0, "json_output": True, "api_key": "s3cret"}
    with server_process(checkpoint("mistral"), **options) as server, Client(server.url) as client:
        client.headers.update({"authorization": "Bearer s3cret", "x-request-id": "r-1"})
        request = body("private words", max_new_tokens=100, ignore_eos=True)
        keeps_it_draining = send(client, "/generate", body([faulty.ENDLESS]))
        wait_until(lambda: client.metric("tokenmill_running_jobs"))
        with keeps_it_draining, client.stream("POST", "/generate_stream", json=request) as response:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: client.get("/health").status_code == 503)
            assert client.post("/generate", json=request).status_code == 503
            assert sum(map(bool, response.iter_lines())) == 100
        assert (response.headers["x-request-id"], server.process.wait()) == ("r-1", 0)
        lines = [json.loads(line) for line in server.log.splitlines()]
        (line,) = [line for line in lines if line["message"] == "POST /generate_stream"]
        assert (line["request_id"], line["generated_tokens"]) == ("r-1", 100)
        assert "s3cret" not in server.log
        assert "private" not in server.log


@pytest.mark.slow
def test_a_second_signal_ends_the_grace_and_every_line_is_json(checkpoint):
    options = {"backend": faulty.NAME, "speculate": 0, "json_output": True}
    talkative = os.environ | {"TRANSFORMERS_VERBOSITY": "info"}
    with (
        server_process(checkpoint("mistral"), environment=talkative, **options) as server,
        Client(server.url) as client,
        send(client, "/generate", body([faulty.ENDLESS])) as running,
    ):
        wait_until(lambda: client.metric("tokenmill_running_jobs"))
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("Shutting down")
        server.process.send_signal(signal.SIGTERM)
        assert (running.recv(12), server.process.wait()) == (b"HTTP/1.1 503", 0)
        lines = [json.loads(line) for line in server.log.splitlines()]
    assert any(line["message"].startswith("loading configuration") for line in lines)
    assert "error" not in {line["level"] for line in lines}


def failure_of(*flags, **variables):
    command = [sys.executable, "-m", "tokenmill", "--port", "0", *map(str, flags)]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    (message,) = [line for line in result.stderr.splitlines() if " ERROR " in line]
    return message


def test_a_busy_port_and_a_bad_setting():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another PORT" in failure_of("--port", taken.getsockname()[1])
    assert "`QUANTIZE`" in failure_of(QUANTIZE="eetq")


@contextmanager
def hub_that_answers(status, code):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("x-error-code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hub.server_port}"
        hub.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(404, "RepoNotFound", "check MODEL_ID"), (403, "GatedRepo", "accept its terms")],
)
def test_a_model_that_cannot_be_had(tmp_path, status, code, advice):
    with hub_that_answers(status, code) as url:
        assert advice in failure_of("--model-id", "a/b", HF_ENDPOINT=url, HF_HOME=str(tmp_path))
    assert "the network" in failure_of("--model-id", "a/b", HF_ENDPOINT=url, HF_HOME=str(tmp_path))


@pytest.mark.slow
def test_costly_requests_stay_under_a_cap_on_memory():
    """Logits for this whole prompt would take 400 MB, and its tokens several GB."""
    with server_process(CHAT_MODEL) as server, Client(server.url) as client:
        process = psutil.Process(server.process.pid)
        client.generate("a")
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (380 << 20),) * 2)
        assert len(client.details([5, 6] * 1024, decoder_input_details=True)["prefill"]) == 2048
        assert "MAX_INPUT_TOKENS" in client.refusal("tea " * 7_500_000)
        assert client.get("/health").status_code == 200


@pytest.mark.slow
def test_a_server_at_rest_gives_back_what_a_large_request_took():
    with server_process(CHAT_MODEL) as server, Client(server.url) as client:
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        path, request = costly.BODIES["a long text to count"]()  # takes 140 MB
        assert client.post(path, json=request).status_code == 200
        wait_until(lambda: process.memory_info().rss < before + TRIM_AFTER_BYTES)


@pytest.mark.slow
def test_the_probe_finds_a_port_that_was_given_as_a_flag(checkpoint):
    variables, port = os.environ | {"PORT": str(free_port())}, free_port()

    def probe(*flags):
        command = [sys.executable, "-m", "tokenmill.probe", *map(str, flags)]
        return subprocess.run(command, env=variables).returncode

    assert probe() == 1
    with server_process(checkpoint("mistral"), environment=variables, port=port):
        assert [probe(), probe("--port", port), probe("--port", variables["PORT"])] == [0, 0, 1]
