"""`AsyncLLM`, which wires the service together and is the entrance to it."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack, aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from ..contracts import Floats, Task
from ..errors import (
    ROW_ERRORS,
    NotFoundError,
    TokenmillError,
    UnavailableError,
)
from ..machine import release_memory
from ..service.calls import Call
from ..service.embedding import EmbedOptions, Encoder, Ranked, RerankOptions, ranking
from ..service.generation import Generator
from ..service.info import Info, describe_server
from ..service.lifecycle import Lifecycle
from ..service.model import Model
from ..service.outputs import Generation, StreamFrame
from ..service.parameters import Parameters
from ..service.replies import Reply, Updates
from ..service.results import Frames, generations
from ..service.stored import ResponseStore
from ..service.tokens import TokenSpan, decode, token_spans
from ..settings import DEFAULT_PAYLOAD_LIMIT
from ..telemetry.metrics import Metrics
from ..workers import Workers
from .arguments import (
    ModelArgument,
    call_from,
    ids_from,
    options_from,
    parameters_from,
    row_call,
    settings_from,
    text_from,
    texts_from,
)
from .models import Models
from .rows import Rows, check_rows, in_order, rows_ahead, rows_at_once

if TYPE_CHECKING:  # it imports torch, which must wait until a server's port is open
    from ..memory.manager import MemoryManager


THREADS = 2  # for each owner; most of their work holds the GIL, so more would not be faster
CLOSED = "this LLM is closed"


class AsyncLLM:
    """A model with its batching engine, for use on one event loop at a time.

    `model` is a hub id or a folder, and any other setting is a keyword. No setting is read from
    the environment. The model loads on entering `async with`, or at the first call.
    """

    def __init__(self, model: ModelArgument = None, **settings: Any) -> None:
        self.settings = settings_from(model, settings)
        self.lifecycle, self.workers = Lifecycle(self.settings), Workers("tokenmill", THREADS)
        self.metrics, self.home = Metrics(self._levels), Home()
        self.responses = ResponseStore(
            int(self.settings.stored_responses_mb * 1e6),
            self.settings.stored_responses_ttl,
            self.metrics.evicted_responses.inc,
        )
        self._models = Models(self.settings, self.workers, self.metrics, self.responses)
        self._bridge = self._models.bridge
        self._starting: asyncio.Task[None] | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._stopped = False

    async def __aenter__(self) -> AsyncLLM:
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load the model, unless that is done. Raises why it cannot be loaded."""
        if self._stopped:
            raise UnavailableError(CLOSED)
        if self.home.move_here(busy=self.lifecycle.active > 0):
            self._cancel_tasks()
            self._starting = asyncio.create_task(self._start())
        assert self._starting
        await asyncio.shield(self._starting)

    async def stop(self) -> None:
        """Abort what is running, end the threads, and let go of the model."""
        self._stopped = True
        if self.home.forked:
            return
        self.lifecycle.close()
        self._cancel_tasks()
        await self._bridge.stop()
        self.workers.close()
        self._models.close()

    async def close(self) -> None:
        """Stop, and give the model's memory back to the system."""
        await self.stop()
        release_memory()

    @overload
    async def generate(self, inputs: str, **parameters: Any) -> Generation: ...
    @overload
    async def generate(self, inputs: list[str], **parameters: Any) -> list[Generation]: ...
    @overload
    async def generate(self, inputs: Any, **parameters: Any) -> Any: ...

    async def generate(self, inputs: Any, **parameters: Any) -> Generation | list[Generation]:
        """Do what `POST /generate` does. A list of prompts gives a list of replies."""
        call, several = call_from(inputs, parameters_from(parameters))
        results = generations(call, await self.replies(call))
        return results if several else results[0]

    async def stream(self, inputs: Any, **parameters: Any) -> AsyncGenerator[StreamFrame, None]:
        """Yield the frames of `POST /generate_stream`. Closing the generator cancels the rest."""
        call, _ = call_from(inputs, parameters_from(parameters), stream=True)
        frames = Frames(call)
        await self.start()
        async with self.submit(call) as updates:
            async for update in updates:
                for frame in frames.of(update):
                    yield frame

    async def map(
        self,
        rows: Rows,
        *,
        return_errors: bool = False,
        **parameters: Any,
    ) -> AsyncGenerator[Any, None]:
        """Yield a reply for each prompt, in order. Rows are read as they are needed, and batched.

        A row that fails raises in its turn, or with `return_errors` yields its error. An error
        of `rows` itself is raised after the replies to the rows before it.
        """
        check_rows(rows, asynchronous=True)
        run = await self.row_runner(parameters_from(parameters))
        async with aclosing(in_order(rows, run, rows_ahead(self.settings))) as results:
            async for result in results:
                yield unwrapped(result, return_errors)

    async def embed(self, texts: str | Iterable[str], **options: Any) -> Floats:
        """Do what `POST /v1/embeddings` does. A list gives [texts, dimensions]."""
        checked, given = options_from(EmbedOptions, options), texts_from(texts)
        await self.start()
        work = partial(self.encoder("embed").embed, given, checked)
        vectors, _ = await self.lifecycle.run("", time.monotonic(), work)
        return vectors[0] if isinstance(texts, str) else vectors

    async def rerank(self, query: str, texts: Iterable[str], **options: Any) -> list[Ranked]:
        """Do what `POST /v1/rerank` does: each text's `index` and `relevance_score`, best first."""
        checked, given = options_from(RerankOptions, options), texts_from(texts, query)
        await self.start()
        work = partial(self.encoder("rerank").score, query, given, checked)
        scores, _ = await self.lifecycle.run("", time.monotonic(), work)
        return ranking(scores, checked.top_n)

    async def tokenize(
        self, prompt: Any, parameters: Parameters | None = None, owner: str = ""
    ) -> tuple[str, list[TokenSpan]]:
        """The text that the model would read for a text or a conversation, and its tokens."""
        await self.start()
        work = partial(token_spans, self.model, text_from(prompt), parameters or Parameters())
        return await self.workers.run(owner, work)

    async def detokenize(
        self, ids: Sequence[int], skip_special_tokens: bool = True, owner: str = ""
    ) -> str:
        await self.start()
        model = self.model
        return await self.workers.run(
            owner, lambda: decode(model, ids_from(ids), skip_special_tokens)
        )

    @property
    def info(self) -> Info:
        """The model, its backend and the limits in force."""
        recall = self._models.memories.recalls_by if self._models.memories else None
        self._require_loaded()
        model = self._models.generator.model if self._models.generator else None
        encoders = [*self._models.encoders.served.values()]
        return describe_server(self.settings, model, encoders, self.payload_limit, recall)

    @property
    def memories(self) -> MemoryManager:
        name = self.model.backend_name
        if self._models.memories is None:
            raise NotFoundError(f"the {name} backend has no memories; start with BACKEND=memory")
        return self._models.memories

    # What follows is for protocols, which make their own `Call`s.

    def submit(self, call: Call) -> Submission:
        """Check and queue a call, or raise why it is refused. Leaving the block cancels it."""

        async def admit(stack: ExitStack) -> Updates:
            if self.lifecycle.loaded:  # a server refuses calls while it loads
                await self.start()
            updates = Updates(call)
            work = partial(self._ready_generator().run, updates)
            stack.enter_context(
                self.lifecycle.admit(call.owner, call.record.arrived, work, updates.fail)
            )
            await updates.accepted()
            return updates

        return Submission(admit)

    async def replies(self, call: Call) -> list[Reply]:
        """Run a call, and return the reply to each of its prompts, in their order."""
        await self.start()
        async with self.submit(call) as updates:
            replies = {update.prompt: update.reply async for update in updates if update.reply}
        return [replies[place] for place in range(len(replies))]

    async def check(self, parameters: Parameters) -> None:
        """Raise if no prompt could run with these parameters."""
        await self.start()
        await self._ready_generator().check(parameters)

    async def row_runner(
        self, parameters: Parameters
    ) -> Callable[[Any], Coroutine[Any, Any, Generation | TokenmillError]]:
        """Check a dataset's parameters, and return a function that runs one of its rows.

        That returns the error of a bad row, and raises one that is no fault of the row's.
        """
        await self.check(parameters)
        places = asyncio.Semaphore(rows_at_once(self.settings))

        async def run(row: Any) -> Generation | TokenmillError:
            try:
                async with places:
                    call = row_call(row, parameters)
                    return generations(call, await self.replies(call))[0]
            except ROW_ERRORS as error:
                return error

        return run

    @property
    def model(self) -> Model:
        return self._loaded_generator().model

    def encoder(self, task: Task) -> Encoder:
        self._require_loaded()
        return self._models.encoders.serving(task)

    @property
    def payload_limit(self) -> int:
        needed = self._models.generator.model.backend.payload_bytes if self._models.generator else 0
        return self.settings.payload_limit or max(DEFAULT_PAYLOAD_LIMIT, needed)

    @property
    def import_limit(self) -> int:
        """The bytes that an imported memory may have, which is enough for any export."""
        return max(
            self.payload_limit, self._models.memories.largest_export if self._models.memories else 0
        )

    def _ready_generator(self) -> Generator:
        self.lifecycle.check_ready()
        return self._loaded_generator()

    def _loaded_generator(self) -> Generator:
        self._require_loaded()
        if not self._models.generator:
            raise self._models.encoders.cannot_generate()
        return self._models.generator

    def _require_loaded(self) -> None:
        if not (self._starting or self._stopped):
            raise UnavailableError("the model is not loaded yet; await `start`, or any call")
        if self._stopped or not self.lifecycle.loaded:
            raise UnavailableError(self.lifecycle.unready)

    def _cancel_tasks(self) -> None:
        for task in (self._starting, *self._watchers):
            if task and not task.get_loop().is_closed():
                task.cancel()

    async def _start(self) -> None:
        """What each new loop begins with. Only the first has the model loaded."""
        await self._bridge.start()
        if not self.lifecycle.loaded:
            await self._models.finish_loading()
            self.lifecycle.loaded = True
        self._watchers = [*map(asyncio.create_task, (self._watch(), self.responses.sweep()))]

    async def _watch(self) -> None:
        self.lifecycle.fail(*await self._bridge.failure(self.settings.step_timeout))

    def _levels(self) -> dict[str, int]:
        worker, active = self._bridge.worker, self.lifecycle.active
        levels = {"active": active, "waiting": worker.waiting, "running": worker.running}
        levels["responses"], levels["response_bytes"] = self.responses.usage()
        if self._models.generator:
            backend = self._models.generator.model.backend
            levels["held"], levels["cached"] = backend.cell_usage()
            levels["cells"] = backend.limits.cells
            for kind, counts in backend.bounded_usage().items():
                levels |= zip((f"{kind}_used", f"{kind}_cached", kind), counts, strict=True)
        return levels


def unwrapped(result: Generation | TokenmillError, return_errors: bool) -> Any:
    if isinstance(result, TokenmillError) and not return_errors:
        raise result
    return result


class Home:
    """The process that has a model's threads, and the event loop that they report to."""

    def __init__(self) -> None:
        self._process: int | None = None  # not before the first call, which may follow a fork
        self._loop: asyncio.AbstractEventLoop | None = None
        self._moving = threading.Lock()

    @property
    def forked(self) -> bool:
        """Whether this is a child's copy, which has none of the threads."""
        return self._process not in (None, os.getpid())

    def check_process(self) -> None:
        if self.forked:
            raise UnavailableError(
                "this model was loaded before a fork, and its threads stayed in the parent; load "
                "one in each process, or call it from threads, which share its batches"
            )

    def move_here(self, busy: bool) -> bool:
        """Take the running loop, and say whether it is new. `busy`: the last one has calls."""
        self.check_process()
        with self._moving:
            if (here := asyncio.get_running_loop()) is (last := self._loop):
                return False
            if last and (last.is_running() or (busy and not last.is_closed())):
                raise UnavailableError(
                    "this AsyncLLM is in use on another event loop; to share a model among loops "
                    "or threads, use LLM"
                )
            self._process, self._loop = os.getpid(), here
            return True


class Submission:
    """An `async with` that admits a call. `admit` puts on a stack what leaving must undo.

    This is no `asynccontextmanager`, because a loop that ends closes all its generators in any
    order, and one of those fails if it is closed before the stream that is inside it.
    """

    def __init__(self, admit: Callable[[ExitStack], Awaitable[Updates]]) -> None:
        self._admit = admit

    async def __aenter__(self) -> Updates:
        with ExitStack() as stack:
            updates = await self._admit(stack)
            self._leaving = stack.pop_all()
        return updates

    async def __aexit__(self, *_: object) -> None:
        self._leaving.close()
