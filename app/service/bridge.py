"""The border between the engine's thread and the event loop, which is woken once per step."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from ..contracts import Event, Failed, Runner, StepReport
from ..engine.job import Job
from ..engine.worker import Worker
from ..errors import UnavailableError
from .ticket import Ticket

logger = logging.getLogger(__name__)

Inbox = asyncio.Queue[tuple[int, list[Event]]]  # a ticket's place in its call, and a step's events


class Bridge:
    def __init__(self, load: Callable[[], Runner], observe: Callable[[StepReport], None]) -> None:
        self.worker = Worker(load, self._after_step)
        self.failure: str | None = None  # why the engine is of no more use
        self._observe = observe
        self._outbox: dict[tuple[Inbox, int], list[Event]] = defaultdict(list)  # engine thread only
        self._inboxes: set[Inbox] = set()

    async def start(self) -> None:
        """Returns once the model is loaded and warm."""
        self._loop = asyncio.get_running_loop()
        self.worker.start()
        await asyncio.wrap_future(self.worker.ready)

    async def watch(self, step_timeout: float) -> None:
        """Fail every caller, now and later, once the engine has died or is stuck."""
        ended = asyncio.wrap_future(self.worker.ended)
        while not ended.done() and self.worker.step_seconds < step_timeout:
            await asyncio.wait([ended], timeout=min(step_timeout / 4, 5))
        self.failure = "the engine has stopped" if ended.done() else "the engine is stuck"
        cause = ended.exception() if ended.done() else None
        logger.critical("%s; restart the server", self.failure.capitalize(), exc_info=cause)
        self.fail_all(UnavailableError(self.failure))

    def fail_all(self, error: Exception) -> None:
        for inbox in self._inboxes:
            inbox.put_nowait((0, [Failed(error)]))

    @contextmanager
    def running(self, tickets: Sequence[Ticket]) -> Iterator[Inbox]:
        """Submit the tickets' jobs, and cancel whatever is left of them on the way out."""
        if self.failure:
            raise UnavailableError(self.failure)
        inbox: Inbox = asyncio.Queue()
        jobs = [
            Job(ticket.request, partial(self._emit, inbox, place, ticket))
            for place, ticket in enumerate(tickets)
        ]
        self._inboxes.add(inbox)
        self.worker.submit(jobs)
        try:
            yield inbox
        finally:
            self._inboxes.remove(inbox)
            for job in jobs:
                job.cancel()

    def _emit(self, inbox: Inbox, place: int, ticket: Ticket, event: Event) -> None:
        if ticket.stamp(event):
            self._outbox[inbox, place].append(event)

    def _after_step(self, report: StepReport) -> None:
        self._observe(report)
        if self._outbox:
            mail, self._outbox = self._outbox, defaultdict(list)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver, mail)

    @staticmethod
    def _deliver(mail: dict[tuple[Inbox, int], list[Event]]) -> None:
        for (inbox, place), events in mail.items():
            inbox.put_nowait((place, events))
