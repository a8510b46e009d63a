"""The sources that `map` reads: tables, those that fail, and those that wait for a reply."""

import asyncio
import itertools
from pathlib import Path

import datasets
import pandas
import pyarrow
import pytest

from tokenmill import LLM, AsyncLLM
from tokenmill.errors import InvalidRequestError, UnavailableError

SHORT = {"max_new_tokens": 4}
TABLE = {"text": ["the rain", "tea"]}


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint("mistral"), device="cpu") as llm:
        yield llm


@pytest.fixture
def run_with(checkpoint):
    def run(program):
        async def main():
            async with AsyncLLM(checkpoint("mistral"), device="cpu", max_batch_size=2) as llm:
                return await asyncio.wait_for(program(llm), 120)

        return asyncio.run(main())

    return run


def failing(count):
    yield from (f"tea {number}" for number in range(count))
    raise OSError("the disk is gone")


@pytest.mark.parametrize("make", [pandas.DataFrame, pyarrow.table, datasets.Dataset.from_dict])
def test_a_whole_table_is_refused(llm, make):
    with pytest.raises(InvalidRequestError, match="give one of its columns"):
        next(llm.map(make(TABLE), return_errors=True))
    with pytest.raises(InvalidRequestError, match="inputs"):
        llm.generate(make(TABLE))


@pytest.mark.parametrize("rows", [TABLE, b"tea", Path("rows.txt"), None, 7])
def test_what_has_no_rows_is_refused(llm, rows):
    with pytest.raises(InvalidRequestError, match="iterable of prompts"):
        next(llm.map(rows, return_errors=True))


def test_a_series_is_read_in_order_whatever_its_labels(llm):
    replies = llm.map(pandas.Series(TABLE["text"], index=["columns", 0]), **SHORT)
    expected = llm.generate(TABLE["text"], **SHORT)
    assert [r.generated_text for r in replies] == [r.generated_text for r in expected]


@pytest.mark.parametrize("count", [0, 40, 300])
def test_a_source_that_fails_raises_after_the_replies_to_its_rows(llm, count):
    replies = llm.map(failing(count), return_errors=True, **SHORT)
    assert [r.details.generated_tokens > 0 for r in itertools.islice(replies, count)] == [1] * count
    with pytest.raises(OSError, match="disk"):
        next(replies)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_so_does_one_of_the_async_form(run_with, asynchronous):
    replies = []

    async def rows():
        for row in failing(40):
            yield row

    async def program(llm):
        async for reply in llm.map(rows() if asynchronous else failing(40), **SHORT):
            replies.append(reply)

    with pytest.raises(OSError, match="disk"):
        run_with(program)
    assert len(replies) == 40


def test_an_async_source_may_wait_for_each_reply(run_with):
    async def program(llm):
        answers, asked = asyncio.Queue(), ["tea"]

        async def rows():
            for _ in range(3):
                yield asked[-1]
                asked.append(f"tea {await answers.get()}")

        async for reply in llm.map(rows(), **SHORT):
            answers.put_nowait(reply.generated_text)
        return asked

    assert len(run_with(program)) == 4


def test_the_async_form_reads_a_window_ahead_and_leaves_nothing_running(run_with):
    async def program(llm):
        numbers, before = itertools.count(), asyncio.all_tasks()
        replies = llm.map((f"tea {number}" for number in numbers), **SHORT)
        await anext(replies)
        await llm.generate("a", max_new_tokens=50, ignore_eos=True)
        await replies.aclose()
        while asyncio.all_tasks() - before:
            await asyncio.sleep(0)
        return next(numbers), llm.lifecycle.active

    assert run_with(program) == (16, 0)


def test_closing_within_a_map_raises_our_own_error(checkpoint):
    with LLM(checkpoint("mistral"), device="cpu", max_batch_size=1) as llm:
        replies = llm.map(["tea"] * 50, max_new_tokens=400, ignore_eos=True)
        next(replies)
    with pytest.raises(UnavailableError):
        list(replies)
