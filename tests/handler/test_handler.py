"""`BACKEND=handler`: a checkpoint's own code behind the server."""

import copy
import json
import shutil
import sys
import threading
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

import httpx
import pytest

from benchmarks.server import server_process
from tests.serving import serve, together, wait_until
from tokenmill import LLM
from tokenmill.errors import StartupError

PATHS = ("/", "/predict", "/invocations", "/generate")
OBEDIENT = """
import sys, threading
from obedient_words import GREETING

class EndpointHandler:
    def __init__(self, path):
        self.go, self.seen = threading.Event(), []

    def __call__(self, data):
        self.seen.append(order := data.get("inputs"))
        if order == "wait":
            self.go.wait()
        if order == "exit":
            sys.exit(3)
        if order == "raise":
            raise ValueError("no tea")
        return object() if order == "object" else {GREETING: data}
"""
start = partial(serve, backend="handler", trust_remote_code=True)


@pytest.fixture(autouse=True)
def _search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "handler.py").write_text(OBEDIENT)
    (tmp_path / "obedient_words.py").write_text("GREETING = 'got'")
    return tmp_path


@contextmanager
def obedient(folder, **options):
    """A client, and the handler behind it."""
    with start(folder, **options) as client:
        endpoint = client.llm._handler.endpoint
        endpoint.seen.clear()
        try:
            yield client, endpoint
        finally:
            endpoint.go.set()


def order(client, text, **options):
    return client.post("/", json={"inputs": text}, **options)


@pytest.mark.parametrize(
    ("name", "variant", "bodies"),
    [
        (
            "stateful",
            "llama",
            [{"inputs": "the rain"}] * 3 + [{"inputs": "tea é", "parameters": {"num_beams": 2}}],
        ),
        ("patching", "bart", [{"inputs": x} for x in ("tea", ["a", "the red kettle"], "雨", "")]),
    ],
)
def test_http_gives_what_a_direct_call_gives(checkpoint, tmp_path, name, variant, bodies):
    folder = shutil.copytree(checkpoint(variant), tmp_path / "model")
    shutil.copytree(Path(__file__).with_name(name), folder, dirs_exist_ok=True)
    direct = import_module(f"{__package__}.{name}.handler").EndpointHandler(str(folder))
    results = [direct(copy.deepcopy(body)) for body in bodies]
    expected = json.loads(json.dumps(results, default=lambda array: array.tolist()))
    with start(folder, wait=False) as client:
        wait_until(lambda: client.get("/health").status_code == 200)
        assert [client.ok(*each) for each in zip(PATHS, bodies, strict=True)] == expected
    assert expected[0] != expected[1]  # by its state, or by its input


def test_bodies_pass_as_they_are_and_failures_are_their_requests_own(folder):
    with obedient(folder, max_client_batch_size=2, payload_limit=999) as (client, _):
        body = {"instances": [1.5, None], "stream": True, "parameters": {"private": {}}}
        assert client.ok("/generate?unread=1", body) == {"got": body}
        asked = order(client, "a", params={"n": 2, "on": "true", "x": "y"}).json()
        assert asked["got"]["parameters"] == {"n": 2, "on": True, "x": "y"}
        for response, status, words in (
            (order(client, "raise"), 424, "ValueError: no tea"),
            (order(client, "exit"), 424, "SystemExit"),
            (order(client, "object"), 424, "not JSON"),
            (order(client, ["a"] * 3), 422, "MAX_CLIENT_BATCH_SIZE"),
            (order(client, "a" * 999), 413, "PAYLOAD_LIMIT"),
            (client.post("/", content="tea"), 400, "not valid JSON"),
            (client.post("/", json=["tea"]), 422, "dictionary"),
            (client.post("/v1/chat/completions", json={}), 404, "BACKEND=handler"),
        ):
            assert (response.status_code, words in response.text) == (status, True), response.text
        client.assert_unharmed()
        assert client.metric("tokenmill_failures_total", kind="generation") == 3
        assert client.get("/info").json()["backend"] == "handler"


def test_calls_take_turns_behind_the_keys_and_the_queue(folder):
    with obedient(folder, api_key="k", max_concurrent_requests=3) as (client, endpoint):
        assert order(client, "unseen").status_code == 401
        client.headers["authorization"] = "Bearer k"

        def meanwhile():
            wait_until(lambda: endpoint.seen)
            with pytest.raises(httpx.ReadTimeout):
                order(client, "abandoned", timeout=0.5)
            wait_until(lambda: client.metric("tokenmill_active_requests") == 1)
            for count, text in enumerate(("second", "third"), 1):
                threading.Thread(target=order, args=[client, text]).start()
                wait_until(lambda n=count: client.metric("tokenmill_queue_length") == n)
            statuses = order(client, "refused").status_code, client.get("/health").status_code
            endpoint.go.set()
            return statuses

        first, statuses = together(partial(order, client, "wait"), meanwhile)
        client.wait_idle()
    assert (first.status_code, statuses) == (200, (429, 200))
    assert endpoint.seen == ["wait", "second", "third"]


def test_a_late_call_times_out_and_a_hung_one_fails_live(folder):
    with obedient(folder, request_timeout=0.5, step_timeout=1.5) as (client, _):
        assert order(client, "wait").status_code == 504
        wait_until(lambda: client.get("/live").status_code == 503)
        assert "handler has lasted" in order(client, "a").json()["error"]


def test_draining_lets_a_call_finish(folder):
    with obedient(folder) as (client, endpoint):

        def drain():
            wait_until(lambda: endpoint.seen)
            client.server.should_exit = True
            wait_until(lambda: client.get("/health").status_code == 503)
            refused = order(client, "a")
            endpoint.go.set()
            return refused

        responses = together(partial(order, client, "wait"), drain)
    assert [each.status_code for each in responses] == [200, 503]


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("raise SystemError", {"trust_remote_code": False}, "TRUST_REMOTE_CODE=true"),
        ("import tea_kettle", {}, r"module tea_kettle.*installed: tea-kettle>=2, torch<1 \(found"),
        ("class Handler: ...", {}, "no attribute 'EndpointHandler'"),
        (None, {}, "has no handler.py"),
    ],
)
def test_what_stops_the_start_is_named(tmp_path, code, options, message):
    if code:
        (tmp_path / "handler.py").write_text(code)
    lines = "\ufefftea-kettle>=2  # ours\r\n--pre\n\nnumpy\ntorch<1\npywin32; os_name == 'nt'"
    (tmp_path / "requirements.txt").write_text(lines)
    with pytest.raises(StartupError, match=message), start(tmp_path, **options):
        pass


@pytest.mark.slow
def test_a_handler_keeps_its_own_names_and_saves_its_state_at_exit(tmp_path):
    (tmp_path / "app.py").write_text("import handler\nWORD = 'tea'")
    (tmp_path / "handler.py").write_text("""
import atexit, pathlib
from app import WORD, handler

class EndpointHandler:
    def __init__(self, path):
        atexit.register(pathlib.Path(path, "saved").write_text, WORD)

    def __call__(self, data):
        return [type(self).__module__, handler.EndpointHandler is type(self)]
""")
    options = {"command": [str(Path(sys.executable).with_name("tokenmill"))], "backend": "handler"}
    with server_process(tmp_path, trust_remote_code=True, **options) as server:
        assert httpx.post(server.url, json={}).json() == ["handler", True]
        server.process.terminate()
        assert (server.process.wait(), (tmp_path / "saved").read_text()) == (0, "tea")


def test_a_handler_that_is_not_run_and_a_setting_that_is_not_used_are_logged(
    checkpoint, folder, caplog
):
    shutil.copytree(checkpoint("mistral"), folder, dirs_exist_ok=True)
    with serve(folder), start(folder, quantize="int4"):
        assert "handler.py, which is not being run" in caplog.text
        assert "has no use for DEVICE, QUANTIZE" in caplog.text
    with pytest.raises(StartupError, match="`tokenmill serve` alone"):
        LLM(folder, backend="handler")
