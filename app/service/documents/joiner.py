"""The joining of a document's reply from those of its sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...telemetry.latency import JobRecord, LatencyStreamer
from ...text.segments import Segment
from ...text.sentences import space_after
from ...text.transcript import Part, Piece, fold, parts_of
from ..calls import Call
from ..outputs import PartDetails
from ..prepare.resolve import Resolved
from ..replies import Answer, Reply, Update
from .splitter import Document, DocumentPart

MOST_WARNINGS = 10  # about a document's parts; each part lists its own
_MOST_SKIPPED = 200  # characters of markup before a token
_ONLY_COPIED = "The text has no prose, so it was copied as it is."


class PartOutput(NamedTuple):
    """A part's output, with the replies to its sentences and their tokens."""

    replies: Sequence[Reply]
    pieces: list[Piece]
    text: str
    segment: Segment | None

    @classmethod
    def of(cls, part: DocumentPart, replies: Sequence[Reply]) -> "PartOutput":
        pieces = [piece for reply in replies for piece in reply.answers[0].pieces]
        if not part.write:
            return cls(replies, pieces, replies[0].answers[0].text.strip(), None)
        segment = part.cut.joined([reply.segment or [] for reply in replies])
        _rewrite(pieces, text := part.write(segment).strip())
        return cls(replies, pieces, text, segment)


class Joiner:
    """One document's reply, as far as its parts have come. They end in any order."""

    def __init__(self, call: Call, resolved: Resolved, place: int, document: Document) -> None:
        self._call, self._resolved, self._place, self._document = call, resolved, place, document
        # The parts' own clocks feed the metrics. This one times tokens as the caller gets them.
        self.record = JobRecord(LatencyStreamer(call.record.arrived, lambda *_: None), 0, 0)
        self._replies: dict[int, dict[int, Reply]] = defaultdict(dict)  # by part, then sentence
        self._early: dict[int, PartOutput] = {}  # by part
        self._parts: list[PartDetails] = []
        self._pieces: list[Piece] = []
        self._segment: Segment | None = call.segments[place] if call.segments else None

    def gather(self, number: int, sentence: int, reply: Reply) -> list[Reply]:
        """Take the reply to a sentence of a part. With its last, give all of that part's."""
        self._replies[number][sentence] = reply
        if len(self._replies[number]) < len(self._document.parts[number].cut.sentences):
            return []
        return [each for _, each in sorted(self._replies.pop(number).items())]

    def add(self, number: int, part: PartOutput) -> Iterator[Update]:
        """Take a part, and yield what is now in order."""
        self._early[number] = part
        while due := self._early.pop(len(self._parts), None):
            pieces = self._append(due)
            is_last = len(self._parts) == len(self._document.parts)
            if is_last or self._call.stream:
                yield self._update(pieces, self._whole(due.replies[-1]) if is_last else None)

    def copied(self) -> Update:
        """The reply to a document that has no parts, such as code alone: itself, as one token."""
        text, resolved = self._document.text[self._document.start :], self._resolved
        end = min(resolved.end_tokens, default=0)
        piece = Piece(end, text, 0.0, special=False, parts=[Part("text", text)])
        self._stamp([piece])
        self.record.warnings = warnings = [
            *resolved.warnings,
            *(self._document.warnings or [_ONLY_COPIED]),
        ]
        answer = Answer(0, text, [piece], 0.0, "eos_token")
        reply = Reply([answer], (), resolved, None, self.record, warnings=warnings)
        return self._update([piece], replace(reply, segment=self._segment))

    def _update(self, pieces: Sequence[Piece], whole: Reply | None) -> Update:
        if whole:
            pieces[-1].finish_reason = whole.answers[0].finish_reason
        return Update(self._place, pieces if self._call.stream else (), whole)

    def _append(self, written: PartOutput) -> list[Piece]:
        text, parts = self._document.text, self._document.parts
        part, (replies, pieces, output, segment) = parts[len(self._parts)], written
        self._segment = self._segment and segment
        is_last = len(self._parts) + 1 == len(parts)
        _set_between(pieces, self._gap_before(part.start), text[part.end :] if is_last else "")
        shared = self._resolved.warnings
        warnings = [each for reply in replies for each in reply.warnings if each not in shared]
        if not output:
            warnings.append("The model gave nothing for this part.")
        reasons = [reply.answers[0].finish_reason for reply in replies]
        self._parts.append(
            PartDetails(
                start=part.start,
                end=part.end,
                source=text[part.start : part.end],
                generated_text=output,
                finish_reason="length" if "length" in reasons else reasons[-1],
                warnings=warnings,
            )
        )
        for reply in replies:
            self._note(reply.record)
        self._stamp(pieces)
        return pieces

    def _gap_before(self, start: int) -> str:
        """The source's own text before a part."""
        if not self._parts:
            return self._document.text[self._document.start : start]
        before = self._parts[-1]
        return self._document.text[before.end : start] or space_after(before.generated_text)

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
        self.record.warnings = [*self._resolved.warnings, *self._document.warnings, *notes]
        cut = any(part.finish_reason == "length" for part in parts)
        reason = "length" if cut else parts[-1].finish_reason
        text, reasoning = fold(output, "text"), fold(output, "reasoning")
        answer = Answer(0, text, self._pieces, 0.0, reason, reasoning)
        reply = replace(last, answers=[answer], record=self.record, warnings=self.record.warnings)
        return replace(reply, parts=parts, segment=self._segment)


def _rewrite(pieces: Sequence[Piece], text: str) -> None:
    """Make the pieces' texts join to this. Markup goes with the token that follows it."""
    ordinary, at = _ordinary(pieces), 0
    for piece in ordinary[:-1]:
        own = piece.text if text.startswith(piece.text, at) else piece.text.strip()
        found = text.find(own, at, at + _MOST_SKIPPED + len(own))
        end = at if found < 0 else found + len(own)
        _set_text(piece, text[at:end])
        at = end
    _set_text(ordinary[-1], text[at:])


def _ordinary(pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces that have text. If there are none, the end token has to carry it."""
    if all(piece.special for piece in pieces):
        pieces[0].special, pieces[0].text, pieces[0].parts = False, "", ()
    return [piece for piece in pieces if not piece.special]


def _set_between(pieces: Sequence[Piece], before: str, after: str) -> None:
    """Put these in place of the spaces around the pieces' text, which still joins to the reply."""
    ordinary = _ordinary(pieces)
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
