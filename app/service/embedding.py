"""Embedding and reranking: a loaded encoder, and a call's way through it."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from ..contracts import Floats, Request, Task
from ..errors import GenerationError, InvalidRequestError
from ..telemetry.latency import CallRecord, JobRecord, LatencyStreamer
from ..validation import at_most, option
from ..workers import LONG_TEXT, Workers
from .bridge import Bridge
from .prepare.texts import Reading, TextReader, Use

if TYPE_CHECKING:
    from ..backends.encoder import EncoderBackend

SMALL_CALL = 16  # texts, beyond which preparing them belongs on a thread


class EmbedOptions(Reading):
    """How texts are embedded."""

    input_type: Use | None = option("Gives the texts the checkpoint's prompt for that use, if any.")
    dimensions: int | None = option("Keep only so many first numbers of each vector.", ge=1)
    normalize: bool | None = option("Scale each vector to length 1. Default: as the model does.")


class RerankOptions(Reading):
    """How texts are ranked for a query."""

    top_n: int | None = option("Return only so many of the best.", ge=1)


class Ranked(BaseModel):
    """One text's place in a ranking."""

    index: int = Field(description="Of the text, among those given.")
    relevance_score: float = Field(description="From 0 to 1: the sigmoid of the model's score.")


class TextVectors(NamedTuple):
    """What a model made of some texts."""

    vectors: Floats  # [texts, width]
    tokens: int


@dataclass(frozen=True, slots=True)
class Encoder:
    """An embedding model or a reranker, as one of the engine's models."""

    key: str  # as `Request.model`
    task: Task
    served_names: Sequence[str]  # replies give the first
    backend: EncoderBackend
    reader: TextReader
    bridge: Bridge
    workers: Workers

    @property
    def name(self) -> str:
        return self.backend.checkpoint.name

    @property
    def dimensions(self) -> int:
        return min(self.reader.recipe.dimensions or self.backend.width, self.backend.width)

    async def embed(
        self,
        texts: Sequence[str],
        options: EmbedOptions,
        owner: str = "",
        record: CallRecord | None = None,
    ) -> TextVectors:
        at_most("dimensions", options.dimensions, self.backend.width, what="{field} for this model")
        if options.normalize is False and self.backend.pooler.normalizes:
            raise InvalidRequestError.about("{normalize} cannot be false: the model normalizes")
        requests = self.reader.requests(texts, options, self._like(owner), options.input_type)
        vectors, tokens = await self._run(texts, requests, owner, record)
        vectors = np.ascontiguousarray(vectors[:, : options.dimensions or self.dimensions])
        if options.normalize or self.backend.pooler.normalizes:  # again, since it may be cut
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return TextVectors(vectors, tokens)

    async def score(
        self,
        query: str,
        texts: Sequence[str],
        reading: Reading,
        owner: str = "",
        record: CallRecord | None = None,
    ) -> TextVectors:
        """The model's logits for the query with each text."""
        requests = self.reader.requests(texts, reading, self._like(owner), query=query)
        return await self._run([query, *texts], requests, owner, record)

    def _like(self, owner: str) -> Request:
        return Request((), 0, owner=owner, model=self.key)

    async def _run(
        self, texts: Sequence[str], lazy: Iterator[Request], owner: str, record: CallRecord | None
    ) -> TextVectors:
        """No text runs before all have been checked."""
        heavy = len(texts) > SMALL_CALL or sum(map(len, texts)) > LONG_TEXT
        cancelled = threading.Event()
        wanted = takewhile(lambda _: not cancelled.is_set(), lazy)
        requests = await self.workers.run(owner, lambda: [*wanted], heavy, cancelled.set)
        tokens = sum(len(each.prompt) for each in requests)
        clock = LatencyStreamer(record.arrived if record else time.monotonic(), lambda *_: None)
        if record:
            record.jobs.append(JobRecord(clock, tokens, 0, texts=len(requests)))
        ends = await self.bridge.run(requests, clock.start)
        vectors = np.array([end.vector for end in ends], np.float32).reshape(-1, self.backend.width)
        if not np.isfinite(vectors).all():
            raise GenerationError(f"{self.name} overflowed; set DTYPE=bfloat16 or float32")
        return TextVectors(vectors, tokens)


def ranking(scores: Floats, top_n: int | None) -> list[Ranked]:
    """From [texts, 1] logits, the best first. Of two that score alike, the earlier comes first."""
    logits = scores[:, 0].astype(np.float64)
    relevance = np.exp(-np.logaddexp(0, -logits)).tolist()
    order = np.argsort(-logits, kind="stable")[:top_n].tolist()
    return [Ranked(index=place, relevance_score=relevance[place]) for place in order]
