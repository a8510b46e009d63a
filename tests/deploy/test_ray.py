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
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    # Ray gives its proxy 5 s to start and 10 s to answer, which a busy machine can outlast.
    variables |= {f"RAY_SERVE_PROXY_{each}_CHECK_TIMEOUT_S": "120" for each in ("READY", "HEALTH")}
    variables["RAY_worker_niceness"] = "0"  # at its own 15, other tests leave it no processor time
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr[-4000:]  # the cause comes after Ray's long log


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
    fact, question = "My cat is called Biscuit.", user("What is the name of my cat?")
    _, listener = with_replica(lambda: client.text(user(fact), memory_id="ada"))
    asking = {"memory_id": "ada", "update_rule": "none", "max_new_tokens": 24, "details": True}
    for _ in range(40):
        frames, replica = with_replica(lambda: client.frames(question, **asking))
        assert frames[-1]["details"]["memory"]["episodes"] == [fact]
        assert "Biscuit" in joined(frames), joined(frames)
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

    processes = psutil.process_iter(["cmdline"])  # which skips those that end meanwhile
    replicas = [each for each in processes if "ServeReplica" in str(each.info["cmdline"])]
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
    kept = {
        (name, text)
        for name in dict(acknowledged)
        for text in client.get(f"/memories/{name}?limit=1000").json()["episodes"]
    }
    assert kept >= set(acknowledged), set(acknowledged) - kept
    wait_for_replicas("/", 2)


if __name__ == "__main__":
    # The tests' seed does not reach a replica, so its replies must be greedy.
    greedy = '{"do_sample": false}'
    settings = {"model_id": sys.argv[1], "backend": "memory", "generation_defaults": greedy}
    settings["memory_judge"] = "none"  # whose first start is slow
    settings["allow_unauthenticated"] = True  # nothing else is in this network
    with (
        postgres_server() as database,
        ray_serve({"/": 2}, database_url=database.new_database(), **settings),
        Client(URL) as cluster,
    ):
        a_fact_told_to_one_is_recalled_by_the_other(cluster)
        a_hang_up_cancels_the_job(cluster)
        a_kill_loses_no_acknowledged_turn(cluster)
