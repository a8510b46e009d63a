"""Decides which jobs run in a step, in plain integers. There is no prefill phase."""

from collections import deque

from ..contracts import Lease, Runner, Started
from .job import Job

DRAFTING_ROWS = 2  # with more rows a step is bound by arithmetic, and wrong drafts cost real time


class Scheduler:
    """The queue of waiting jobs, and the leases of the running ones."""

    def __init__(self, backend: Runner) -> None:
        self._backend, self._limits = backend, backend.limits
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Lease] = {}  # oldest first

    @property
    def rows(self) -> int:
        return sum(job.request.width for job in self.running)

    def drop_finished(self) -> None:
        for job in [job for job in self.running if job.over]:
            self.running.pop(job).close()
        if any(job.over for job in self.waiting):
            self.waiting = deque(job for job in self.waiting if not job.over)

    def schedule(self) -> dict[Job, int]:
        """The jobs of the next step, each with its cost in tokens."""
        self._admit()
        while (batch := self._plan()) is None:
            # Out of cells. The youngest job waits, with its tokens, so the oldest always advances.
            job, lease = self.running.popitem()
            lease.close()
            self.waiting.appendleft(job)
        return batch

    def _admit(self) -> None:
        """Strictly in order of arrival: small jobs that slipped past a wide one would starve it."""
        rows = self.rows if self.waiting else 0
        while self.waiting and rows + self.waiting[0].request.width <= self._limits.rows:
            job = self.waiting[0]
            try:
                lease = self._backend.admit(job.request, job.search.rows)
            except Exception as error:
                self.waiting.popleft().fail(error)
                continue
            if lease is None:
                return
            self.running[self.waiting.popleft()] = lease
            rows += job.request.width
            job.emit(Started(lease.cached_tokens))

    def _plan(self) -> dict[Job, int] | None:
        """Share out a step's tokens: short backlogs first, and at least half for the oldest."""
        budget = self._limits.step_tokens
        backlogs = {job: lease.backlog for job, lease in self.running.items()}
        oldest = next((job for job, backlog in backlogs.items() if backlog > 1), None)
        drafting = oldest is None and self.rows <= DRAFTING_ROWS
        batch = {}
        for job in sorted(backlogs, key=backlogs.__getitem__):
            job.guess(self._limits.draft_tokens if drafting else 0)
            share = max(budget, self._limits.step_tokens // 2, 1) if job is oldest else budget
            cost = self.running[job].plan(share, job.draft)
            if cost is None:
                return None
            if cost:
                batch[job] = cost
                budget -= cost
        return batch
