"""What a request asks to know of its prompt's own tokens: log-probabilities or hidden states."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..contracts import Token
from ..kernels.ranking import IN_TORCH, Ranking
from ..kernels.transfers import Download, Transfers
from .lease import RowLease
from .sampler import slice_rows


class PromptScores:
    """The prompt tokens that follow a lease's planned positions. It has the stages of `Choice`."""

    def __init__(self, lease: RowLease, vocabulary: int, transfers: Transfers) -> None:
        self._request = request = lease.request
        first = lease.computed + 1 - (request.prompt_length - len(request.prompt))
        self._indices = range(max(first, 0), min(first + lease.planned, len(request.prompt)))
        self._skipped = self._indices.start - first  # positions that an embedding follows
        self._ids = transfers.put([request.prompt[index] for index in self._indices], np.int64)
        self._top_n, self._most = min(request.top_n_tokens, vocabulary), slice_rows(vocabulary)
        self._transfers = transfers
        self._tables: list[Download] = []
        self._hidden: Download | None = None

    def score(
        self,
        hidden: Tensor | None,
        logits_of: Callable[[slice], Tensor],
        ranking: Ranking = IN_TORCH,
    ) -> None:
        """`hidden` has a row for each planned position, and `logits_of` gets a slice of those."""
        first, end = self._skipped, self._skipped + len(self._indices)
        if self._request.prompt_hidden:
            assert hidden is not None
            self._hidden = self._transfers.fetch(hidden[first:end])
            return
        for start in range(first, end, self._most):
            part = slice(start, min(start + self._most, end))
            logits = logits_of(part).float()
            if slots := self._request.slots:
                assert hidden is not None
                ranking.mix_in(slots, logits := logits.clone(), hidden[part])
            logprobs = logits.log_softmax(1)
            columns = [
                logprobs.gather(1, self._ids.tensor[start - first : part.stop - first, None])
            ]
            if self._top_n:
                columns += IN_TORCH.best(logprobs, self._top_n)
            self._tables.append(self._transfers.fetch(torch.cat(columns, dim=1)))

    def tokens(self) -> dict[int, Token]:
        """By index in the prompt."""
        count, ids = self._top_n, self._ids.array.tolist()
        if self._hidden:
            states = zip(self._indices, ids, self._hidden.array.copy(), strict=True)
            return {index: Token(token, hidden=state) for index, token, state in states}
        rows = [row for table in self._tables for row in table.array.tolist()]
        return {
            index: Token(token, own, [*zip(map(int, top[count:]), top[:count], strict=True)] or ())
            for index, token, (own, *top) in zip(self._indices, ids, rows, strict=True)
        }


def score_prompt(lease: RowLease, logits: Tensor, hidden: Tensor | None = None) -> dict[int, Token]:
    """`PromptScores` in one call, from all the planned positions. Only memories need `hidden`."""
    transfers = Transfers(logits.device)
    scores = PromptScores(lease, logits.shape[1], transfers)
    transfers.send()
    scores.score(hidden, lambda part: logits[part])
    transfers.receive()
    return scores.tokens()
