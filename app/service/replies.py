"""The service's replies and updates, shaped as the models of `outputs`."""

import secrets
import string
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from ..contracts import FinishReason
from ..errors import InvalidRequestError
from ..text.parts import fold
from ..text.responses.calls import ToolCall
from ..text.transcript import Piece
from . import outputs
from .calls import Answer, Call, Dialect, DocumentPart, Reply
from .updates import Updates

DIALECT = Dialect(unstreamable="samples")  # a frame does not say which sequence it belongs to


def check_streamable(call: Call) -> None:
    if len(call.prompts) > 1:
        raise InvalidRequestError.about("{inputs} must be one prompt when streaming")


class ReplyWriter:
    """One call's writer of `Generation`s and `StreamFrame`s."""

    def __init__(self, updates: Updates) -> None:
        self._updates, self._resolved = updates, updates.resolved

    def generations(self, replies: list[Reply]) -> list[outputs.Generation]:
        return [self._generation(reply, self._echo(place)) for place, reply in enumerate(replies)]

    async def frames(self) -> AsyncGenerator[list[outputs.StreamFrame], None]:
        """The frames of each step, for a call with one prompt."""
        sent = 0
        async for update in self._updates:
            yield [
                self._frame(index, delta.piece, update.reply if delta.finish_reason else None)
                for index, delta in enumerate(update.deltas, sent + 1)
            ]
            sent += len(update.deltas)

    def _echo(self, place: int) -> str:
        prompt = self._updates.call.prompts[place]
        return prompt if self._resolved.echoes and isinstance(prompt, str) else ""

    def _generation(self, reply: Reply, echo: str) -> outputs.Generation:
        best, *others = reply.answers
        details = None
        if self._resolved.details:
            losers = None
            if (self._resolved.merged.best_of or 1) > 1:
                losers = [
                    outputs.BestOfSequence(
                        generated_text=echo + one.text,
                        **_chat_parts(one),
                        **self._tokens(reply, one),
                    )
                    for one in others
                ]
            details = outputs.Details(
                best_of_sequences=losers,
                **self._tokens(reply, best),
                **self._additions(reply, echo),
            )
        return outputs.Generation(
            generated_text=echo + best.text,
            warnings=list(reply.warnings) or None,
            details=details,
            **_chat_parts(best),
        )

    def _frame(self, index: int, piece: Piece, reply: Reply | None) -> outputs.StreamFrame:
        details = None
        if reply and self._resolved.details:
            details = outputs.StreamDetails(
                input_length=reply.record.prompt_tokens,
                **_ending(reply, reply.answers[0]),
                **self._additions(reply, self._echo(0)),
            )
        return outputs.StreamFrame(
            index=index,
            token=_token(piece),
            latency_ms=piece.latency_ms,
            top_tokens=[_token(other) for other in piece.top] or None,
            generated_text=self._echo(0) + reply.answers[0].text if reply else None,
            reasoning=fold(piece.parts, "reasoning") or None,
            tool_calls=tool_calls(reply.answers[0].tool_calls) if reply else None,
            warnings=list(reply.warnings) if reply and reply.warnings else None,
            details=details,
        )

    def _tokens(self, reply: Reply, answer: Answer) -> dict[str, Any]:
        tops = [[_token(other) for other in piece.top] for piece in answer.pieces]
        return _ending(reply, answer) | {
            "prefill": [
                outputs.PrefillToken(id=p.id, text=p.text, logprob=p.logprob) for p in reply.prefill
            ],
            "tokens": [_token(piece) for piece in answer.pieces],
            "top_tokens": tops if self._resolved.top_n_tokens else None,
        }

    def _additions(self, reply: Reply, echo: str) -> dict[str, Any]:
        merged, sequences = self._resolved.merged, None
        if (merged.num_beams != 1 or merged.num_return_sequences) and not reply.parts:
            sequences = [
                outputs.ScoredSequence(
                    generated_text=echo + answer.text,
                    score=answer.score,
                    token_ids=[piece.id for piece in answer.pieces],
                    finish_reason=_finish_reason(reply, answer),
                    **_chat_parts(answer),
                )
                for answer in reply.answers[: self._resolved.returned]
            ]
        return {
            "warnings": list(reply.warnings),
            "timings": _timings(reply),
            "sequences": sequences,
            "memory": memory_details(reply),
            "parts": [_part(part) for part in reply.parts] or None,
        }


def memory_details(reply: Reply) -> outputs.MemoryDetails | None:
    report = reply.memory
    return outputs.MemoryDetails.model_validate(report, from_attributes=True) if report else None


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def tool_calls(calls: Sequence[ToolCall]) -> list[outputs.ToolCall] | None:
    functions = [outputs.FunctionCall(name=c.name, arguments=c.arguments) for c in calls]
    return [
        outputs.ToolCall(id=new_call_id(), type="function", function=f) for f in functions
    ] or None


def _chat_parts(answer: Answer) -> dict[str, Any]:
    return {"reasoning": answer.reasoning or None, "tool_calls": tool_calls(answer.tool_calls)}


def _part(part: DocumentPart) -> outputs.PartDetails:
    return outputs.PartDetails(
        start=part.start,
        end=part.end,
        source=part.source,
        generated_text=part.text,
        finish_reason=part.finish_reason,
        warnings=list(part.warnings),
    )


def _token(piece: Piece) -> outputs.Token:
    return outputs.Token(id=piece.id, text=piece.text, logprob=piece.logprob, special=piece.special)


def _finish_reason(reply: Reply, answer: Answer) -> FinishReason:
    """TGI's reason. It tests the length first, so an end token in the last place is `length`."""
    return "length" if len(answer.pieces) == reply.record.max_new_tokens else answer.finish_reason


def _ending(reply: Reply, answer: Answer) -> dict[str, Any]:
    reason = _finish_reason(reply, answer)
    return {"finish_reason": reason, "generated_tokens": len(answer.pieces), "seed": reply.seed}


def _timings(reply: Reply) -> outputs.Timings:
    clock = reply.record.latency
    gaps = clock.gaps_ms[reply.answers[0].index]
    total = round(sum(gaps), 3)
    return outputs.Timings(
        queue_ms=round(1000 * ((clock.started or clock.queued) - clock.queued), 3),
        first_token_ms=gaps[0],
        total_ms=total,
        token_ms=gaps,
        tokens_per_second=round(1000 * len(gaps) / total, 2),
        cached_tokens=reply.record.cached_tokens,
    )
