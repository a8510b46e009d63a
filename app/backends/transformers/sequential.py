"""Jobs in turn on a transformers model, each with a cache of the model's own kind.

This serves the models whose attention we cannot replace, and gains nothing from more clients.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...contracts import Move, Outcome, Request, Row
from ...runtime.lease import RowLease
from ...runtime.sampler import choose, score_prompt


class CellCounts:
    """A stand-in for a KV pool. The model's caches grow by themselves, so it only counts."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._held: dict[object, int] = {}

    def grow(self, holder: object, cells: int) -> bool:
        """Let `holder` have at least that many cells, if there are enough."""
        held = self._held.get(holder, 0)
        more = max(0, cells - held)
        if self.used + more > self.size:
            return False
        self._held[holder], self.used = held + more, self.used + more
        return True

    def release(self, holder: object) -> None:
        self.used -= self._held.pop(holder, 0)


class CacheLease(RowLease):
    """A lease that holds a job's own transformers cache."""

    def __init__(self, request: Request, rows: Sequence[Row], pool: CellCounts) -> None:
        super().__init__(request, rows)
        self.cache: Any = None
        self.encoded: Tensor | None = None
        self._pool = pool

    @property
    def preemptible(self) -> bool:
        return self.divisible

    def reserve(self) -> bool:
        """Count its cells. A recurrent model's job cannot be resumed, so it takes all at once."""
        request = self.request
        output = self.reserved_output if self.divisible else request.max_new_tokens
        each_row = len(request.source) + request.prompt_length + output
        return self._pool.grow(self, request.width * each_row)

    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        each_row = len(self.request.source) + self.known
        fits = self._pool.grow(self, self.request.width * each_row)
        return super().plan(budget, draft) if fits else None

    @torch.inference_mode()
    def commit(self, moves: Sequence[Move]) -> None:
        rows = self.planned_rows
        super().commit(moves)
        parents = [move.parent if rows > 1 else 0 for move in moves][: self.planned_rows]
        if self.cache is None or not moves or parents == list(range(rows)):
            return
        if isinstance(self.cache, tuple):  # as some models of transformers 4 keep it
            self.cache = tuple(tuple(part[parents] for part in layer) for layer in self.cache)
        else:
            self.cache.reorder_cache(torch.tensor(parents))

    def close(self) -> None:
        self.cache = self.encoded = None
        self._pool.release(self)


class SequentialRunner:
    """The runner of such jobs. `rope_switch` is the length past which LongRoPE changes."""

    def __init__(self, model: Any, cells: int, rope_switch: int | None) -> None:
        self.model, self.pool, self._rope_switch = model, CellCounts(cells), rope_switch
        self._arguments = inspect.signature(model.forward).parameters

    def admit(self, request: Request, rows: Sequence[Row]) -> CacheLease | None:
        lease = CacheLease(request, rows, self.pool)
        # Recurrent layers take any call that comes with a cache for a one-token step.
        lease.divisible = not getattr(self.model, "_is_stateful", False)
        if self._rope_switch and lease.known > self._rope_switch:
            lease.divisible = False  # a first chunk would take the factors for short sequences
        return lease if lease.reserve() else None

    def run(self, leases: Sequence[CacheLease]) -> list[Outcome]:
        outcomes = []
        for lease in leases:
            try:
                outcomes.append(self._step(lease))
            except Exception as error:  # a cache changes in place, so no step can be run again
                outcomes.append(Outcome(error=error))
        return outcomes

    @torch.inference_mode()
    def _step(self, lease: CacheLease) -> Outcome:
        request = lease.request
        scoring = request.reports_prompt and lease.in_prompt
        if self._rope_switch and lease.computed <= self._rope_switch < lease.known:
            lease.cache = None  # its keys have the factors for short sequences
        arguments = self._inputs(lease)
        if "logits_to_keep" in self._arguments and not scoring:
            arguments["logits_to_keep"] = 1
        if lease.cache is not None:
            arguments["cache" if "cache" in self._arguments else "past_key_values"] = lease.cache
        remembers = bool(request.keep_hidden or request.prompt_hidden or request.slots)
        result = self.model(**arguments, use_cache=True, output_hidden_states=remembers)
        lease.cache = result["cache"] if "cache" in result else result.get("past_key_values")
        logits, planned = result.logits, slice(-lease.planned, None)
        of_prompt = last = None
        if remembers:
            hidden = result.hidden_states[-1].to(logits.device)
            of_prompt, last = hidden[0, planned], hidden[:, -1]
        scored = score_prompt(lease, logits[0, planned], of_prompt) if scoring else {}
        (outcome,) = choose([lease], logits[:, -1], last)
        outcome.prompt_tokens = scored
        return outcome

    def _inputs(self, lease: CacheLease) -> dict[str, Any]:
        model, request, rows = self.model, lease.request, lease.rows[: lease.planned_rows]
        # A model that returns no cache reads the whole history at every step.
        start, end = lease.computed * (lease.cache is not None), lease.computed + lease.planned
        ids = torch.tensor(
            [lease.ids_between(row, start, end) for row in rows], device=model.device
        )
        if request.source:
            if lease.encoded is None:
                source = torch.tensor([request.source], device=model.device)
                lease.encoded = model.get_encoder()(input_ids=source)[0]
            encoded = lease.encoded.expand(len(rows), -1, -1)
            wrapped = transformers.modeling_outputs.BaseModelOutput(encoded)
            return {"decoder_input_ids": ids, "encoder_outputs": wrapped}
        if request.embeddings is None or start >= len(request.embeddings):
            return {"input_ids": ids}
        vectors, x = request.embeddings[start:end], model.get_input_embeddings()(ids)
        x[:, : len(vectors)] = torch.from_numpy(vectors)
        return {"inputs_embeds": x}
