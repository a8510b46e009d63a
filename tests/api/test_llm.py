"""`LLM` and `AsyncLLM`, against the server's answers."""

import asyncio
import gc
import itertools
import logging
import sqlite3
import threading
import weakref
from functools import partial

import numpy as np
import psutil
import pytest

from tests import faulty, oracle
from tests.serving import together, user, wait_until
from tokenmill import LLM, AsyncLLM
from tokenmill.errors import InvalidRequestError, StartupError, UnavailableError

SHORT = {"max_new_tokens": 12}


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint("mistral"), device="cpu") as llm:
        yield llm


def without_timings(reply):
    del reply["details"]["timings"]
    return reply


@pytest.mark.parametrize("inputs", ["the rain", [5, 6], user("tea?")])
@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"top_k": 9, "seed": 1, "top_n_tokens": 2}])
def test_replies_and_frames_are_the_servers(llm, small, inputs, mode):
    reply = llm.generate(inputs, **SHORT, **mode)
    expected = small.generate(inputs, details=True, **mode)
    assert len(reply.details.timings.token_ms) == reply.details.generated_tokens
    assert without_timings(reply.model_dump()) == without_timings(expected)
    frames = list(llm.stream(inputs, **SHORT, **mode))
    assert [frame.token for frame in frames] == reply.details.tokens
    assert frames[-1].generated_text == reply.generated_text


def test_a_list_of_any_length_and_pythons_other_sequences(llm, small, checkpoint):
    texts = [f"the rain {number}" for number in range(200)]
    replies = llm.generate(tuple(texts), **SHORT)
    assert [reply.generated_text for reply in replies[-3:]] == list(map(small.text, texts[-3:]))
    ids = np.array([1, 270, 280])
    vectors = oracle.reference(checkpoint("mistral")).get_input_embeddings().weight[ids][None]
    tokens = [llm.generate(each, **SHORT).details.tokens for each in (ids, vectors)]
    assert [[token.id for token in each] for each in tokens] == [small.ids([1, 270, 280])] * 2


def test_map_is_batched_in_order_and_reads_only_a_window_ahead(llm, small):
    numbers = itertools.count()
    replies = llm.map((f"the {'rain ' * (n % 7)}{n}" for n in numbers), **SHORT)
    first = [reply.generated_text for reply in itertools.islice(replies, 9)]
    assert first == [small.text(f"the {'rain ' * (n % 7)}{n}") for n in range(9)]
    assert next(numbers) <= 256 + 9
    replies.close()


def test_map_takes_a_dataset_column_and_a_cursor(llm, small):
    datasets = pytest.importorskip("datasets")
    texts, chats = ["a", "the rain"], [user("a"), user("tea")]
    dataset = datasets.Dataset.from_dict({"text": texts, "chat": chats})
    cursor = sqlite3.connect(":memory:").execute("VALUES ('a'), ('the rain')")  # for one thread
    for rows, prompts in (
        (dataset["text"], texts),
        (dataset["chat"], chats),
        ((text for (text,) in cursor), texts),
    ):
        assert [r.generated_text for r in llm.map(rows, **SHORT)] == list(map(small.text, prompts))


def test_a_bad_row_raises_in_its_turn_or_is_returned(llm):
    rows = ["a", "", "b \ud83d", None, ["a", "b"], "c"]
    replies = llm.map(rows, **SHORT)
    assert next(replies).details
    with pytest.raises(InvalidRequestError, match="empty"):
        next(replies)
    results = llm.map(rows, return_errors=True, **SHORT)
    assert [isinstance(each, InvalidRequestError) for each in results] == [0, 1, 1, 1, 1, 0]
    with pytest.raises(InvalidRequestError, match="num_beams"):
        next(llm.map(rows, return_errors=True, num_beams=999))
    with pytest.raises(InvalidRequestError, match="iterable of prompts"):
        next(llm.map("the rain"))


@pytest.mark.parametrize(
    ("inputs", "parameters", "field"),
    [
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"num_beams": 99}, "num_beams"),
        ("a", {"colour": 1}, "colour"),
        ([400], {}, "inputs"),
    ],
)
def test_an_error_carries_its_field(llm, inputs, parameters, field):
    with pytest.raises(InvalidRequestError, match=field) as refusal:
        llm.generate(inputs, **parameters)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"thread": 1}, "`THREAD`: there is no such"), ({"max_total_tokens": 9999}, "512 positions")],
)
def test_a_bad_setting_is_named(checkpoint, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(checkpoint("mistral"), **settings)


def test_threads_share_it_and_so_does_a_running_loop(llm, small):
    async def notebook_cell():
        frames = list(llm.stream("a", **SHORT))
        return llm.generate("a", **SHORT).generated_text, frames[-1].generated_text

    assert asyncio.run(notebook_cell()) == (small.text("a"),) * 2
    replies = together(*(partial(llm.generate, [5 + i], **SHORT) for i in range(8)))
    assert [reply.generated_text for reply in replies] == [small.text([5 + i]) for i in range(8)]


def test_the_host_program_is_left_alone(checkpoint, monkeypatch):
    for name, value in {"MODEL_ID": "a/b", "MAX_TOTAL_TOKENS": "9", "BACKEND": "redis"}.items():
        monkeypatch.setenv(name, value)

    def state():
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return listening, logging.root.handlers[:], logging.root.level, gc.get_freeze_count() > 0

    before = state()
    with LLM(checkpoint("mistral"), device="cpu") as llm:
        assert (llm.info.max_total_tokens, state()) == (512, before)


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_leaving_frees_the_threads_and_the_model(checkpoint, tmp_path, leave):
    before = set(threading.enumerate())
    llm = LLM(
        checkpoint("mistral"),
        device="cpu",
        backend="memory",
        data_dir=tmp_path,
        memory_embedder="none",
    )
    assert llm.generate("a " * 3000, truncate=9, memory_id="a").details.memory.written
    backend = weakref.ref(llm._llm.model.backend)
    if leave == "close":
        llm.close()
        assert backend() is None
        with pytest.raises(UnavailableError, match="closed"):
            llm.generate("a")
    del llm
    wait_until(lambda: set(threading.enumerate()) <= before and backend() is None)


def test_a_stream_that_is_left_is_cancelled(checkpoint):
    with LLM(checkpoint("mistral"), device="cpu", backend=faulty.NAME, speculate=0) as llm:
        for _ in llm.stream([5], max_new_tokens=500, ignore_eos=True):
            break
        wait_until(lambda: not llm._llm.lifecycle.active)
        assert llm._llm.metrics.generated_tokens < 500


def test_the_async_form(checkpoint, small):
    texts = [f"tea {number}" for number in range(150)]

    async def rows():
        for text in texts:
            yield text

    async def program():
        async with AsyncLLM(checkpoint("mistral"), device="cpu") as llm:
            gathered = await asyncio.gather(*(llm.generate(text, **SHORT) for text in texts))
            mapped = [reply async for reply in llm.map(rows(), **SHORT)]
            frames = [frame async for frame in llm.stream(texts[0], **SHORT)]
            batches = llm.metrics.registry.get_sample_value("tokenmill_batch_size_count")
        assert [r.generated_text for r in gathered] == [r.generated_text for r in mapped]
        assert frames[-1].generated_text == mapped[0].generated_text == small.text(texts[0])
        assert batches < 12 * 150

    asyncio.run(program())


def test_its_own_defaults_are_not_warned_about(checkpoint, caplog):
    with LLM(checkpoint("mistral"), max_episodes=5):
        assert "no use for MAX_EPISODES\n" in caplog.text
