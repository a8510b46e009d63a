"""One request's life in the engine."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ..contracts import Beams, Event, Failed, Finished, Lease, Move, Outcome, Request, Token
from .beam import BeamSearch
from .drafts import Drafter
from .search import Search, SingleChoiceSearch


class Job:
    """One request's state in the engine. `emit` runs on the engine's thread, and must not block."""

    def __init__(
        self, request: Request, emit: Callable[[Event], None], call: Hashable = None
    ) -> None:
        self.request, self.emit, self.width = request, emit, request.width
        self.call = call or object()  # the same for the jobs of one call
        self.search: Search = (
            BeamSearch(request, request.search)
            if isinstance(request.search, Beams)
            else SingleChoiceSearch(request)
        )
        self.draft: Sequence[int] = ()
        self.over = False  # finished, failed or cancelled: the scheduler drops it
        self.last_step = 0  # in which it ran
        self.preempted_at: int | None = None  # how many tokens it then had
        self._masked_rows = 0
        self._drafter: Drafter | None = None
        self._prompt_tokens: dict[int, Token] = {}

    @property
    def generated(self) -> int:
        return len(self.search.rows[0].ids)

    @property
    def cells(self) -> int:
        """About how many KV cells its tokens take."""
        request = self.request
        return len(request.source) + request.prompt_length + request.width * (self.generated + 1)

    @property
    def has_caught_up(self) -> bool:
        """Whether its output has doubled since it was preempted, which bounds the work redone."""
        return self.preempted_at is None or self.generated > 2 * self.preempted_at

    def cancel(self) -> None:
        """End the job. Any thread may call this."""
        self.over = True

    def fail(self, error: Exception) -> None:
        self.over = True
        self.emit(Failed(error))

    def compute_masks(self, until: float) -> bool:
        """Work on the rows' grammar masks until that time, and return whether all are ready."""
        rows = self.search.rows
        try:
            while self._masked_rows < len(rows) and time.monotonic() < until:
                if grammar := rows[self._masked_rows].grammar:
                    grammar.allowed()
                self._masked_rows += 1
        except Exception as error:
            self.fail(error)
        return self._masked_rows == len(rows)

    def guess(self, longest: int) -> None:
        """Set the draft for the next step, of at most `longest` tokens."""
        self.draft, request, output = (), self.request, self.search.rows[0].ids
        if longest and output and request.width == 1 and not request.grammar:
            self._drafter = self._drafter or Drafter(request.source or request.prompt, longest)
            self.draft = self._drafter.propose(output, request.max_new_tokens - len(output) - 1)

    def advance(self, lease: Lease, outcome: Outcome) -> int:
        """Take in a step's outcome, and return how many draft tokens it confirmed."""
        if (
            outcome.prompt_tokens and not self.generated
        ):  # later, the prompt is only being computed again
            self._prompt_tokens |= outcome.prompt_tokens
        if not outcome.candidates:
            lease.commit([Move(place, row) for place, row in enumerate(self.search.rows)])
            return 0
        moves, progress = self.search.advance(outcome.candidates, self.draft)
        lease.commit(moves)
        self._masked_rows = 0
        for news in progress:
            self.emit(
                replace(news, prompt_tokens=self._prompt_tokens) if self._prompt_tokens else news
            )
        if not moves:
            self.over = True
            self.emit(Finished(self.search.completions, self._prompt_tokens))
        if not self._drafter:
            return 0
        accepted = len(progress[0].tokens) - 1
        self._drafter.learn(len(self.draft), accepted)
        return accepted
