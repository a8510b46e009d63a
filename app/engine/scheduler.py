"""The scheduler, which decides in plain integers what runs in a step. It has no prefill phase.

Three things are shared: a step's rows, its prompt tokens, and the KV pool. An *owner*, the name of
an API key, can take all of each while it is alone, but cannot keep another owner from starting.
"""

import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from itertools import count
from operator import attrgetter

from ..contracts import Lease, Runner
from .job import Job
from .lookup import EarlierOutputs

DRAFTING_ROWS = 2  # with more rows a step is bound by arithmetic, and wrong drafts cost real time
# Beams and several samples cannot be planned ahead, so they run in every other step. Beyond this
# share of the rows they would lose more by that than the others gain, and steps do not overlap.
SITTING_OUT = 1 / 8
MASK_SECONDS = 0.02  # of a step, for one call's grammar masks; what is left waits for the next


class Scheduler:
    """The waiting jobs, and the leases of the running ones."""

    def __init__(self, backend: Runner, draft_model: Runner | None = None) -> None:
        self._backend, self._limits, self._draft_model = backend, backend.limits, draft_model
        self.waiting = WaitingJobs()
        self.running: dict[Job, Lease] = {}  # oldest first
        self.failed_admissions = 0  # since the engine last cleared it
        self._step = 0
        self._earlier = EarlierOutputs()
        self._mask_seconds: dict[Hashable, float] = {}  # what each call has left in this step

    def drop_finished(self) -> None:
        for job in [job for job in self.running if job.over]:
            self._release(job)
            if self._limits.draft_tokens and job.search.completions:
                best = job.search.completions[0]
                self._earlier.add(job.request, [token.id for token in best.tokens])
        self.waiting.drop_cancelled()

    def schedule(self) -> dict[Job, int]:
        """The jobs of the next step, each with its cost in tokens."""
        self._admit(may_preempt=True)
        chosen = self._choose(self.running)
        while (batch := self._plan(chosen, may_draft=True)) is None:
            # The pool is full. The oldest job is spared, so that something always finishes.
            self._preempt(self._victim([*self.running][1:] or self.running))
        return self._counted(batch)

    def schedule_ahead(self, under_way: Collection[Job]) -> dict[Job, int]:
        """The same while a step of these jobs still runs. Empty if it is better to wait for that.

        No job is preempted here, since the device may be using its cells.
        """
        rows = sum(job.width for job in self.running)
        sitting_out = sum(job.width for job in self.running if not job.can_go_ahead)
        if sitting_out > rows * SITTING_OUT or (rows <= DRAFTING_ROWS and self._expects_draft()):
            return {}
        left_out = self._commit_ahead(under_way)
        if not self._admit(may_preempt=False):
            return {}
        chosen = self._choose([job for job in self.running if job not in left_out])
        batch = self._plan(chosen, may_draft=False)
        return self._counted(batch) if batch else {}

    def ready(self, batch: dict[Job, int]) -> dict[Job, int]:
        """Those of a step that was scheduled ahead that have not ended, and have their masks."""
        return {
            job: cost
            for job, cost in batch.items()
            if not job.over and (not job.request.grammar or self._has_masks(job))
        }

    def requeue(self) -> None:
        """Preempt every job."""
        for job in reversed([*self.running]):
            self._preempt(job)

    def _expects_draft(self) -> bool:
        """A draft starts from the newest token, and gains more than an overlap does."""
        return bool(self._limits.draft_tokens) and (
            self._draft_model is not None
            or any(job.expects_draft(self._limits, self._earlier) for job in self.running)
        )

    def _commit_ahead(self, jobs: Iterable[Job]) -> set[Job]:
        """Commit those that can be, and return the jobs that have no place in the next step."""
        left_out = set()
        for job in jobs:
            try:
                if job.can_go_ahead and job.go_ahead(self.running[job]):
                    continue
            except Exception as error:
                job.fail(error)
            left_out.add(job)
        return left_out

    def _counted(self, batch: dict[Job, int]) -> dict[Job, int]:
        self._step += 1
        for job in batch:
            job.last_step = self._step
        return batch

    def _admit(self, may_preempt: bool) -> bool:
        """Start jobs in the queue's order. None passes the first, or a wide one would starve.

        Returns False if it stopped only because it may not preempt.
        """
        rows = _RowCounts(self.running if self.waiting else ())
        while self.waiting:
            job = self.waiting.first(rows.by_owner, rows.by_call)
            if not rows.allow(job, self._limits.rows):
                break
            while not self._start(job):
                if not (victims := self._displaceable_by(job)):
                    return True
                if not may_preempt:
                    return False
                self._preempt(self._victim(victims))
                rows = _RowCounts(self.running)
            if job in self.running:
                rows.add(job)
        return True

    def _start(self, job: Job) -> bool:
        """Give a job its lease, or fail it. Returns False if the backend has no room for it."""
        try:
            if (lease := self._backend.admit(job.request, job.search.rows)) is None:
                return False
        except Exception as error:
            job.fail(error)
            self.failed_admissions += 1
        else:
            self.running[job] = lease
            job.start(lease)
        self.waiting.take(job)
        return True

    def _displaceable_by(self, new: Job) -> list[Job]:
        """The jobs that must give up their cells so that an owner with none can start."""
        jobs = Counter(job.request.owner for job in self.running)
        if jobs[new.request.owner] or new.preempted_at is not None:
            return []
        large = 2 * new.footprint(self._limits)
        return [
            job
            for job, lease in self.running.items()
            if lease.preemptible
            and job.has_caught_up
            and (jobs[job.request.owner] > 1 or job.footprint(self._limits) >= large)
        ]

    def _victim(self, jobs: Iterable[Job]) -> Job:
        """The youngest of these jobs, of the owner who holds the most of the caches."""
        held: Counter[str] = Counter()
        for job in self.running:
            held[job.request.owner] += job.footprint(self._limits)
        return max(reversed([*jobs]), key=lambda job: held[job.request.owner])

    def _preempt(self, job: Job) -> None:
        """Send a job back to the queue. It keeps its tokens, and computes them again later."""
        self._release(job)
        job.preempted_at = job.generated
        self.waiting.put_back(job)

    def _release(self, job: Job) -> None:
        self.running.pop(job).close()
        job.stop_drafting()

    def _choose(self, jobs: Iterable[Job]) -> set[Job]:
        """The jobs that fit a step's rows and have their masks. The longest idle go first."""
        chosen, rows = set(), self._limits.rows
        self._mask_seconds = defaultdict(lambda: MASK_SECONDS)
        for job in sorted(jobs, key=attrgetter("last_step")):
            if job.width <= rows and (not job.request.grammar or self._has_masks(job)):
                chosen.add(job)
                rows -= job.width
        return chosen

    def _has_masks(self, job: Job) -> bool:
        start = time.monotonic()
        ready = job.compute_masks(until=start + self._mask_seconds[job.call])
        self._mask_seconds[job.call] -= time.monotonic() - start
        return ready

    def _plan(self, chosen: set[Job], may_draft: bool) -> dict[Job, int] | None:
        """Share out a step's tokens. Short backlogs go first, but one prompt is sure of half."""
        budget, jobs = self._limits.step_tokens, [job for job in self.running if job in chosen]
        backlogs = {job: self.running[job].backlog for job in jobs}
        assured = self._assured([job for job in jobs if backlogs[job] > 1])
        drafting = not assured and sum(job.width for job in jobs) <= DRAFTING_ROWS
        batch = {}
        for job in sorted(jobs, key=backlogs.__getitem__):
            if drafting and may_draft:
                self._mask_seconds[job.call] = job.guess(
                    self._limits, self._earlier, self._draft_model, self._mask_seconds[job.call]
                )
            elif job.drafting and not drafting:
                job.stop_drafting()
            share = max(budget, self._limits.step_tokens // 2, 1) if job is assured else budget
            cost = self.running[job].plan(share, job.draft)
            if cost is None:
                return None
            if cost:
                batch[job] = cost
                budget -= cost
        return batch

    def _assured(self, prefilling: list[Job]) -> Job | None:
        """The oldest of these jobs, of the owner whose turn it is."""
        oldest: dict[str, Job] = {}
        for job in prefilling:
            oldest.setdefault(job.request.owner, job)
        return [*oldest.values()][self._step % len(oldest)] if oldest else None


class _RowCounts:
    """The rows of the running jobs. They may exceed a step's, and then jobs take turns."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self.by_owner: Counter[str] = Counter()
        self.by_call: Counter[Hashable] = Counter()
        self._one_job_a_call = 0
        for job in jobs:
            self.add(job)

    def add(self, job: Job) -> None:
        width = job.request.width
        self._one_job_a_call += 0 if self.by_call[job.call] else width
        self.by_owner[job.request.owner] += width
        self.by_call[job.call] += width

    def allow(self, job: Job, limit: int) -> bool:
        """Whether the job fits, or would if no other owner or call had more than its share."""
        width, own = job.request.width, self.by_owner[job.request.owner]
        return (
            self.by_owner.total() + width <= limit
            or not own
            or own + width <= limit // len(self.by_owner)
            or (not self.by_call[job.call] and self._one_job_a_call + width <= limit)
        )


class WaitingJobs:
    """The jobs that have no lease. One owner's single-prompt calls leave in order of arrival."""

    def __init__(self) -> None:
        self._calls: OrderedDict[Hashable, deque[Job]] = OrderedDict()
        self._turns = count(1)
        self._last_turn: Counter[str] = Counter()  # by owner

    def __len__(self) -> int:
        return sum(map(len, self._calls.values()))

    def __bool__(self) -> bool:
        return bool(self._calls)

    def append(self, job: Job) -> None:
        self._calls.setdefault(job.call, deque()).append(job)

    def put_back(self, job: Job) -> None:
        """Add a preempted job, ahead of its equals."""
        self._calls.setdefault(job.call, deque()).appendleft(job)
        self._calls.move_to_end(job.call, last=False)

    def first(self, owner_rows: Counter[str], call_rows: Counter[Hashable]) -> Job:
        """The next job: that of the owner, and then of the call, with the fewest running rows."""

        def rank(job: Job) -> tuple[int, int, int]:
            owner = job.request.owner
            return owner_rows[owner], self._last_turn[owner], call_rows[job.call]

        return min((jobs[0] for jobs in self._calls.values()), key=rank)

    def take(self, job: Job) -> None:
        """Remove what `first` gave. Its owner and its call go to the back."""
        self._last_turn[job.request.owner] = next(self._turns)
        jobs = self._calls.pop(job.call)
        jobs.remove(job)
        if jobs:
            self._calls[job.call] = jobs

    def drop_cancelled(self) -> None:
        for call in [call for call, jobs in self._calls.items() if jobs[0].over]:
            self._calls[call] = deque(job for job in self._calls[call] if not job.over)
            if not self._calls[call]:
                del self._calls[call]
