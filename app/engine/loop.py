"""The step: schedule, run, advance."""

import logging
import time
from collections.abc import Sequence

from ..contracts import Lease, Outcome, Runner, StepReport
from .job import Job
from .scheduler import Scheduler

logger = logging.getLogger(__name__)


class Engine:
    """The batching loop. Each `step` moves every running job on."""

    def __init__(self, backend: Runner, draft_model: Runner | None = None) -> None:
        self._backend = backend
        self.scheduler = Scheduler(backend, draft_model)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.waiting or self.scheduler.running)

    def add(self, job: Job) -> None:
        self.scheduler.waiting.append(job)

    def step(self) -> StepReport:
        scheduler = self.scheduler
        scheduler.drop_finished()
        batch = scheduler.schedule()
        leases = [scheduler.running[job] for job in batch]
        report = StepReport(len(batch), sum(batch.values()), any(x.backlog > 1 for x in leases))
        start = time.monotonic()
        outcomes = self._run(leases, report) if leases else []
        tried = bool(outcomes or scheduler.failed_admissions)
        report.all_failed = tried and all(outcome.error for outcome in outcomes)
        ran = time.monotonic()
        for job, lease, outcome in zip(batch, leases, outcomes, strict=True):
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
        scheduler.drop_finished()
        report.run_seconds, report.advance_seconds = ran - start, advanced - ran
        report.drop_seconds = time.monotonic() - advanced
        return report

    def _run(self, leases: Sequence[Lease], report: StepReport) -> list[Outcome]:
        try:
            return self._backend.run(leases)
        except Exception as error:
            report.failed_batches += 1
            if len(leases) == 1:
                return [Outcome(error=error)]
            if report.failed_batches == 1:
                logger.error(
                    "A batch of %d jobs failed; retrying it in halves", len(leases), exc_info=error
                )
        # Nothing was committed, so halving finds the culprit, or a size that fits.
        half = len(leases) // 2
        return self._run(leases[:half], report) + self._run(leases[half:], report)
