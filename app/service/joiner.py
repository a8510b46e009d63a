"""The joiner: the replies to a document's parts, in order, as the reply to the document."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from ..telemetry.latency import JobRecord, LatencyStreamer
from ..text.parts import Part, fold
from ..text.transcript import Piece, parts_of
from .calls import Answer, Call, Delta, DocumentPart, Reply, Update
from .documents import Document
from .resolve import Resolved

MOST_WARNINGS = 10  # about a document's parts; each part lists its own
_ONLY_COPIED = "The text has no prose, so it was copied as it is."
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]")


class Joiner:
    """One document's reply, as far as its parts have come. They end in any order."""

    def __init__(self, call: Call, resolved: Resolved, place: int, document: Document) -> None:
        self._call, self._resolved, self._place, self._document = call, resolved, place, document
        # The parts' own clocks feed the metrics. This one times tokens as the caller gets them.
        self.record = JobRecord(LatencyStreamer(call.record.arrived, lambda *_: None), 0, 0)
        self._early: dict[int, Reply] = {}
        self._parts: list[DocumentPart] = []
        self._pieces: list[Piece] = []

    def add(self, number: int, reply: Reply) -> Iterator[Update]:
        """Take a part's reply, and yield what is now in order."""
        self._early[number] = reply
        while len(self._parts) in self._early:
            part = self._early.pop(len(self._parts))
            self._append(part)
            is_last = len(self._parts) == len(self._document.spans)
            if is_last or self._call.stream:
                yield self._update(part.answers[0].pieces, self._whole(part) if is_last else None)

    def copied(self) -> Update:
        """The reply to a document that has no parts, such as code alone: itself, as one token."""
        text, resolved = self._document.text[self._document.start :], self._resolved
        end = min(resolved.end_tokens, default=0)
        piece = Piece(end, text, 0.0, special=False, parts=[Part("text", text)])
        self._stamp([piece])
        self.record.warnings = warnings = [*resolved.warnings, _ONLY_COPIED]
        answer = Answer(0, text, [piece], 0.0, "eos_token")
        reply = Reply([answer], (), resolved.merged, None, self.record, warnings=warnings)
        return self._update([piece], reply)

    def _update(self, pieces: Sequence[Piece], whole: Reply | None) -> Update:
        deltas = [Delta(0, piece, None) for piece in pieces] if self._call.stream else []
        if whole and deltas:
            deltas[-1] = replace(deltas[-1], finish_reason=whole.answers[0].finish_reason)
        return Update(self._place, deltas, whole)

    def _append(self, reply: Reply) -> None:
        (answer,), text, spans = reply.answers, self._document.text, self._document.spans
        (start, end), output = spans[len(self._parts)], answer.text.strip()
        is_last = len(self._parts) + 1 == len(spans)
        _set_between(answer.pieces, self._gap_before(start), text[end:] if is_last else "")
        warnings = [warning for warning in reply.warnings if warning not in self._resolved.warnings]
        if not output:
            warnings.append("The model gave nothing for this part.")
        self._parts.append(
            DocumentPart(start, end, text[start:end], output, answer.finish_reason, warnings)
        )
        self._note(reply.record)
        self._stamp(answer.pieces)

    def _gap_before(self, start: int) -> str:
        """The source's own text before a part. Chinese has none, where English needs a space."""
        if not self._parts:
            return self._document.text[self._document.start : start]
        before = self._parts[-1]
        unspaced = not before.text or _UNSPACED.match(before.text[-1])
        return self._document.text[before.end : start] or ("" if unspaced else " ")

    def _note(self, part: JobRecord) -> None:
        record, clock = self.record, self.record.latency
        record.prompt_tokens += part.prompt_tokens
        record.cached_tokens += part.cached_tokens
        record.max_new_tokens += part.max_new_tokens
        clock.started = clock.started or part.latency.started

    def _stamp(self, pieces: Sequence[Piece]) -> None:
        self._pieces += pieces
        (clock := self.record.latency).put(0, len(pieces))
        for piece, gap in zip(pieces, clock.gaps_ms[0][-len(pieces) :], strict=True):
            piece.latency_ms = gap

    def _whole(self, last: Reply) -> Reply:
        parts, output = self._parts, parts_of(self._pieces)
        notes = [
            f"Part {number} of {len(parts)}, at character {part.start}: {warning}"
            for number, part in enumerate(parts, 1)
            for warning in part.warnings
        ]
        if (more := len(notes) - MOST_WARNINGS) > 0:
            notes[MOST_WARNINGS:] = [f"{more} more warnings are in `details.parts`."]
        self.record.warnings = [*self._resolved.warnings, *notes]
        cut = any(part.finish_reason == "length" for part in parts)
        reason = "length" if cut else parts[-1].finish_reason
        text, reasoning = fold(output, "text"), fold(output, "reasoning")
        answer = Answer(0, text, self._pieces, 0.0, reason, reasoning)
        return replace(
            last, answers=[answer], record=self.record, warnings=self.record.warnings, parts=parts
        )


def _set_between(pieces: Sequence[Piece], before: str, after: str) -> None:
    """Put these in place of the spaces around the pieces' text, which still joins to the reply."""
    ordinary = [piece for piece in pieces if not piece.special]
    if not ordinary:  # the end token has to carry the layout
        ordinary = [pieces[0]]
        pieces[0].special, pieces[0].text, pieces[0].parts = False, "", ()
    for order, strip in ((ordinary, str.lstrip), (ordinary[::-1], str.rstrip)):
        for piece in order:
            _set_text(piece, strip(piece.text))
            if piece.text:
                break
    _set_text(ordinary[0], before + ordinary[0].text)
    _set_text(ordinary[-1], ordinary[-1].text + after)


def _set_text(piece: Piece, text: str) -> None:
    others = [part for part in piece.parts if part.kind != "text"]
    piece.text, piece.parts = text, [*others, Part("text", text)]
