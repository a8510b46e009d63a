"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..contracts import Token
from ..kernels.ranking import Ranking
from ..kernels.transfers import Download, Transfers
from .lease import RowLease
from .sampler import slice_rows


class PromptScores:
    """The prompt tokens that follow a lease's planned positions. It has the stages of `Choice`."""

    def __init__(self, lease: RowLease, vocabulary: int, transfers: Transfers) -> None:
        request = lease.request
        first = lease.computed + 1 - (request.prompt_length - len(request.prompt))
        self._indices = range(max(first, 0), min(first + lease.planned, len(request.prompt)))
        self._skipped = self._indices.start - first  # positions that an embedding follows
        self._ids = transfers.put([request.prompt[index] for index in self._indices], np.int64)
        self._top_n, self._most = min(request.top_n_tokens, vocabulary), slice_rows(vocabulary)
        self._transfers = transfers
        self._tables: list[Download] = []

    def score(self, rows: Tensor, to_logits: Callable[[Tensor], Tensor]) -> None:
        """`rows` has one for each planned position, and `to_logits` gets a slice at a time."""
        rows = rows[self._skipped :][: len(self._indices)]
        for start in range(0, len(rows), self._most):
            part = slice(start, start + self._most)
            logprobs = to_logits(rows[part]).float().log_softmax(1)
            columns = [logprobs.gather(1, self._ids.tensor[part, None])]
            if self._top_n:
                columns += Ranking().best(logprobs, self._top_n)
            self._tables.append(self._transfers.fetch(torch.cat(columns, dim=1)))

    def tokens(self) -> dict[int, Token]:
        """By index in the prompt."""
        count, ids = self._top_n, self._ids.array.tolist()
        rows = [row for table in self._tables for row in table.array.tolist()]
        return {
            index: Token(token, own, [*zip(map(int, top[count:]), top[:count], strict=True)] or ())
            for index, token, (own, *top) in zip(self._indices, ids, rows, strict=True)
        }


def score_prompt(lease: RowLease, logits: Tensor) -> dict[int, Token]:
    """`PromptScores` in one call, from the logits of all the planned positions."""
    transfers = Transfers(logits.device)
    scores = PromptScores(lease, logits.shape[1], transfers)
    transfers.send()
    scores.score(logits, lambda part: part)
    transfers.receive()
    return scores.tokens()
