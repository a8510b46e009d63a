"""One request's life in the engine."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ..contracts import (
    Beams,
    Event,
    Failed,
    Finished,
    Lease,
    Limits,
    Move,
    Outcome,
    Request,
    Reused,
    Row,
    Runner,
    Started,
    Token,
)
from .drafter import Drafter
from .lookup import EarlierOutputs, Lookup
from .search import BeamSearch, Search, SingleChoiceSearch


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
        self.drafting = False
        self.ahead = False  # its lease has committed the step that is still running
        self._masked_rows = self._cached_tokens = 0
        self._drafter: Drafter | None = None
        self._drafted_for: Row | None = None
        self._prompt_tokens: dict[int, Token] = {}

    @property
    def generated(self) -> int:
        return self.search.rows[0].length

    def footprint(self, limits: Limits) -> int:
        """About what it holds of all kinds of cache."""
        prompt = len(self.request.source) + self.request.prompt_length
        return limits.costs.of_job(prompt, self.width, self.generated + 1)

    @property
    def has_caught_up(self) -> bool:
        """Whether its output has doubled since it was preempted, which bounds the work redone."""
        return self.preempted_at is None or self.generated > 2 * self.preempted_at

    @property
    def can_go_ahead(self) -> bool:
        """Whether its next step can be planned before the host has this one's token.

        A step that fails after that sends it back to the queue. So it must then gain a token in
        the plain way, or it could go round for ever.
        """
        return self.width == 1 and not self.draft and self.preempted_at != self.generated

    def go_ahead(self, lease: Lease) -> bool:
        """Commit the step that is running, and return whether the job may need another."""
        self.ahead = True
        return self.generated + lease.commit_ahead() < self.request.max_new_tokens

    def start(self, lease: Lease) -> None:
        self._cached_tokens, self.ahead = lease.cached_tokens, False
        self.emit(Started(lease.cached_tokens))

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
        except TimeoutError:
            return False
        except Exception as error:
            self.fail(error)
        return self._masked_rows == len(rows)

    def guess(
        self, limits: Limits, earlier: EarlierOutputs, model: Runner | None, seconds: float
    ) -> float:
        """Set the next step's draft, and return what its masks have left of the `seconds`."""
        request, row = self.request, self.search.rows[0]
        if self.drafting and row is self._drafted_for:  # the step is being planned again
            return seconds
        if limits.draft_tokens and row.length and request.width == 1:
            if not self._drafter:
                lookup = Lookup(request, earlier.of(request))
                self._drafter = Drafter(request, limits, lookup, model)
            self.draft, seconds = self._drafter.propose(row, seconds)
            self.drafting, self._drafted_for = True, row
        return seconds

    def expects_draft(self, limits: Limits, earlier: EarlierOutputs) -> bool:
        """Have lookup guess for the step that is running, and return whether it found a draft.

        If so the next step is likely to have one too. Either way, lookup is judged on its guess.
        """
        if self.request.grammar:
            return True
        running = self.draft
        self.guess(limits, earlier, None, math.inf)
        found, self.draft = self.draft, running
        return bool(found)

    def stop_drafting(self) -> None:
        self.draft, self.drafting = (), False
        if self._drafter:
            self._drafter.pause()

    def advance(self, lease: Lease, outcome: Outcome) -> int:
        """Take in a step's outcome, and return how many draft tokens it confirmed."""
        if outcome.vector is not None:
            self.over = True
            self.emit(Finished((), {}, outcome.vector))
            return 0
        if not self.search.rows[0].length:  # later, the prompt is only being computed again
            self._note_prompt(lease, outcome)
        commit = lease.settle if self.ahead else lease.commit
        self.ahead = False
        if not outcome.candidates:
            commit([Move(place, row) for place, row in enumerate(self.search.rows)])
            return 0
        moves, progress = self.search.advance(outcome.candidates, self.draft)
        commit(moves)
        self._masked_rows, self.draft = 0, ()
        for news in progress:
            self.emit(
                replace(news, prompt_tokens=self._prompt_tokens) if self._prompt_tokens else news
            )
        if not moves:
            self.over = True
            self.emit(Finished(self.search.completions, self._prompt_tokens))
        if not self._drafter:
            return 0
        gained = len(progress[0].tokens)
        if moves and self.drafting:
            self._drafter.learn(moves[0].row, gained)
        return gained - 1

    def _note_prompt(self, lease: Lease, outcome: Outcome) -> None:
        self._prompt_tokens |= outcome.prompt_tokens
        if lease.cached_tokens > self._cached_tokens and self.preempted_at is None:
            self._cached_tokens = lease.cached_tokens
            self.emit(Reused(lease.cached_tokens))
