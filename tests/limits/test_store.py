"""The memory store under large imports, hung databases, shutdowns and full disks."""

import random
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from benchmarks.workloads import prose
from tests.limits.conftest import other_key, served
from tests.limits.test_sockets import connect, post
from tests.operations.test_process import failure_of
from tests.postgres import postgres_server
from tests.serving import body, wait_until
from tokenmill.memory.store.archive import dump_archive, load_archive
from tokenmill.memory.store.episodes import Episode

pytestmark = pytest.mark.slow


@pytest.fixture
def start(checkpoint, tmp_path):
    options = {"backend": "memory", "data_dir": tmp_path, "memory_embedder": "none"}
    return lambda model=None, **more: served(model or checkpoint("mistral"), **options | more)


def export_with(client, texts):
    episodes = [Episode(number, text, 0) for number, text in enumerate(texts, 1)]
    client.generate("old.", memory_id="a")
    archive = load_archive(client.get("/memories/a/state").content)
    return dump_archive(replace(archive, episodes=episodes))


def english(count):
    words, chance = prose().split(), random.Random(0)
    return [f"{i} {' '.join(chance.choices(words, k=12))}"[:400] for i in range(count)]


def chinese(count, alphabet):
    chance, letters = random.Random(0), [chr(0x4E00 + i) for i in range(alphabet)]
    return [f"{i:05} " + "".join(chance.choices(letters, k=394)) for i in range(count)]


@pytest.mark.parametrize(
    "episodes",
    [lambda: english(20_000), lambda: chinese(500, 3000), lambda: chinese(30_000, 2)],
    ids=["20,000", "500 Chinese", "30,000 Chinese"],
)
def test_an_import_blocks_nobody(start, episodes):
    with start(api_key="a:a,b:b") as server, other_key(server.client) as other:
        client, texts, turns = server.client, episodes(), 0
        data = export_with(client, texts)
        with server.capped(seconds=120), ThreadPoolExecutor(1) as pool:
            importing = pool.submit(client.put, "/memories/a/state", content=data)
            while not importing.done():
                other.generate(f"turn {(turns := turns + 1)}.", memory_id="a")
        assert (importing.result().status_code, turns > 5) == (204, True)
        exported = load_archive(client.get("/memories/a/state").content)
        assert [each.text for each in exported.episodes] == texts
        recall = client.details(texts[7].split()[0], memory_id="a", max_new_tokens=1)
        assert recall["memory"]["written"]


def rows(folder, query):
    with closing(sqlite3.connect(folder / "memories.db")) as connection:
        return connection.execute(query).fetchall()


def test_a_kill_during_an_import_leaves_the_old_memory(start, tmp_path):
    with start() as server, ThreadPoolExecutor(1) as pool:
        data = export_with(server.client, chinese(3000, 3000))
        pool.submit(server.client.put, "/memories/a/state", content=data)
        wait_until(lambda: rows(tmp_path, "SELECT count(*) > 9 FROM tokenmill_postings") == [(1,)])
        server.process.kill()
    with start() as server:
        assert server.client.get("/memories/a").json()["episodes"] == ["old."]
    assert rows(tmp_path, "SELECT count(*) FROM tokenmill_episodes") == [(1,)]


def test_draining_covers_the_turns_that_wait_for_a_memory(start, wide_model):
    endless = body("a", memory_id="a", min_new_tokens=8000, max_new_tokens=8000, num_beams=16)
    with start(wide_model, graceful_termination_timeout=1) as server, ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(server.client.post, "/generate", json=endless) for _ in range(3)]
        wait_until(lambda: server.client.metric("tokenmill_active_requests") == 3)
        server.process.send_signal(signal.SIGTERM)
        replies = [
            (call.result().status_code, call.result().json()["error_type"]) for call in calls
        ]
        assert (replies, server.server.process.wait(30)) == ([(503, "unavailable")] * 3, 0)


def test_a_stalled_stream_does_not_hold_its_memory(start):
    flood = {"prompt": "a " * 2**22, "truncate_prompt_tokens": 2, "echo": True, "stream": True}
    flood |= {"memory_id": "a", "max_tokens": 200, "ignore_eos": True}
    with start(client_timeout=600) as server, connect(server, post("/v1/completions", flood)):
        wait_until(lambda: server.client.get("/memories/a").status_code == 200)
        with server.capped():
            assert server.client.details("b", memory_id="a")["memory"]["written"]
        assert server.client.metric("tokenmill_active_requests") == 1


@contextmanager
def frozen(postgres):
    processes = [postgres.process, *postgres.process.children()]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_a_hung_database_holds_up_neither_the_deadline_nor_others_nor_a_shutdown(start):
    with (
        postgres_server() as postgres,
        start(database_url=postgres.new_database(), request_timeout=3) as server,
        ThreadPoolExecutor(12) as pool,
    ):
        client = server.client
        client.generate("a", memory_id="a")
        with frozen(postgres):
            with server.capped():
                calls = [
                    pool.submit(
                        client.post, "/generate", json=body("a", memory_id=name), timeout=20
                    )
                    for name in "aabcdefghi"
                ]
                calls.append(pool.submit(client.get, "/memories", timeout=20))
                assert {call.result().status_code for call in calls} <= {503, 504}
                assert client.generate("a")
            server.process.send_signal(signal.SIGTERM)
            assert server.server.process.wait(20) == 0


def test_deleting_makes_room_on_a_full_disk_and_a_read_only_one_is_refused(checkpoint, tmp_path):
    command = [
        "unshare",
        "--mount",
        sys.executable,
        "-m",
        __name__,
        checkpoint("mistral"),
        tmp_path,
    ]
    subprocess.run(command, check=True, timeout=600)


def on_a_small_disk(model, folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "small", folder], check=True)
    with served(model, backend="memory", data_dir=folder, memory_judge="none") as server:
        for number in range(1000):
            reply = server.client.post("/generate", json=body("a.", memory_id=str(number)))
            if reply.status_code != 200:
                break
        assert (reply.status_code, "full" in reply.text) == (503, True)
        assert [server.client.delete(f"/memories/{n}").status_code for n in range(5)] == [204] * 5
        server.client.generate("a.", memory_id="new")
    subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
    flags = ["--model-id", model, "--backend", "memory", "--data-dir", folder]
    assert "cannot open or write the memory store" in failure_of(*flags)


if __name__ == "__main__":
    on_a_small_disk(*sys.argv[1:])
