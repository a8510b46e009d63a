"""A file's segments through the engine, each distinct one once."""

import asyncio
import logging
from collections.abc import Hashable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from tqdm import tqdm

from ...errors import ROW_ERRORS, DatasetError
from ...llm import AsyncLLM
from ...llm.rows import in_order, rows_ahead, rows_at_once
from ...service.calls import Call
from ...service.parameters import Parameters
from ...settings import Settings
from ...text.segments import Mark, Segment, plain
from .job import FLAGS

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SegmentResult:
    """A segment's translation, or None if it failed, and what there is to say of it."""

    segment: Segment | None
    notes: Sequence[str] = ()


def has_words(segment: Segment) -> bool:
    return any(isinstance(item, str) and any(map(str.isalpha, item)) for item in segment)


def _key(segment: Segment) -> Hashable:
    """What is equal in segments that the translator cannot tell apart."""
    return tuple(item if isinstance(item, str) else (item.kind, item.text) for item in segment)


async def translate_segments(
    settings: Settings, segments: Sequence[Segment], parameters: Parameters
) -> list[SegmentResult]:
    distinct = {_key(each): each for each in segments if has_words(each)}
    if not distinct:
        logger.warning("There is no text to translate")
        return [SegmentResult(each) for each in segments]
    translated = await _translated(settings, [*distinct.values()], parameters)
    results = dict(zip(distinct, translated, strict=True))

    def outcome(segment: Segment) -> SegmentResult:
        if not (result := results.get(key := _key(segment))):
            return SegmentResult(segment)
        own = {a: b for a, b in zip(distinct[key], segment, strict=True) if isinstance(a, Mark)}
        items = result.segment and [it if isinstance(it, str) else own[it] for it in result.segment]
        return SegmentResult(items, result.notes)

    return [*map(outcome, segments)]


async def _translated(
    settings: Settings, segments: Sequence[Segment], parameters: Parameters
) -> list[SegmentResult]:
    """Each is a call of its own, so that no limit on a call bounds a file. They share batches."""
    places, outcomes = asyncio.Semaphore(rows_at_once(settings)), []

    async def run(segment: Segment) -> SegmentResult:
        try:
            async with places:
                (reply,) = await llm.replies(Call([plain(segment)], parameters, segments=[segment]))
        except ROW_ERRORS as error:
            return SegmentResult(None, [error.message(FLAGS)])
        if not (reply.segment and plain(reply.segment).strip()):
            return SegmentResult(None, ["the model wrote nothing"])
        return SegmentResult(reply.segment, reply.warnings)

    async with AsyncLLM(settings) as llm:
        try:
            await llm.check(parameters)
        except ROW_ERRORS as error:
            raise DatasetError(error.message(FLAGS)) from error
        with tqdm(total=len(segments), unit="segment") as progress:
            async with aclosing(in_order(segments, run, rows_ahead(settings))) as finished:
                async for outcome in finished:
                    outcomes.append(outcome)
                    progress.update()
    return outcomes
