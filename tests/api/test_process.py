"""A model in someone else's program: its threads, its forks, its event loops and its end."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.serving import serve, user
from tokenmill import LLM, AsyncLLM
from tokenmill.backends.decoder import DecoderBackend
from tokenmill.errors import InvalidRequestError, StartupError, UnavailableError
from tokenmill.settings import Settings, read_settings

SHORT = {"max_new_tokens": 12}
THREADS = """
import os, sys
os.environ["NUMBA_NUM_THREADS"] = "4"
import torch
from tokenmill.kernels.cpu.recorder import CpuKernels
torch.set_num_threads(1)
CpuKernels(1)
print(torch.get_num_threads())
"""
FORKS = """
import os, signal, sys
from tokenmill import LLM
from tokenmill.errors import UnavailableError

def text(llm):
    return llm.generate("tea", max_new_tokens=8).generated_text

with LLM(sys.argv[1], device="cpu", threads=2) as parents:
    expected, stream = text(parents), parents.stream("tea", max_new_tokens=8, ignore_eos=True)
    next(stream)
    if not os.fork():
        signal.alarm(200)
        for call in (lambda: text(parents), lambda: next(stream), lambda: next(parents.map(["a"]))):
            try:
                call()
            except UnavailableError as error:
                print("fork" in str(error))
        with LLM(sys.argv[1], device="cpu", threads=2) as own:
            print(text(own) == expected)
        sys.exit()
    print(os.wait()[1], len([*stream]), text(parents) == expected)
"""


class GatedBackend(DecoderBackend):
    """It loads once the test lets it."""

    gate = threading.Event()

    def __init__(self, checkpoint, settings):
        self.gate.wait()
        super().__init__(checkpoint, settings)


@pytest.fixture
def gated():
    GatedBackend.gate.clear()
    yield f"{__name__}:GatedBackend"
    GatedBackend.gate.set()


def printed(program, *words):
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return done.stdout.split()


def run(work):
    return asyncio.run(asyncio.wait_for(work, 200))


def test_starting_numba_leaves_torch_with_the_threads_that_it_was_given():
    assert printed(THREADS) == ["1"]


@pytest.mark.slow
def test_a_child_is_refused_its_parents_model_and_can_load_its_own(checkpoint):
    assert printed(FORKS, checkpoint("mistral")) == [*["True"] * 4, "0", "7", "True"]


def test_an_async_llm_serves_one_loop_after_another(checkpoint, small, caplog):
    llm = AsyncLLM(checkpoint("mistral"), device="cpu")

    async def crowd(letter):
        """Enough at once that some wait for a worker, and for a grammar."""
        grammar = {"type": "regex", "value": f"{letter}{{3}}"}
        await asyncio.gather(*(llm.tokenize("tea") for _ in range(8)))
        replies = await asyncio.gather(*(llm.generate("a", grammar=grammar) for _ in range(4)))
        return {reply.generated_text for reply in replies}

    assert [run(crowd(letter)) for letter in "ab"] == [{"aaa"}, {"bbb"}]
    assert run(llm.generate("tea", **SHORT)).generated_text == small.text("tea")
    run(llm.close())
    with pytest.raises(UnavailableError, match="closed"):
        run(llm.generate("tea"))
    assert "ERROR" not in caplog.text


def test_a_load_goes_on_when_its_loop_ends(checkpoint, small, gated):
    llm = AsyncLLM(checkpoint("mistral"), device="cpu", backend=gated)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(llm.start(), 0.05))
    GatedBackend.gate.set()
    assert run(llm.generate("tea", **SHORT)).generated_text == small.text("tea")
    run(llm.close())


def test_two_loops_at_once_are_refused(checkpoint):
    async def program():
        async with AsyncLLM(checkpoint("mistral"), device="cpu") as llm:
            with pytest.raises(UnavailableError, match="another event loop"):
                await asyncio.to_thread(run, llm.generate("tea"))
            return await llm.generate("tea", max_new_tokens=1)

    assert run(program()).details.generated_tokens == 1


def test_streams_that_are_half_read_end_quietly(checkpoint, caplog):
    endless = {"max_new_tokens": 400, "ignore_eos": True}
    with LLM(checkpoint("mistral"), device="cpu") as llm:
        streams = [llm.stream("tea", **endless) for _ in range(20)]
        assert all(next(stream) for stream in streams)

    async def program():
        async with AsyncLLM(checkpoint("mistral"), device="cpu") as llm:
            streams.extend(llm.stream("tea", **endless) for _ in range(20))
            streams.extend(llm.map(["tea"] * 9, **SHORT) for _ in range(3))
            assert all([await anext(stream) for stream in streams[20:]])

    run(program())
    assert "ERROR" not in caplog.text


def test_tokenizing_loads_the_model_and_checks_its_input(checkpoint, small):
    async def program(first, second):
        with pytest.raises(UnavailableError, match="not loaded yet"):
            _ = first.info
        _, spans = await first.tokenize("the rain")
        assert (ids := [span["id"] for span in spans]) == expected
        assert await second.detokenize(np.array(ids)) == "the rain"
        assert (await first.tokenize(user("tea")))[0] == "<s>[INST] tea [/INST]"
        for bad in (None, [1], ["a", "b"], "\ud83d"):
            with pytest.raises(InvalidRequestError):
                await first.tokenize(bad)
        for bad in (None, "tea", [1.5], [400]):
            with pytest.raises(InvalidRequestError, match="ids"):
                await first.detokenize(bad)
        await asyncio.gather(first.close(), second.close())

    expected = small.encode("the rain")
    run(program(*(AsyncLLM(checkpoint("mistral"), device="cpu") for _ in range(2))))


def test_a_server_does_not_keep_a_tokenizing_client_waiting_for_the_load(checkpoint, gated):
    bodies = {"tokenize": {"inputs": "a"}, "detokenize": {"ids": [5]}}
    bodies["chat_tokenize"] = {"messages": user("a")}
    with serve(checkpoint("mistral"), wait=False, backend=gated) as client:
        for path, body in bodies.items():
            assert client.post(f"/{path}", json=body, timeout=60).status_code == 503


def test_none_is_an_absent_setting_and_a_path_is_a_text(tmp_path):
    absent = AsyncLLM("a/b", **dict.fromkeys(Settings.model_fields))
    assert absent.settings == AsyncLLM("a/b").settings
    assert AsyncLLM(draft_model_id=tmp_path).settings.draft_model_id == str(tmp_path)
    with pytest.raises(StartupError, match="`THREAD`: there is no such"):
        AsyncLLM(thread=None)
    with pytest.raises(StartupError, match="MODEL_ID"):
        AsyncLLM(4)


@pytest.mark.parametrize("value", [None, False, -4, 1.5, b"a", [4], [None], {4: 4}, object()])
def test_a_setting_of_any_type_is_taken_or_refused_by_name(value):
    refusals = {}
    for name in Settings.model_fields:
        try:
            read_settings(Settings, {name: value})
        except StartupError as error:
            refusals[name.upper()] = str(error)
    assert "QUANTIZE" in refusals
    assert all(name in message for name, message in refusals.items())
