"""The bridge between the engine's thread and the event loop, which it wakes once a step."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from ..contracts import Event, Failed, Finished, Request, Runner, StepReport
from ..engine.job import Job
from ..engine.loop import Worker
from ..errors import GenerationError, TokenmillError
from .processor import OutputProcessor

logger = logging.getLogger(__name__)

Inbox = asyncio.Queue[tuple[int, list[Event]]]  # a prompt's place in its call, and a step's events
Post = Callable[[int, list[Event]], None]  # takes the same, on the event loop
Shortcut = Callable[[int, list[Event]], bool]  # the same, or else returns False
Submit = Callable[[Mapping[int, OutputProcessor]], None]  # starts a job for each, by its place

JOBS_AHEAD = 1024  # of a call with very many, those that are handed to the engine at a time
STOP_SECONDS = 5  # to wait for a step that is under way; the thread ends after it in any case


class Bridge:
    """The event loop's handle on the engine."""

    def __init__(
        self, load: Callable[[], Mapping[str, Runner]], observe: Callable[[StepReport], None]
    ) -> None:
        self.worker = Worker(load, self._after_step)
        self._observe = observe
        self._outbox: dict[tuple[Post, int], list[Event]] = defaultdict(list)  # engine thread only

    async def start(self) -> None:
        """Returns once the model is loaded and warm. From now on, events go to the running loop."""
        self._loop = asyncio.get_running_loop()
        if not (self.worker.ready.running() or self.worker.ready.done()):
            self.worker.start()
        await asyncio.wrap_future(self.worker.ready)

    async def stop(self) -> None:
        """End the engine's thread. One that is still loading is not waited for."""
        self.worker.stop()
        deadline = time.monotonic() + STOP_SECONDS * self.worker.ready.done()
        while self.worker.alive and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    async def failure(self, step_timeout: float) -> tuple[str, BaseException | None]:
        """Wait until the engine has died or is stuck, and return the reason with its cause."""
        ended = asyncio.wrap_future(self.worker.ended)
        try:
            while not ended.done() and self.worker.step_seconds < step_timeout:
                await asyncio.wait([ended], timeout=min(step_timeout / 4, 5))
            if ended.done():
                return "the engine has stopped", ended.exception()
            return "the engine is stuck", None
        finally:
            ended.cancel()  # the engine may outlive this loop

    @contextmanager
    def running(
        self, shortcut: Shortcut | None = None, call: Hashable = None
    ) -> Iterator[tuple[Inbox, Submit]]:
        """Open a channel. Whatever is left of its jobs is cancelled on the way out.

        Events that `shortcut` takes never reach the inbox, which spares a task its waking.
        Channels that give the same `call` have one call's share of the engine between them.
        """
        inbox: Inbox = asyncio.Queue()
        jobs: list[Job] = []

        def post(place: int, events: list[Event]) -> None:
            try:
                if shortcut and shortcut(place, events):
                    return
            except Exception as error:
                events = [Failed(error)]
            inbox.put_nowait((place, events))

        def submit(processors: Mapping[int, OutputProcessor]) -> None:
            new = [
                Job(processor.request, partial(self._emit, post, place, processor), call or inbox)
                for place, processor in processors.items()
            ]
            jobs[:] = [*(job for job in jobs if not job.over), *new]
            self.worker.submit(new)

        try:
            yield inbox, submit
        finally:
            shortcut = None
            for job in jobs:
                job.cancel()

    async def run(
        self,
        requests: Sequence[Request],
        on_start: Callable[[], None] = lambda: None,
        call: Hashable = None,
    ) -> list[Finished]:
        """Run jobs that are not streamed, to their ends. `on_start` runs on the engine's thread."""
        inbox: Inbox = asyncio.Queue()
        jobs: dict[int, Job] = {}  # that the engine has
        ends: dict[int, Finished] = {}
        call = call or inbox

        def post(place: int, events: list[Event]) -> None:
            inbox.put_nowait((place, events))

        try:
            while len(ends) < len(requests):
                if len(jobs) <= JOBS_AHEAD // 2 and (first := len(ends) + len(jobs)) < len(
                    requests
                ):
                    new = {
                        place: Job(each, partial(self._emit_end, post, place, on_start), call)
                        for place, each in enumerate(requests[first : first + JOBS_AHEAD], first)
                    }
                    jobs |= new
                    self.worker.submit([*new.values()])
                place, (end,) = await inbox.get()
                if isinstance(end, Failed):
                    raise safe_to_show(end.error)
                assert isinstance(end, Finished)
                ends[place] = end
                del jobs[place]
        finally:
            for job in jobs.values():
                job.cancel()
        return [ends[place] for place in range(len(requests))]

    def prefetch(self, request: Request) -> None:
        """Start a job whose only purpose is to leave its prompt in the prefix cache."""
        self.worker.submit([Job(request, lambda _: None)])

    def _emit_end(self, post: Post, place: int, on_start: Callable[[], None], event: Event) -> None:
        if isinstance(event, Finished | Failed):
            self._outbox[post, place].append(event)
        else:
            on_start()

    def _emit(self, post: Post, place: int, processor: OutputProcessor, event: Event) -> None:
        if processor.stamp(event):
            self._outbox[post, place].append(event)

    def _after_step(self, report: StepReport) -> None:
        self._observe(report)
        if self._outbox:
            mail, self._outbox = self._outbox, defaultdict(list)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver, mail)

    @staticmethod
    def _deliver(mail: dict[tuple[Post, int], list[Event]]) -> None:
        for (post, place), events in mail.items():
            post(place, events)


def safe_to_show(error: Exception) -> TokenmillError:
    if isinstance(error, TokenmillError):
        return error
    logger.error("A request failed in the engine", exc_info=error)
    return GenerationError(f"{type(error).__name__}; the server's log has the details")
