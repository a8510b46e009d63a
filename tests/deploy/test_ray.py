"""Two replicas on Ray Serve with one PostgreSQL, in a network namespace with only loopback."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from benchmarks.ray_cluster import ISOLATED, URL, ray_serve, wait_for_replicas
from tests.postgres import postgres_server
from tests.serving import CHAT_MODEL, Client, body, joined, user, wait_until
from tokenmill.models.checkpoint import open_checkpoint

CALLERS = 6


@pytest.mark.slow
def test_two_replicas_share_memories_and_survive_a_kill():
    folder = open_checkpoint(CHAT_MODEL).folder
    command = [*ISOLATED, sys.executable, "-m", __name__, folder]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=1200)


def levels(name):
    """One of the replicas' metrics, for each of them."""
    pages = sorted(wait_for_replicas("/", 2).items())
    return [float(re.search(rf"^tokenmill_{name} (.*)", text, re.M)[1]) for _, text in pages]


def with_replica(call):
    before = levels("requests_total")
    result = call()
    grown = wait_until(lambda: (now := levels("requests_total")) != before and now)
    return result, [new > old for new, old in zip(grown, before, strict=True)].index(True)


def a_fact_told_to_one_is_recalled_by_the_other(client):
    fact, question = user("My cat is called Biscuit."), user("What is the name of my cat?")
    _, listener = with_replica(lambda: client.text(fact, memory_id="ada"))
    asking = {"memory_id": "ada", "update_rule": "none", "temperature": 0, "max_new_tokens": 24}
    for _ in range(40):
        reply, replica = with_replica(lambda: joined(client.frames(question, **asking)))
        assert "Biscuit" in reply
        if replica != listener:
            return
    pytest.fail("one replica served everything")


def a_hang_up_cancels_the_job(client):
    endless = body("Count:", min_new_tokens=8000, max_new_tokens=8000, use_memory=False)
    before = sum(levels("generated_tokens_total"))
    with client.stream("POST", "/generate_stream", json=endless) as response:
        assert next(response.iter_lines()).startswith("data:")
    wait_until(lambda: not any(levels("running_jobs")))
    assert 0 < sum(levels("generated_tokens_total")) - before < 4000


def a_kill_loses_no_acknowledged_turn(client):
    acknowledged, failed, done = [], [], threading.Event()

    def caller(name):
        turn = 0
        while not done.is_set():
            text, turn = f"Note {turn} is from {name}.", turn + 1
            try:
                client.post("/generate", json=body(text, memory_id=name)).raise_for_status()
                acknowledged.append((name, text))
            except httpx.HTTPError:
                failed.append(name)

    replicas = [p for p in psutil.process_iter() if "ServeReplica" in " ".join(p.cmdline())]
    assert len(replicas) == 2
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(caller, f"caller{number}") for number in range(CALLERS)]
        try:
            wait_until(lambda: len(acknowledged) > 30)
            assert not failed
            replicas[0].kill()
            wait_until(lambda: len(acknowledged) > 120)
        finally:
            done.set()
    for each in callers:
        each.result()
    assert len(failed) == len(set(failed)), "a caller had at most one request in the replica"
    for name, text in acknowledged:
        assert text in client.get(f"/memories/{name}?limit=1000").json()["episodes"]
    wait_for_replicas("/", 2)


if __name__ == "__main__":
    with (
        postgres_server() as database,
        ray_serve(
            {"/": 2}, model_id=sys.argv[1], backend="memory", database_url=database.new_database()
        ),
        Client(URL) as cluster,
    ):
        a_fact_told_to_one_is_recalled_by_the_other(cluster)
        a_hang_up_cancels_the_job(cluster)
        a_kill_loses_no_acknowledged_turn(cluster)
