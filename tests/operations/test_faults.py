from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from tests import faulty
from tests.operations.test_connections import send
from tests.serving import body, together, wait_until
from tokenmill.errors import TokenmillError


@pytest.mark.parametrize("token", [faulty.RAISES, faulty.POISONS])
@pytest.mark.parametrize("mode", [{}, {"top_p": 0.5}, {"num_beams": 2}])
def test_one_job_fails_alone(small, serve_faulty, token, mode):
    with serve_faulty() as client:
        bad = partial(client.post, "/generate", json=body([token], **mode))
        failure, *others = together(bad, *(partial(client.tokens, [5 + i]) for i in range(3)))
        assert (failure.status_code, failure.json()["error_type"]) == (424, "generation")
        assert "secret" not in failure.text
        assert others == [small.tokens([5 + i]) for i in range(3)]
        client.assert_unharmed()


def test_a_failure_within_a_stream_is_its_last_frame(serve_faulty):
    with serve_faulty() as client:
        *tokens, last = client.frames([faulty.RAISES])
        assert (len(tokens), last["error_type"]) == (3, "generation")
        request = {"prompt": [faulty.RAISES], "stream": True, "ignore_eos": True}
        assert client.ok("/v1/completions", request)[-1]["error"]["type"] == "server_error"


@pytest.mark.parametrize(("token", "word"), [(faulty.KILLS, "stopped"), (faulty.HANGS, "stuck")])
def test_a_dead_or_stuck_engine_fails_its_callers_and_its_probes(serve_faulty, token, word):
    with serve_faulty(step_timeout=2) as client:
        long = body([faulty.ENDLESS])
        replies = together(
            *(partial(client.post, "/generate", json=b) for b in (long, body([token])))
        )
        assert [(reply.status_code, word in reply.text) for reply in replies] == [(503, True)] * 2
        assert [client.get(path).status_code for path in ("/live", "/health")] == [503, 503]
        client.llm.model.backend.released.set()


def test_a_full_queue_answers_429_while_health_stays_green(serve_faulty):
    with (
        serve_faulty(max_concurrent_requests=3, max_batch_size=1) as client,
        ThreadPoolExecutor(12) as pool,
    ):
        calls = [
            pool.submit(client.post, "/generate", json=body([faulty.HANGS])) for _ in range(12)
        ]
        wait_until(lambda: sum(call.done() for call in calls) == 9)
        assert client.get("/health").status_code == 200
        client.llm.model.backend.released.set()
        replies = [call.result() for call in calls]
        answers = sorted((reply.status_code, reply.headers.get("retry-after")) for reply in replies)
        assert answers == [(200, None)] * 3 + [(429, "1")] * 9
        client.assert_unharmed()


def test_the_deadline(serve_faulty):
    with serve_faulty(request_timeout=3) as client:
        response = client.post("/generate", json=body([faulty.ENDLESS]))
        assert (response.status_code, "REQUEST_TIMEOUT" in response.text) == (504, True)
        client.assert_unharmed()


def test_a_failed_batch_is_halved_logged_and_counted(serve_faulty, small, caplog):
    prompts = [[faulty.NEEDS_A_SMALL_BATCH], *([5 + i] for i in range(7))]
    with serve_faulty() as client:
        assert client.generate(prompts, max_new_tokens=1) == small.generate(
            prompts, max_new_tokens=1
        )
        assert client.metric("tokenmill_failed_batches_total") == 1
    assert "A batch of 8 jobs failed" in caplog.text


def test_one_key_cannot_fill_the_queue_for_another(serve_faulty):
    with serve_faulty(max_concurrent_requests=4, api_key="a:a,b:b") as client, ExitStack() as stack:
        statuses = []
        for key, count in (("a", 4), ("b", 2)):
            client.headers["authorization"] = f"Bearer {key}"
            for _ in range(count):
                stack.enter_context(send(client, "/generate", body([faulty.ENDLESS])))
            wanted = 4 if key == "a" else 6
            wait_until(lambda wanted=wanted: client.metric("tokenmill_running_jobs") == wanted)
            statuses.append(client.post("/generate", json=body([5])).status_code)
        assert statuses == [429, 429]


def test_a_plug_ins_own_error_is_json(small, monkeypatch):
    def refuse(request, rows):
        if request.prompt[0] == 9:
            raise TokenmillError("not today")
        return admit(request, rows)

    admit = small.llm.model.backend.admit
    monkeypatch.setattr(small.llm.model.backend, "admit", refuse)
    response = small.post("/generate", json=body([9]))
    assert (response.status_code, "not today" in response.json()["error"]) == (424, True)
