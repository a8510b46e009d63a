"""The bookkeeping that every backend's lease shares: what is known, computed and planned."""

from collections.abc import Sequence
from functools import cached_property

from ..contracts import Floats, Lease, Move, Request, Row
from .constraints import Rules

RESERVED_OUTPUT = 32  # tokens for each row at admission; the rest is taken as it is needed


class RowLease(Lease):
    """A lease that tracks which of a job's positions are known, computed and planned.

    All rows of a job have one length, and the prompt is computed once for all of them.
    A backend reads the plan from `planned_ids`, and owes logits for the last `outputs` positions
    of each of those lists. Only `commit` moves the lease on, so a failed step can be run again.
    """

    divisible = True  # whether a backlog can be computed over several steps
    adapter = 0  # the backend's number for the job's LoRA adapter, or 0

    def __init__(self, request: Request, rows: Sequence[Row]) -> None:
        self.request, self.rows = request, rows
        self.computed = 0  # positions whose keys and values are kept
        self.planned = 0  # positions that the next step adds to each row, drafts included
        self.draft: Sequence[int] = ()
        self.awaits_token = False  # its row lacks the newest token, which is still on the device
        self._prompt_length = request.prompt_length

    @cached_property
    def rules(self) -> Rules:
        """What the sampler keeps of this job from step to step."""
        return Rules(self.request)

    @property
    def reserved_output(self) -> int:
        """How many of each row's output tokens should have room when the job is admitted."""
        return min(self.rows[0].length + RESERVED_OUTPUT, self.request.max_new_tokens)

    @property
    def known(self) -> int:
        return self._prompt_length + self.rows[0].length + self.awaits_token

    @property
    def backlog(self) -> int:
        known = self._prompt_length + self.rows[0].length + self.awaits_token
        return known - self.computed if self.computed else known + len(self.request.source)

    @property
    def pending_source(self) -> Sequence[int]:
        """What the encoder must read before this step."""
        return () if self.computed else self.request.source

    @property
    def in_prompt(self) -> bool:
        return self.computed < self._prompt_length

    @property
    def planned_rows(self) -> int:
        return 1 if self.computed < self._prompt_length else len(self.rows)

    @property
    def outputs(self) -> int:
        return max(0, self.computed + self.planned - self.known + 1)

    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        if self.backlog == 1:
            self.draft, self.planned = draft, 1 + len(draft)
            return self.planned * self.planned_rows
        self.draft = ()
        if budget <= 0:
            self.planned = 0
            return 0
        shared = self.in_prompt and len(self.rows) > 1
        self.planned = (self._prompt_length if shared else self.known) - self.computed
        if self.divisible:
            self.planned = min(self.planned, max(1, budget // self.planned_rows))
        return self.planned * self.planned_rows + len(self.pending_source)

    def planned_ids(self) -> list[list[int]]:
        """The step's tokens, [planned_rows][planned], with 0 where `planned_embeddings` apply."""
        return [
            self.ids_between(row, self.computed, self.computed + self.planned)
            for row in self.rows[: self.planned_rows]
        ]

    def planned_embeddings(self) -> Floats | None:
        """The vectors for the first planned positions, where the request gave vectors."""
        embeddings = self.request.embeddings
        if embeddings is None or self.computed >= len(embeddings):
            return None
        return embeddings[self.computed : self.computed + self.planned]

    def ids_between(self, row: Row, start: int, end: int) -> list[int]:
        prompt, length = self.request.prompt, self._prompt_length
        more = (0,) if self.awaits_token else self.draft
        if start >= length:
            return [*row.ids_since(start - length), *more][: end - start]
        return [*[0] * (length - len(prompt)), *prompt, *row.ids, *more][start:end]

    def commit(self, moves: Sequence[Move]) -> None:
        if moves:
            self.rows = [move.row for move in moves]
        # A row's newest token has not been through the model, unless the job ends here.
        self.computed = min(self.computed + self.planned, self.known - bool(moves))
        self.planned, self.draft = 0, ()

    def commit_ahead(self) -> bool:
        self.awaits_token = self.outputs > 0
        self.commit([Move(0, self.rows[0])])
        return self.awaits_token

    def settle(self, moves: Sequence[Move]) -> None:
        if moves:
            self.rows, self.awaits_token = [moves[0].row], False

    def close(self) -> None:
        pass
