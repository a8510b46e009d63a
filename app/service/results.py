"""Replies as the models of `outputs`: a whole `Generation`, or the frames of a stream."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from ..contracts import FinishReason
from ..errors import InvalidRequestError
from ..text.transcript import Piece, fold
from .calls import Call, Prompt
from .outputs import (
    BestOfSequence,
    Details,
    GeneratedToken,
    Generation,
    PrefillToken,
    ScoredSequence,
    StreamDetails,
    StreamFrame,
    Timings,
)
from .replies import Answer, Reply, Update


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
