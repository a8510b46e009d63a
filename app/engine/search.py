"""A search turns one job's candidates into its next rows: greedily, by sampling, or with beams."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from ..contracts import Beams, Candidates, Completion, FinishReason, Move, Progress, Request, Row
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
        forced = row.length - 1 in self.request.constraints.forced_tokens
        at_limit = row.length >= self.request.max_new_tokens
        if row.last.id in self.request.end_tokens and not (forced and at_limit):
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
            before, reason = row.length, None
            for choice, guess in zip(positions, (*draft, None), strict=False):
                if not choice.ids:
                    raise NoTokenLeftError
                token = choice.token(0)
                row = row.extended(token, row.score + (token.logprob or 0.0))
                reason = self._finish_reason(row)
                if reason or token.id != guess:  # later positions assumed the guess
                    break
            progress.append(Progress(row.index, row.since(before), reason))
            if reason:
                self._complete(row, row.score / row.length, reason)
            else:
                moves.append(Move(parent, row))
        self.rows = [move.row for move in moves]
        return moves, progress


class BeamSearch(Search):
    """The search that keeps the `width` likeliest rows."""

    def __init__(self, request: Request, beams: Beams) -> None:
        super().__init__(request, rows=1)
        self._beams = beams
        self._reported = 0  # leading tokens that every beam shares

    def advance(
        self, candidates: list[list[Candidates]], draft: Sequence[int]
    ) -> tuple[list[Move], list[Progress]]:
        width = self._beams.width
        ranked = heapq.merge(*(self._continuations(i, row[0]) for i, row in enumerate(candidates)))
        moves: list[Move] = []
        for place, (cost, parent, rank) in enumerate(islice(ranked, self.request.candidates)):
            row = self.rows[parent].extended(candidates[parent][0].token(rank), -cost)
            reason = self._finish_reason(row)
            if not reason:
                moves.append(Move(parent, row))
            elif place < width:  # a weaker candidate only stands by for beams that end
                self._complete(row, self._normalized(row.score, row.length), reason)
            if len(moves) == width:
                break
        del self.completions[width:]
        self.rows = [move.row for move in moves]
        if moves and not self._is_settled():
            return moves, self._agreed()
        if not self.completions:
            raise NoTokenLeftError
        del self.completions[self.request.sequences :]
        winner = self.completions[0]
        return [], [Progress(0, winner.tokens[self._reported :], winner.finish_reason)]

    def _continuations(self, parent: int, choices: Candidates) -> Iterator[tuple[float, int, int]]:
        so_far = self.rows[parent].score
        return ((-so_far - score, parent, rank) for rank, score in enumerate(choices.scores))

    def _normalized(self, score: float, length: int) -> float:
        return score / float(length**self._beams.length_penalty)

    def _is_settled(self) -> bool:
        beams, leader = self._beams, self.rows[0]
        if len(self.completions) < beams.width:
            return False
        if beams.early_stopping is True:
            return True
        hopeful = beams.early_stopping == "never" and beams.length_penalty > 0
        length = self.request.max_new_tokens if hopeful else leader.length
        return self._normalized(leader.score, length) <= self.completions[-1].score

    def _agreed(self) -> list[Progress]:
        """The tokens that all beams have come to share since the last report."""
        start, ended = self._reported, [each.tokens for each in self.completions]
        tails = [*(row.since(start) for row in self.rows), *(each[start:] for each in ended)]
        shared = takewhile(lambda place: len({x.id for x in place}) == 1, zip(*tails, strict=False))
        agreed = [tokens[0] for tokens in shared]
        self._reported += len(agreed)
        return [Progress(0, agreed)] if agreed else []
