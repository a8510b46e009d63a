"""Beam search, with the same sequences and scores as `transformers.generate`."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice

from ..contracts import Beams, Candidates, Move, Progress, Request
from ..errors import NoTokenLeftError
from .search import Search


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
                self._complete(row, self._normalized(row.score, len(row.ids)), reason)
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
        length = self.request.max_new_tokens if hopeful else len(leader.ids)
        return self._normalized(leader.score, length) <= self.completions[-1].score

    def _agreed(self) -> list[Progress]:
        first, *others = [row.tokens for row in self.rows] + [c.tokens for c in self.completions]
        start = end = self._reported
        shortest = min(len(tokens) for tokens in (first, *others))
        while end < shortest and all(tokens[end].id == first[end].id for tokens in others):
            end += 1
        self._reported = end
        return [Progress(0, first[start:end])] if end > start else []
