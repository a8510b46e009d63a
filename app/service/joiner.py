"""The joiner: the replies to a document's parts, in order, as the reply to the document."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from ..errors import InvalidRequestError
from ..telemetry.latency import JobRecord, LatencyStreamer
from ..text.parts import Part, fold
from ..text.transcript import Piece, parts_of
from .calls import Answer, Call, Delta, DocumentPart, Reply, Update
from .documents import Document

MOST_WARNINGS = 10  # about a document's parts; each part lists its own
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]")


class Joiner:
    """One call's joiner. Parts are numbered through all its documents, and end in any order."""

    def __init__(self, call: Call, documents: Sequence[Document], most_tokens: int) -> None:
        self._streams, self._most_tokens = call.stream, most_tokens
        self._unfinished = deque(_Joined(call, *each) for each in enumerate(documents))
        self._early: dict[int, Reply] = {}
        self._next = self._size = 0
        call.exchange.jobs += [joined.record for joined in self._unfinished]

    def add(self, number: int, reply: Reply, common: Sequence[str]) -> Iterator[Update]:
        """Take a part's reply, and yield what is now in order. `common` warns of every part."""
        self._early[number] = reply
        self._size += reply.size
        if self._size > self._most_tokens:
            raise InvalidRequestError.about(
                "the reply passed {most} tokens (MAX_REPLY_TOKENS); send {inputs} in pieces",
                most=self._most_tokens,
            )
        while self._next in self._early:
            joined = self._unfinished[0]
            pieces, whole = joined.add(self._early.pop(self._next), common)
            self._next += 1
            deltas = [Delta(0, piece, None) for piece in pieces] if self._streams else []
            if whole:
                self._unfinished.popleft()
                reason = whole.answers[0].finish_reason
                deltas[-1:] = [replace(last, finish_reason=reason) for last in deltas[-1:]]
            if deltas or whole:
                yield Update(joined.place, deltas, whole)


class _Joined:
    """One document's reply, as far as its parts have come."""

    def __init__(self, call: Call, place: int, document: Document) -> None:
        self.place, self._document = place, document
        # The parts' own clocks feed the metrics. This one times tokens as the caller gets them.
        self.record = JobRecord(LatencyStreamer(call.exchange.arrived, lambda *_: None), 0, 0)
        self._parts: list[DocumentPart] = []
        self._pieces: list[Piece] = []

    def add(self, reply: Reply, common: Sequence[str]) -> tuple[Sequence[Piece], Reply | None]:
        """Take the next part. Returns its pieces, and after the last one the whole reply."""
        (answer,), text, spans = reply.answers, self._document.text, self._document.spans
        (start, end), output = spans[len(self._parts)], answer.text.strip()
        is_last = len(self._parts) + 1 == len(spans)
        _set_between(answer.pieces, self._gap_before(start), text[end:] if is_last else "")
        warnings = [warning for warning in reply.warnings if warning not in common]
        if not output:
            warnings.append("The model gave nothing for this part.")
        self._parts.append(
            DocumentPart(start, end, text[start:end], output, answer.finish_reason, warnings)
        )
        self._pieces += answer.pieces
        self._note(reply.record, answer.pieces)
        return answer.pieces, self._whole(reply, common) if is_last else None

    def _gap_before(self, start: int) -> str:
        """The source's own text before a part. Chinese has none, where English needs a space."""
        if not self._parts:
            return self._document.text[:start]
        before = self._parts[-1]
        unspaced = not before.text or _UNSPACED.match(before.text[-1])
        return self._document.text[before.end : start] or ("" if unspaced else " ")

    def _note(self, part: JobRecord, pieces: Sequence[Piece]) -> None:
        record, clock = self.record, self.record.latency
        record.prompt_tokens += part.prompt_tokens
        record.cached_tokens += part.cached_tokens
        record.max_new_tokens += part.max_new_tokens
        clock.started = clock.started or part.latency.started
        clock.put(0, len(pieces))
        for piece, gap in zip(pieces, clock.gaps_ms[0][-len(pieces) :], strict=True):
            piece.latency_ms = gap

    def _whole(self, last: Reply, common: Sequence[str]) -> Reply:
        parts, output = self._parts, parts_of(self._pieces)
        notes = [
            f"Part {number} of {len(parts)}, at character {part.start}: {warning}"
            for number, part in enumerate(parts, 1)
            for warning in part.warnings
        ]
        if (more := len(notes) - MOST_WARNINGS) > 0:
            notes[MOST_WARNINGS:] = [f"{more} more warnings are in `details.parts`."]
        self.record.warnings = [*common, *notes]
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
