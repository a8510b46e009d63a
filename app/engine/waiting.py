"""The queue of waiting jobs, which takes turns between owners and between an owner's calls."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from itertools import count

from .job import Job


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
