"""Writes the service's replies in TGI's shapes."""

from collections.abc import Sequence
from typing import Any

from ..contracts import FinishReason
from ..service.calls import Answer, Reply
from ..service.requests import wants_details
from ..text.transcript import Piece
from . import generate_schema as wire


def generation(reply: Reply, opening: str) -> wire.Generation:
    """`opening` goes in front of the text: the prompt, with `return_full_text`."""
    best, *others = reply.answers
    details = None
    if wants_details(reply.parameters):
        losers = None
        if (reply.parameters.best_of or 1) > 1:
            losers = [
                wire.BestOfSequence(generated_text=opening + other.text, **_tokens(reply, other))
                for other in others
            ]
        details = wire.Details(
            best_of_sequences=losers, **_tokens(reply, best), **_additions(reply, opening)
        )
    return wire.Generation(generated_text=opening + best.text, details=details)


def stream_frame(index: int, piece: Piece, reply: Reply | None, opening: str) -> wire.StreamFrame:
    details = None
    if reply and wants_details(reply.parameters):
        details = wire.StreamDetails(
            input_length=reply.record.prompt_tokens,
            **_ending(reply, reply.answers[0]),
            **_additions(reply, opening),
        )
    return wire.StreamFrame(
        index=index,
        token=_token(piece),
        latency_ms=piece.latency_ms,
        top_tokens=[_token(other) for other in piece.top] or None,
        generated_text=opening + reply.answers[0].text if reply else None,
        details=details,
    )


def timing_headers(replies: Sequence[Reply]) -> dict[str, str]:
    clocks = [reply.record.latency for reply in replies]
    arrived, queued = clocks[0].arrived, clocks[0].queued
    started = min(clock.started or queued for clock in clocks)
    ended = max(clock.last_token or started for clock in clocks)
    generated = sum(len(reply.answers[0].pieces) for reply in replies)
    seconds = {
        "x-total-time": ended - arrived,
        "x-validation-time": queued - arrived,
        "x-queue-time": started - queued,
        "x-inference-time": ended - started,
        "x-time-per-token": (ended - started) / generated,
    }
    return {name: str(int(1000 * value)) for name, value in seconds.items()} | {
        "x-compute-time": f"{ended - arrived:.6f}",
        "x-prompt-tokens": str(sum(reply.record.prompt_tokens for reply in replies)),
        "x-generated-tokens": str(generated),
    }


def memory_details(reply: Reply) -> wire.MemoryDetails | None:
    report = reply.memory
    return wire.MemoryDetails.model_validate(report, from_attributes=True) if report else None


def _token(piece: Piece) -> wire.Token:
    return wire.Token(id=piece.id, text=piece.text, logprob=piece.logprob, special=piece.special)


def _finish_reason(reply: Reply, answer: Answer) -> FinishReason:
    """TGI tests the length first, so an end token in the last place allowed counts as `length`."""
    return "length" if len(answer.pieces) == reply.record.max_new_tokens else answer.finish_reason


def _ending(reply: Reply, answer: Answer) -> dict[str, Any]:
    reason = _finish_reason(reply, answer)
    return {"finish_reason": reason, "generated_tokens": len(answer.pieces), "seed": reply.seed}


def _tokens(reply: Reply, answer: Answer) -> dict[str, Any]:
    tops = [[_token(other) for other in piece.top] for piece in answer.pieces]
    return _ending(reply, answer) | {
        "prefill": [
            wire.PrefillToken(id=p.id, text=p.text, logprob=p.logprob) for p in reply.prefill
        ],
        "tokens": [_token(piece) for piece in answer.pieces],
        "top_tokens": tops if reply.parameters.top_n_tokens else None,
    }


def _additions(reply: Reply, opening: str) -> dict[str, Any]:
    parameters, sequences = reply.parameters, None
    if (parameters.num_beams or 1) > 1 or parameters.num_return_sequences:
        sequences = [
            wire.ScoredSequence(
                generated_text=opening + answer.text,
                score=answer.score,
                token_ids=[piece.id for piece in answer.pieces],
                finish_reason=_finish_reason(reply, answer),
            )
            for answer in reply.answers[: parameters.num_return_sequences or 1]
        ]
    return {"timings": _timings(reply), "sequences": sequences, "memory": memory_details(reply)}


def _timings(reply: Reply) -> wire.Timings:
    clock = reply.record.latency
    gaps = clock.gaps_ms[reply.answers[0].index]
    total = round(sum(gaps), 3)
    return wire.Timings(
        queue_ms=round(1000 * ((clock.started or clock.queued) - clock.queued), 3),
        first_token_ms=gaps[0],
        total_ms=total,
        token_ms=gaps,
        tokens_per_second=round(1000 * len(gaps) / total, 2),
        cached_tokens=reply.record.cached_tokens,
    )
