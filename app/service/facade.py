"""The service: resolves a call, submits it, and turns what the engine says into replies."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from ..contracts import Event, Failed, Finished, Progress, Runner
from ..errors import (
    DeadlineError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    TokenmillError,
    UnavailableError,
)
from ..settings import Settings
from ..telemetry.latency import LatencyStreamer
from ..telemetry.metrics import Metrics
from .bridge import Bridge, Inbox
from .calls import Call, Reply, Update
from .checks import check_call
from .defaults import merge
from .model import Model, load_model
from .parameters import Parameters
from .prompts import characters, encode
from .requests import RequestBuilder
from .ticket import Ticket

if TYPE_CHECKING:  # these import torch, which must wait until the port is open
    from .memories import Memories
    from .turn import Turn

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

DEFAULT_PAYLOAD_LIMIT = 32 << 20
LONG_PROMPT = 4096  # characters
LARGE_REPLY = 512  # tokens


async def off_loop_if(heavy: bool, work: Callable[[], Result]) -> Result:
    """Light work costs less than the hop to a thread; heavy work must not hold up the loop."""
    return await asyncio.to_thread(work) if heavy else work()


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics(self._levels)
        self.bridge = Bridge(self._load, self.metrics.observe_step)
        self.memories: Memories | None = None
        self.active = 0  # calls that are running or waiting
        self.draining = False
        self._loaded: Model | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the model is ready, or raises why it cannot be."""
        await self.bridge.start()
        self._watcher = asyncio.create_task(self.bridge.watch(self.settings.step_timeout))

    async def drain(self, hurried: Callable[[], bool] = lambda: False) -> None:
        """Refuse new calls, and give the running ones the grace time."""
        self.draining = True
        deadline = time.monotonic() + self.settings.graceful_termination_timeout
        while self.active and time.monotonic() < deadline and not hurried():
            await asyncio.sleep(0.05)
        self.bridge.fail_all(UnavailableError("the server shut down before this request finished"))

    async def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self.bridge.worker.stop()
        if self.memories:
            await asyncio.to_thread(self.memories.close)

    @property
    def loaded(self) -> bool:
        return self._watcher is not None

    @property
    def model(self) -> Model:
        if not (self.loaded and self._loaded):
            raise UnavailableError("the model is still loading")
        return self._loaded

    @property
    def payload_limit(self) -> int:
        needed = self._loaded.backend.payload_bytes if self._loaded else 0
        return self.settings.payload_limit or max(DEFAULT_PAYLOAD_LIMIT, needed)

    def ready_model(self) -> Model:
        if self.bridge.failure or self.draining:
            raise UnavailableError(self.bridge.failure or "the server is shutting down")
        return self.model

    def check(self, parameters: Parameters) -> None:
        """Raise if no prompt could run with these."""
        _check(self.model, parameters)

    async def generate(self, call: Call) -> list[Reply]:
        """One reply for each prompt, in their order."""
        async with aclosing(self.run(call)) as updates:
            replies = {update.prompt: update.reply async for update in updates if update.reply}
        return [replies[place] for place in range(len(call.prompts))]

    async def run(self, call: Call) -> AsyncGenerator[Update, None]:
        """Closing the generator cancels the call. A bad call raises before anything is yielded."""
        model = self.ready_model()
        with self._place():
            merged = merge(call.parameters, model.layers(call.dialect.defaults))
            check_call(model, call, merged)
            turn = self._turn(model, call, merged)
            async with turn.in_order() if turn else nullcontext():
                tickets = await self._prepare(model, call, merged, turn)
                call.exchange.jobs += [ticket.record for ticket in tickets]
                with self.bridge.running(tickets) as inbox, self._deadline(call, inbox):
                    unfinished = len(tickets)
                    while unfinished:
                        place, events = await inbox.get()
                        update = await _update(place, tickets[place], events, turn)
                        unfinished -= update.reply is not None
                        if update.deltas or update.reply:
                            yield update

    def _load(self) -> Runner:
        self._loaded = model = load_model(self.settings)
        try:  # defaults that no request could run with are the operator's mistake
            _check(model, Parameters())
        except InvalidRequestError as error:
            if model.operator_defaults:
                raise StartupError(f"GENERATION_DEFAULTS: {error}") from error
            logger.warning("Requests must override the default parameters: %s", error)
        if model.backend.memory:
            from .memories import Memories

            self.memories = Memories(self.settings, model.checkpoint.name, model.backend.memory)
        return model.backend

    def _turn(self, model: Model, call: Call, merged: Parameters) -> Turn | None:
        if self.memories is None or merged.use_memory is False:
            return None
        from .turn import Turn

        return Turn(self.memories, model, call, merged)

    async def _prepare(
        self, model: Model, call: Call, merged: Parameters, turn: Turn | None
    ) -> list[Ticket]:
        def tickets() -> list[Ticket]:
            builder, made = RequestBuilder(model, call, merged), []
            for prompt in call.prompts:
                encoded = encode(model, prompt, merged.truncate, call.dialect.add_special_tokens)
                encoded, report = turn.read(prompt, encoded) if turn else (encoded, None)
                request = builder.build(encoded, keep_hidden=bool(turn and turn.writes))
                latency = LatencyStreamer(call.exchange.arrived, self.metrics.observe_token)
                made.append(Ticket(model, call, merged, encoded, request, latency, report))
            return made

        if turn and self.memories:
            return await self.memories.call(tickets)
        size = sum(map(characters, call.prompts)) + 16 * len(merged.mask_tokens or ())
        return await off_loop_if(size > LONG_PROMPT or merged.grammar is not None, tickets)

    def _levels(self) -> dict[str, int]:
        worker, backend = self.bridge.worker, self._loaded and self._loaded.backend
        levels = {"active": self.active, "waiting": worker.waiting, "running": worker.running}
        if backend:
            levels["held"], levels["cached"] = backend.cell_usage()
            levels["cells"] = backend.limits.cells
        return levels

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self.active >= self.settings.max_concurrent_requests:
            raise OverloadedError("Model is overloaded")
        self.active += 1
        try:
            yield
        finally:
            self.active -= 1

    @contextmanager
    def _deadline(self, call: Call, inbox: Inbox) -> Iterator[None]:
        timer, seconds = None, self.settings.request_timeout
        if seconds:
            late = DeadlineError(f"the request took more than {seconds:g} s (REQUEST_TIMEOUT)")
            left = call.exchange.arrived + seconds - time.monotonic()
            timer = asyncio.get_running_loop().call_later(
                left, lambda: inbox.put_nowait((0, [Failed(late)]))
            )
        try:
            yield
        finally:
            if timer:
                timer.cancel()


def _check(model: Model, parameters: Parameters) -> None:
    call, merged = Call([[0]], parameters), merge(parameters, model.layers())
    check_call(model, call, merged)
    RequestBuilder(model, call, merged)


async def _update(place: int, ticket: Ticket, events: Sequence[Event], turn: Turn | None) -> Update:
    last = events[-1]
    if isinstance(last, Failed):
        if isinstance(last.error, TokenmillError):
            raise last.error
        logger.error("A request failed in the engine", exc_info=last.error)
        raise GenerationError(f"{type(last.error).__name__}; the server's log has the details")
    deltas = [delta for e in events if isinstance(e, Progress) for delta in ticket.deltas(e)]
    if not isinstance(last, Finished):
        return Update(place, deltas, None)
    if turn:  # a reply that was sent is durable
        await turn.write(ticket.request, last.completions[0].tokens)
    tokens = sum(len(completion.tokens) for completion in last.completions) + len(
        last.prompt_tokens
    )
    heavy = tokens * (1 + ticket.request.top_n_tokens) > LARGE_REPLY
    return Update(place, deltas, await off_loop_if(heavy, lambda: ticket.reply(last)))
