"""What a call gives back: a reply to each prompt, and the updates on the way to it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from ..chat import ToolCall
from ..contracts import FinishReason
from ..telemetry.latency import JobRecord
from ..text.segments import Segment
from ..text.transcript import Piece, fold
from .calls import Call
from .outputs import (
    MemoryDetails,
    PartDetails,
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
