"""What a call gives back, and the same as the models of `outputs`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from ..chat import ToolCall
from ..contracts import FinishReason
from ..errors import InvalidRequestError
from ..telemetry.latency import JobRecord
from ..text.segments import Segment
from ..text.transcript import Piece, fold
from .calls import Call, Prompt
from .outputs import (
    BestOfSequence,
    Details,
    GeneratedToken,
    Generation,
    MemoryDetails,
    PartDetails,
    PrefillToken,
    ScoredSequence,
    StreamDetails,
    StreamFrame,
    Timings,
)
from .prepare.resolve import Resolved


@dataclass(frozen=True, slots=True)
class Answer:
    """One finished sequence."""

    index: int
    text: str
    pieces: Sequence[Piece]
    score: float
    finish_reason: FinishReason
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    stop_string: str | None = None  # the one of the call's that ended it

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens there are up to the last of its reasoning."""
        places = enumerate(self.pieces, 1)
        return max((n for n, piece in places if fold(piece.parts, "reasoning")), default=0)


@dataclass(frozen=True, slots=True)
class Reply:
    """The result of one prompt."""

    answers: Sequence[Answer]  # best first
    prefill: Sequence[Piece]
    resolved: Resolved
    seed: int | None
    record: JobRecord
    memory: MemoryDetails | None = None
    warnings: Sequence[str] = ()  # what was lost or not enforced
    parts: Sequence[PartDetails] = ()  # with `split`
    segment: Segment | None = None  # the translation, for a call that has segments

    @property
    def size(self) -> int:
        """How many tokens there are to write out."""
        pieces = len(self.prefill) + sum(len(answer.pieces) for answer in self.answers)
        return pieces * (1 + self.resolved.top_n_tokens)


@dataclass(slots=True)
class Update:
    """News of one prompt. `pieces` come only when streaming, and `reply` comes with the last."""

    prompt: int
    pieces: Sequence[Piece]
    reply: Reply | None
    prefill: Sequence[Piece] = ()  # when streaming, with the first


class Updates:
    """A submitted call's results, as an asynchronous iterator.

    The call never waits for its reader, so one that stalls holds up nobody else.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self._loop = asyncio.get_running_loop()
        self._accepted: asyncio.Future[None] = self._loop.create_future()
        # Every token passes through here, and `asyncio.Queue` would be a tenth of its cost.
        self._queue: deque[Update | Exception] = deque()
        self._news: asyncio.Future[None] | None = None  # what the reader waits for

    async def accepted(self) -> None:
        """Wait until every prompt is checked and queued, or raise why one is refused."""
        await self._accepted

    async def __aiter__(self) -> AsyncIterator[Update]:
        unfinished = len(self.call.prompts)
        while unfinished:
            if not self._queue:
                self._news = self._loop.create_future()
                await self._news
            update = self._queue.popleft()
            if isinstance(update, Exception):
                raise update
            unfinished -= update.reply is not None
            yield update

    def accept(self) -> None:
        if not self._accepted.done():
            self._accepted.set_result(None)

    def put(self, update: Update | Exception) -> None:
        self._queue.append(update)
        if self._news and not self._news.done():
            self._news.set_result(None)

    def fail(self, error: Exception) -> None:
        if self._accepted.done():
            self.put(error)
        else:
            self._accepted.set_exception(error)


def generations(call: Call, replies: Sequence[Reply]) -> list[Generation]:
    return [_generation(r, _echo(r, p)) for r, p in zip(replies, call.prompts, strict=True)]


class Frames:
    """The writer of one call's `StreamFrame`s, which do not say whose they are."""

    def __init__(self, call: Call) -> None:
        if call.stream and len(call.prompts) > 1:
            raise InvalidRequestError.about("{inputs} must be one prompt when streaming")
        self._prompt, self._indices = call.prompts[0], count(1)

    def of(self, update: Update) -> list[StreamFrame]:
        return [
            self._frame(piece, update.reply if piece.finish_reason else None)
            for piece in update.pieces
        ]

    def _frame(self, piece: Piece, reply: Reply | None) -> StreamFrame:
        frame = StreamFrame(
            index=next(self._indices),
            token=_token(piece),
            latency_ms=piece.latency_ms,
            top_tokens=[_token(other) for other in piece.top] or None,
            reasoning=fold(piece.parts, "reasoning") or None,
            generated_text=None,
            details=None,
        )
        if reply:
            best, echo = reply.answers[0], _echo(reply, self._prompt)
            frame.generated_text, frame.warnings = echo + best.text, list(reply.warnings) or None
            frame.tool_calls = list(best.tool_calls) or None
            if reply.resolved.details:
                details = _ending(reply, best) | _additions(reply, echo)
                frame.details = StreamDetails(input_length=reply.record.prompt_tokens, **details)
        return frame


def _echo(reply: Reply, prompt: Prompt) -> str:
    return prompt if reply.resolved.echoes and isinstance(prompt, str) else ""


def _generation(reply: Reply, echo: str) -> Generation:
    (best, *others), details = reply.answers, None
    if reply.resolved.details:
        losers = None
        if (reply.resolved.merged.best_of or 1) > 1:
            losers = [BestOfSequence(**_text(one, echo), **_tokens(reply, one)) for one in others]
        details = Details(
            best_of_sequences=losers, **_tokens(reply, best), **_additions(reply, echo)
        )
    return Generation(**_text(best, echo), warnings=list(reply.warnings) or None, details=details)


def _text(answer: Answer, echo: str) -> dict[str, Any]:
    return {
        "generated_text": echo + answer.text,
        "reasoning": answer.reasoning or None,
        "tool_calls": list(answer.tool_calls) or None,
    }


def _tokens(reply: Reply, answer: Answer) -> dict[str, Any]:
    tops = [[_token(other) for other in piece.top] for piece in answer.pieces]
    return _ending(reply, answer) | {
        "prefill": [PrefillToken(piece.id, piece.text, piece.logprob) for piece in reply.prefill],
        "tokens": [_token(piece) for piece in answer.pieces],
        "top_tokens": tops if reply.resolved.top_n_tokens else None,
    }


def _additions(reply: Reply, echo: str) -> dict[str, Any]:
    merged, sequences = reply.resolved.merged, None
    if (merged.num_beams != 1 or merged.num_return_sequences) and not reply.parts:
        sequences = [
            ScoredSequence(
                **_text(answer, echo),
                score=answer.score,
                token_ids=[piece.id for piece in answer.pieces],
                finish_reason=_finish_reason(reply, answer),
            )
            for answer in reply.answers[: reply.resolved.returned]
        ]
    return {
        "warnings": list(reply.warnings),
        "timings": _timings(reply),
        "sequences": sequences,
        "memory": reply.memory,
        "parts": list(reply.parts) or None,
    }


def _token(piece: Piece) -> GeneratedToken:
    return GeneratedToken(
        id=piece.id, text=piece.text, logprob=piece.logprob, special=piece.special
    )


def _finish_reason(reply: Reply, answer: Answer) -> FinishReason:
    """TGI's reason. It tests the length first, so an end token in the last place is `length`."""
    return "length" if len(answer.pieces) == reply.record.max_new_tokens else answer.finish_reason


def _ending(reply: Reply, answer: Answer) -> dict[str, Any]:
    reason = _finish_reason(reply, answer)
    return {"finish_reason": reason, "generated_tokens": len(answer.pieces), "seed": reply.seed}


def _timings(reply: Reply) -> Timings:
    clock = reply.record.latency
    gaps = clock.gaps_ms[reply.answers[0].index]
    total = round(sum(gaps), 3)
    return Timings(
        queue_ms=round(1000 * ((clock.started or clock.queued) - clock.queued), 3),
        first_token_ms=gaps[0],
        total_ms=total,
        token_ms=gaps,
        tokens_per_second=round(1000 * len(gaps) / total, 2),
        cached_tokens=reply.record.cached_tokens,
    )
