"""One request's life in the engine."""

from collections.abc import Callable, Sequence

from ..contracts import Beams, Event, Failed, Finished, Lease, Move, Outcome, Request, Token
from .beam import BeamSearch
from .drafts import Drafter
from .search import Search, SingleChoiceSearch


class Job:
    """One request's state in the engine. `emit` runs on the engine's thread, and must not block."""

    def __init__(self, request: Request, emit: Callable[[Event], None]) -> None:
        self.request, self.emit = request, emit
        self.search: Search = (
            BeamSearch(request, request.search)
            if isinstance(request.search, Beams)
            else SingleChoiceSearch(request)
        )
        self.draft: Sequence[int] = ()
        self.over = False  # finished, failed or cancelled: the scheduler drops it
        self._drafter: Drafter | None = None
        self._prompt_tokens: dict[int, Token] = {}

    def cancel(self) -> None:
        """End the job. Any thread may call this."""
        self.over = True

    def fail(self, error: Exception) -> None:
        self.over = True
        self.emit(Failed(error))

    def guess(self, longest: int) -> None:
        """Set the draft for the next step, of at most `longest` tokens."""
        self.draft, request, output = (), self.request, self.search.rows[0].ids
        if longest and output and request.width == 1 and not request.grammar:
            self._drafter = self._drafter or Drafter(request.source or request.prompt, longest)
            self.draft = self._drafter.propose(output, request.max_new_tokens - len(output) - 1)

    def advance(self, lease: Lease, outcome: Outcome) -> int:
        """Take in a step's outcome, and return how many draft tokens it confirmed."""
        self._prompt_tokens |= outcome.prompt_tokens
        if not outcome.candidates:
            lease.commit([Move(place, row) for place, row in enumerate(self.search.rows)])
            return 0
        moves, progress = self.search.advance(outcome.candidates, self.draft)
        lease.commit(moves)
        for news in progress:
            self.emit(news)
        if not moves:
            self.over = True
            self.emit(Finished(self.search.completions, self._prompt_tokens))
        if not self._drafter:
            return 0
        accepted = len(progress[0].tokens) - 1
        self._drafter.learn(len(self.draft), accepted)
        return accepted
