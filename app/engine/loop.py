"""The engine's loop (schedule, run, advance), and the thread that it runs on.

That thread loads the model too, since each thread that calls torch starts an OpenMP pool.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from typing import NamedTuple, cast

from ..contracts import (
    Event,
    Failed,
    Launch,
    Lease,
    Outcome,
    OverlappingRunner,
    Request,
    Runner,
    Slots,
    StepReport,
)
from .job import Job
from .scheduler import Scheduler

logger = logging.getLogger(__name__)

PROBES = 3  # that must fail in a row before a backend counts as dead
PAUSE_SECONDS = 0.0005  # after a step that every job sat out, for the threads that they wait for

_Run = Callable[[Sequence[Lease]], list[Outcome]]


class _Step(NamedTuple):
    """A step's jobs with their costs in tokens, and its pass, if that is already running."""

    batch: dict[Job, int]
    launch: Launch | None = None


class Engine:
    """The batching loop. Each `step` moves every running job on.

    With a backend that `overlaps`, it launches the next step's pass before it waits for this step's
    tokens. The next step's sampling is launched only after them, while that pass runs, so
    penalties, blocking and grammars see every token on the host.
    """

    def __init__(self, backend: Runner, draft_model: Runner | None = None) -> None:
        self.backend = backend
        self.scheduler = Scheduler(backend, draft_model)
        self._overlaps = getattr(backend, "overlaps", False)
        self._next: _Step | None = None

    @property
    def idle(self) -> bool:
        return not (self.scheduler.waiting or self.scheduler.running)

    def add(self, job: Job) -> None:
        self.scheduler.waiting.append(job)

    def step(self, may_launch_next: bool = True) -> StepReport:
        scheduler = self.scheduler
        scheduler.failed_admissions = 0
        scheduler.drop_finished()
        step = self._take_step()
        leases = [scheduler.running[job] for job in step.batch]
        prefill = any(lease.backlog > 1 for lease in leases)
        report = StepReport(len(leases), sum(step.batch.values()), prefill)
        start = time.monotonic()
        run: _Run = self.backend.run
        if step.launch or (self._overlaps and may_launch_next):
            run = partial(self._overlap, step, may_launch_next, report)
        outcomes = self._run(run, leases, report) if leases else []
        tried = bool(outcomes or scheduler.failed_admissions)
        report.all_failed = tried and all(outcome.error for outcome in outcomes)
        ran = time.monotonic()
        for job, lease, outcome in zip(step.batch, leases, outcomes, strict=bool(outcomes)):
            if job.over:  # cancelled during the step
                continue
            try:
                if outcome.error:
                    raise outcome.error
                report.drafted += len(job.draft)
                report.accepted += job.advance(lease, outcome)
            except Exception as error:
                job.fail(error)
        advanced = time.monotonic()
        if report.all_failed:  # probes will use the backend
            self._next = None
        if not self._next:  # closing a lease may wait for the device, and tokens must not
            scheduler.drop_finished()
        report.run_seconds, report.advance_seconds = ran - start, advanced - ran
        report.drop_seconds = time.monotonic() - advanced
        if scheduler.running and not leases:
            time.sleep(PAUSE_SECONDS)
        return report

    def _take_step(self) -> _Step:
        ahead, self._next = self._next, None
        if ahead and (batch := self.scheduler.ready(ahead.batch)):
            return _Step(batch, ahead.launch)
        return _Step(self.scheduler.schedule())

    def _run(self, run: _Run, leases: Sequence[Lease], report: StepReport) -> list[Outcome]:
        try:
            return run(leases)
        except Exception as error:
            report.failed_batches += 1
            if len(leases) == 1:
                return [Outcome(error=error)]
            if report.failed_batches == 1:
                logger.error(
                    "A batch of %d jobs failed; retrying it in halves", len(leases), exc_info=error
                )
        # Nothing was committed, so halving finds the culprit, or a size that fits.
        half, run = len(leases) // 2, self.backend.run
        return self._run(run, leases[:half], report) + self._run(run, leases[half:], report)

    def _overlap(
        self, step: _Step, may_launch_next: bool, report: StepReport, leases: Sequence[Lease]
    ) -> list[Outcome]:
        """Run a step, and launch the next meanwhile. No outcomes means that all jobs start anew."""
        backend, scheduler = cast(OverlappingRunner, self.backend), self.scheduler
        launch = step.launch or backend.launch(leases, None)
        launch.sample(leases)
        try:
            if may_launch_next and (batch := scheduler.schedule_ahead(step.batch)):
                try:
                    ahead = backend.launch([scheduler.running[job] for job in batch], launch)
                    self._next = _Step(batch, ahead)
                except Exception:  # it is planned again, and then fails where it can be halved
                    report.failed_batches += 1
            return launch.collect()
        except Exception:
            self._next = None
            if not any(job.ahead for job in step.batch):
                raise
            logger.exception("A step failed after it was committed; starting all jobs anew")
        report.failed_batches += 1
        backend.distrust({job.request.owner for job in step.batch})
        scheduler.requeue()
        return []


class Engines:
    """An engine for each model, by `Request.model`. Those that have work share the time equally."""

    def __init__(self, backends: Mapping[str, Runner]) -> None:
        self.by_model = {
            name: Engine(backend, getattr(backend, "draft_model", None))
            for name, backend in backends.items()
        }
        self._seconds = dict.fromkeys(self.by_model.values(), 0.0)

    @property
    def idle(self) -> bool:
        return all(engine.idle for engine in self._seconds)

    def add(self, job: Job) -> None:
        self.by_model[job.request.model].add(job)

    def step(self) -> tuple[Engine, StepReport]:
        seconds, began = self._seconds, time.monotonic()
        working = [each for each in seconds if not each.idle]
        engine = min(working, key=seconds.__getitem__)
        for other in seconds:  # one that was idle has saved up no time
            seconds[other] = max(seconds[other], seconds[engine])
        # A pass that was launched ahead would run in another engine's time.
        report = engine.step(may_launch_next=len(working) == 1)
        seconds[engine] += time.monotonic() - began
        return engine, report


class Worker:
    """The thread that loads the backends and steps their engines."""

    def __init__(
        self, load: Callable[[], Mapping[str, Runner]], after_step: Callable[[StepReport], None]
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
            backends = self._load()
            for backend in backends.values():
                warm_up(backend)
                if draft_model := getattr(backend, "draft_model", None):
                    warm_up(draft_model)
            self.ready.set_result(None)
            self._serve(Engines(backends))
            for backend in backends.values():
                if flush := getattr(backend, "flush", None):
                    flush()
        except BaseException as error:
            failure = error if isinstance(error, Exception) else RuntimeError(repr(error))
            if not self.ready.done():
                self.ready.set_exception(failure)
            self.ended.set_exception(failure)
        else:
            self.ended.set_result(None)

    def _serve(self, engines: Engines) -> None:
        schedulers = [engine.scheduler for engine in engines.by_model.values()]
        while True:
            while engines.idle or not self._inbox.empty():
                if (jobs := self._inbox.get()) is None:
                    return
                for job in jobs:
                    engines.add(job)
            self._step_began = time.monotonic()
            engine, report = engines.step()
            self.waiting = sum(len(each.waiting) for each in schedulers)
            self.running = sum(len(each.running) for each in schedulers)
            self._after_step(report)
            if report.all_failed:
                check_alive(engine.backend)
            self._step_began = None


def warm_up(backend: Runner) -> None:
    """Compile and touch everything that a first request would, and fail now if it cannot run."""
    if error := _probe(backend, getattr(backend, "warm_up_slots", None)):
        raise error


def check_alive(backend: Runner) -> None:
    """Tell a dead device from a bad request: raise if even the warm-up's request now fails."""
    errors = list(takewhile(bool, (_probe(backend) for _ in range(PROBES))))
    if len(errors) == PROBES:
        raise RuntimeError("the backend fails on every request") from errors[-1]


def _probe(backend: Runner, slots: Slots | None = None) -> Exception | None:
    """Run a tiny request, unless other jobs leave it no room, and return its error."""
    events: list[Event] = []
    engine, source = Engine(backend), [0] if backend.limits.encoder else []
    request = Request([0], 2, source=source, logprobs="final", owner="\0", slots=slots)
    engine.add(Job(request, events.append))
    engine.step()
    while engine.scheduler.running:
        engine.step()
    return next((event.error for event in events if isinstance(event, Failed)), None)
