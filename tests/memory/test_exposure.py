"""Memories are not served to whoever can reach the machine. No test listens beyond loopback."""

import asyncio

import pytest
from starlette.testclient import TestClient

from tests.memory.test_rules import memory_checkpoint
from tests.serving import wait_until
from tokenmill import LLM, cli, launcher
from tokenmill.backends import memory
from tokenmill.cli import serve as serving
from tokenmill.errors import StartupError
from tokenmill.main import create_app
from tokenmill.settings import Settings

BOTH_FIXES = "set API_KEY, or set ALLOW_UNAUTHENTICATED"


@pytest.fixture
def options(tmp_path):
    memory_checkpoint("llama", tmp_path)
    usual = {"device": "cpu", "memory_embedder": "none"}
    return {"model_id": str(tmp_path), "data_dir": str(tmp_path), **usual}


@pytest.fixture
def in_an_image(monkeypatch):
    monkeypatch.setenv("DEFAULT_HOSTNAME", "0.0.0.0")
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)


def load(app):
    async def run():
        async with app.router.lifespan_context(app):
            await app.state.loading
            return app.state.llm.info.features.memory

    return asyncio.run(run())


@pytest.mark.usefixtures("in_an_image")
@pytest.mark.parametrize("flags", ["", "--hostname=::", "--hostname=", "--api-key="])
def test_the_command_refuses_before_it_listens(monkeypatch, caplog, flags):
    monkeypatch.setattr(serving, "_listen", lambda *_: pytest.fail("it listens"))
    assert cli.run(["serve", "--backend=memory", *flags.split()]) == 1
    assert BOTH_FIXES in caplog.text


@pytest.mark.parametrize("address", ["0.0.0.0", None])
@pytest.mark.parametrize("backend", ["memory", "auto", f"{memory.__name__}:MemoryBackend"])
def test_however_the_backend_is_chosen_no_model_is_loaded(options, monkeypatch, backend, address):
    monkeypatch.setattr(memory, "_causal_model", lambda *_: pytest.fail("it loads"))
    with pytest.raises(StartupError, match=BOTH_FIXES):
        load(create_app(Settings(**options, backend=backend), address))


def test_under_another_server_the_refusal_is_logged_and_fails_the_probes(options, caplog):
    with TestClient(create_app(Settings(**options)), "http://localhost") as client:
        wait_until(lambda: client.get("/live").status_code == 503)
        assert client.get("/memories").status_code == 503
    assert BOTH_FIXES in caplog.text


@pytest.mark.parametrize(
    ("address", "guard"),
    [
        ("::1", {}),
        ("localhost", {}),
        ("0.0.0.0", {"api_key": "k"}),
        (None, {"allow_unauthenticated": True}),
    ],
)
def test_what_lets_it_start(options, address, guard):
    assert load(create_app(Settings(**options, **guard), address))


@pytest.mark.usefixtures("in_an_image")
def test_other_backends_and_programs_that_do_not_listen_need_no_key(options, tmp_path):
    assert not load(create_app(Settings(**options, backend="decoder")))
    with LLM(Settings(**options, hostname="0.0.0.0")) as llm:
        assert llm.generate("tea", memory_id="a").details.memory.written
    (rows := tmp_path / "rows.txt").write_text("tea\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert cli.run(["batch", str(rows), str(tmp_path / "out.jsonl"), *flags]) == 0
