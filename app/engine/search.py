"""A search turns one job's candidates into its next rows. Greedy and sampled search are here."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..contracts import Candidates, Completion, FinishReason, Move, Progress, Request, Row
from ..errors import NoTokenLeftError


class Search(ABC):
    """One job's rows and finished sequences."""

    def __init__(self, request: Request, rows: int) -> None:
        self.request = request
        self.rows = [Row(i, stops=request.stops, grammar=request.grammar) for i in range(rows)]
        self.completions: list[Completion] = []  # best first

    @abstractmethod
    def advance(
        self, candidates: list[list[Candidates]], draft: Sequence[int]
    ) -> tuple[list[Move], list[Progress]]:
        """The next rows, and the tokens that are now certain. No moves means finished."""

    def _finish_reason(self, row: Row) -> FinishReason | None:
        if row.stops and row.stops.matched:
            return "stop_sequence"
        # An end token that the length limit forced is no choice of the model's.
        forced = len(row.ids) - 1 in self.request.constraints.forced_tokens
        at_limit = len(row.ids) >= self.request.max_new_tokens
        if row.ids[-1] in self.request.end_tokens and not (forced and at_limit):
            return "eos_token"
        return "length" if at_limit else None

    def _complete(self, row: Row, score: float, reason: FinishReason) -> None:
        self.completions.append(Completion(row.index, row.tokens, score, reason))
        self.completions.sort(key=lambda completion: -completion.score)


class SingleChoiceSearch(Search):
    """Greedy or sampled search: each row takes the one candidate that the sampler chose."""

    def __init__(self, request: Request) -> None:
        super().__init__(request, request.sequences)

    def advance(
        self, candidates: list[list[Candidates]], draft: Sequence[int]
    ) -> tuple[list[Move], list[Progress]]:
        moves, progress = [], []
        for parent, (row, positions) in enumerate(zip(self.rows, candidates, strict=True)):
            before, reason = len(row.ids), None
            for choice, guess in zip(positions, (*draft, None), strict=False):
                if not choice.ids:
                    raise NoTokenLeftError
                token = choice.token(0)
                row = row.extended(token, row.score + (token.logprob or 0.0))
                reason = self._finish_reason(row)
                if reason or token.id != guess:  # later positions assumed the guess
                    break
            progress.append(Progress(row.index, row.tokens[before:], reason))
            if reason:
                self._complete(row, row.score / len(row.ids), reason)
            else:
                moves.append(Move(parent, row))
        self.rows = [move.row for move in moves]
        return moves, progress
