"""The engine's thread. It loads the model too, since each calling thread starts an OpenMP pool."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import takewhile

from ..contracts import Event, Failed, Request, Runner, StepReport
from .job import Job
from .loop import Engine

PROBES = 3  # that must fail in a row before a backend counts as dead


class Worker:
    """The thread that loads a backend and steps an engine on it."""

    def __init__(
        self, load: Callable[[], Runner], after_step: Callable[[StepReport], None]
    ) -> None:
        self._load, self._after_step = load, after_step
        self._inbox: queue.SimpleQueue[Sequence[Job] | None] = queue.SimpleQueue()
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._main, name="engine", daemon=True)
        self.ready: Future[None] = Future()  # loaded and warm
        self.ended: Future[None] = Future()  # stopped, or dead with its exception
        self.waiting = self.running = 0

    def start(self) -> None:
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        self._inbox.put(jobs)

    def stop(self) -> None:
        self._inbox.put(None)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far; 0 between steps."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def _main(self) -> None:
        try:
            backend = self._load()
            warm_up(backend)
            if draft_model := getattr(backend, "draft_model", None):
                warm_up(draft_model)
            self.ready.set_result(None)
            self._serve(backend, draft_model)
        except BaseException as error:
            failure = error if isinstance(error, Exception) else RuntimeError(repr(error))
            if not self.ready.done():
                self.ready.set_exception(failure)
            self.ended.set_exception(failure)
        else:
            self.ended.set_result(None)

    def _serve(self, backend: Runner, draft_model: Runner | None) -> None:
        engine = Engine(backend, draft_model)
        while True:
            while engine.idle or not self._inbox.empty():
                if (jobs := self._inbox.get()) is None:
                    return
                for job in jobs:
                    engine.add(job)
            self._step_began = time.monotonic()
            report = engine.step()
            self.waiting, self.running = (
                len(engine.scheduler.waiting),
                len(engine.scheduler.running),
            )
            self._after_step(report)
            if report.all_failed:
                check_alive(backend)
            self._step_began = None


def warm_up(backend: Runner) -> None:
    """Compile and touch everything that a first request would, and fail now if it cannot run."""
    if error := _probe(backend):
        raise error


def check_alive(backend: Runner) -> None:
    """Tell a dead device from a bad request: raise if even the warm-up's request now fails."""
    errors = list(takewhile(bool, (_probe(backend) for _ in range(PROBES))))
    if len(errors) == PROBES:
        raise RuntimeError("the backend fails on every request") from errors[-1]


def _probe(backend: Runner) -> Exception | None:
    """Run a tiny request, unless other jobs leave it no room, and return its error."""
    events: list[Event] = []
    engine, source = Engine(backend), [0] if backend.limits.encoder else []
    engine.add(Job(Request([0], 2, source=source, logprobs="final", owner="\0"), events.append))
    engine.step()
    while engine.scheduler.running:
        engine.step()
    return next((event.error for event in events if isinstance(event, Failed)), None)
