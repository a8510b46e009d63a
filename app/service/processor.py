"""The output processor: one job's engine events in, text and timings out."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ..chat import calls_in, stages_for
from ..contracts import (
    Completion,
    Event,
    Finished,
    Progress,
    Request,
    Reused,
    Sampling,
    Started,
    Token,
)
from ..errors import GenerationError
from ..grammar import first_breach, schema_in
from ..telemetry.latency import JobRecord, LatencyStreamer
from ..text.arabic import ArabicFilter
from ..text.stops import StopFilter
from ..text.transcript import Detokenizer, Piece, Transcript, fold, parts_of, piece_of
from .calls import Call
from .model import Model
from .parameters import Parameters
from .prepare.languages import dropped_text
from .prepare.prompts import EncodedPrompt
from .prepare.requests import turn_ends
from .prepare.resolve import Resolved
from .replies import Answer, Reply


class OutputProcessor:
    """One job's way back to its caller. A streamed sequence is decoded once, reply included."""

    def __init__(
        self,
        model: Model,
        call: Call,
        resolved: Resolved,
        prompt: EncodedPrompt,
        request: Request,
        latency: LatencyStreamer,
    ) -> None:
        self._model, self._call, self.resolved, self._prompt = model, call, resolved, prompt
        self.request = request
        prompt_tokens = len(prompt) - prompt.virtual_tokens
        self.record = JobRecord(latency, prompt_tokens, request.max_new_tokens)
        self.record.warnings = [*resolved.warnings, *prompt.warnings]
        self._prefill: list[Piece] = []
        self._streams: dict[int, Transcript] = {}

    def stamp(self, event: Event) -> bool:
        """Time an event, on the engine's thread. Returns whether the event loop must see it."""
        latency = self.record.latency
        if isinstance(event, Started):
            if latency.started is None:  # not a return from the queue
                self._count_cached(event)
            latency.start()
            return False
        if isinstance(event, Progress):
            latency.put(event.index, len(event.tokens))
            return self._call.stream
        if isinstance(event, Reused):
            self._count_cached(event)
            return False
        return True

    def _count_cached(self, event: Started | Reused) -> None:
        """A hook's positions may be cached too, but are no tokens of the prompt."""
        self.record.cached_tokens = min(event.cached_tokens, self.record.prompt_tokens)

    def pieces(self, events: Sequence[Event]) -> list[Piece]:
        """What a stream can be sent of its sequences' next tokens."""
        pieces: list[Piece] = []
        for progress in events:
            if isinstance(progress, Progress):
                pieces += self._pieces(progress)
        return pieces

    def _pieces(self, progress: Progress) -> list[Piece]:
        index, reason = progress.index, progress.finish_reason
        if index not in self._streams:
            self._streams[index] = self._transcript()
        stream, gaps = self._streams[index], self.record.latency.gaps_ms[index]
        for token in progress.tokens:
            stream.add(token, gaps[len(stream.pieces)])
        pieces = stream.release(final=reason is not None)
        for piece in pieces:
            piece.sequence, piece.finish_reason = index, reason if piece is pieces[-1] else None
        return pieces

    def reply(self, finished: Finished) -> Reply:
        search = self.request.search
        answers = [self._answer(completion) for completion in finished.completions]
        self.record.warnings += self._ending_warnings(answers[: self.resolved.returned])
        return Reply(
            answers,
            self.prefill(finished) if self.owes_prefill else self._prefill,
            self.resolved,
            search.seed if isinstance(search, Sampling) else None,
            self.record,
            warnings=self.record.warnings,
        )

    def _ending_warnings(self, answers: Sequence[Answer]) -> list[str]:
        calls, cut = (
            self._prompt.layout.calls,
            [a for a in answers if a.finish_reason != "eos_token"],
        )
        warnings = self._cut_warnings() if any(a.finish_reason == "length" for a in cut) else []
        if lost := self._unknown_tokens(answers[0]):
            warnings.append(
                f"The model wrote {lost} unknown token{'s' * (lost > 1)}, for characters that its "
                "tokenizer lacks. They are missing from the text."
            )
        if any(each.tool_calls or (calls and calls.tools.required) for each in cut):
            warnings.append("The output ended before its tool calls were finished.")
        elif any(each.reasoning and not each.text for each in cut):
            warnings.append("The output ended within its reasoning, before any answer.")
        elif not cut and dropped_text(self._model, self.request.source, len(answers[0].pieces)):
            chosen = self.resolved.merged.split in ("none", "chunks")
            advice = '; set `split` to "sentences"' if chosen else ""
            warnings.append(
                f"The translation is so short that it may lack some of the text{advice}."
            )
        return warnings

    def _unknown_tokens(self, answer: Answer) -> int:
        return sum(piece.id == self._model.alphabet.unknown for piece in answer.pieces)

    def _cut_warnings(self) -> list[str]:
        """What to say of an output that ended at its limit, where that might go unnoticed."""
        resolved, limit = self.resolved, self.request.max_new_tokens
        if (
            not resolved.default_limit
            and not resolved.max_length
            and limit < resolved.max_new_tokens
        ):
            return [
                f"The output was cut at {limit} tokens, which is all that the context had left."
            ]
        if self.request.source or resolved.grammar or resolved.merged.in_parts:
            return [f"The output was cut at its limit of {limit} tokens, and may be incomplete."]
        return []

    def _transcript(self) -> Transcript:
        stages = stages_for(self._prompt.layout)
        if ends := turn_ends(self.resolved, self._prompt):
            stages.append(StopFilter(ends, keep=False))
        if self.resolved.stop:
            stages.append(StopFilter(self.resolved.stop, self._call.dialect.keeps_stop_string))
        if self._model.settings.postprocess == "arabic":
            stages.append(ArabicFilter())
        return Transcript(self._prompt.detokenizer(self._model.tokenizer), stages)

    def _answer(self, completion: Completion) -> Answer:
        # All beams have index 0. The best comes first, and is the one that was streamed.
        if (transcript := self._streams.pop(completion.index, None)) is None:
            transcript = self._transcript()
            for token in completion.tokens:
                transcript.add(token)
            transcript.release(final=True)
        parts = parts_of(transcript.pieces)
        return Answer(
            completion.index,
            fold(parts, "text"),
            transcript.pieces,
            completion.score,
            completion.finish_reason,
            fold(parts, "reasoning"),
            calls_in(parts),
            self._stop_string(transcript) if completion.finish_reason == "stop_sequence" else None,
        )

    def _stop_string(self, transcript: Transcript) -> str | None:
        stops = self.resolved.stop
        for stage in transcript.stages:
            if isinstance(stage, StopFilter) and stage.found:
                return stage.found if stage.found in stops else None  # or else the turn's end
        # No filter sees a marker, or the closing of the reasoning.
        written = self._model.tokenizer.decode([piece.id for piece in transcript.pieces])
        return max((each for each in stops if each in written), key=written.rfind, default=None)

    @property
    def owes_prefill(self) -> bool:
        return self.request.prompt_logprobs and not self._prefill

    def prefill(self, event: Progress | Finished) -> Sequence[Piece]:
        """The scored prompt."""
        tokenizer = self._model.tokenizer
        detokenizer, pieces = Detokenizer(tokenizer), self._prefill
        for index, token_id in enumerate(self.request.prompt):
            detokenizer, text = detokenizer.after(token_id)
            token = event.prompt_tokens.get(index) or Token(token_id)
            pieces.append(piece_of(tokenizer, token, text))
        return pieces


def check_conformance(merged: Parameters, answers: Sequence[Answer]) -> None:
    """Raise if a whole value breaks a part of its schema that no grammar enforced.

    One that was cut has a warning instead.
    """
    values = [each for answer in answers for each in _values(merged, answer)]
    if found := values and first_breach(values):
        tool, breach = found
        raise GenerationError.about(
            "{what} breaks a part of {field} that cannot be enforced while the model writes: "
            "{breach}",
            "tools" if tool else "grammar",
            what=f"the call of `{tool}`" if tool else "the output",
            breach=breach,
        )


def _values(merged: Parameters, answer: Answer) -> Iterator[tuple[str | None, Any, Any]]:
    """Each value that is whole, with its tool's name and its schema."""
    schemas = {tool.function.name: tool.function.parameters for tool in merged.tools or ()}
    calls = [call.function for call in answer.tool_calls]
    texts: list[tuple[str | None, Any, str]] = [
        (call.name, schemas.get(call.name), call.arguments) for call in calls
    ]
    if (spec := merged.grammar) and spec.type != "regex" and not calls:
        texts.append((None, schema_in(spec.type, spec.value), answer.text))
    for name, schema, text in texts:
        with suppress(json.JSONDecodeError):
            yield name, schema or {}, json.loads(text)
