"""`split`: a call's texts, cut into parts that each become a prompt, and their replies joined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import regex

from ..chat import PICTURE
from ..errors import ContextLengthError, InvalidRequestError
from ..telemetry.latency import JobRecord, LatencyStreamer
from ..text.paragraphs import Prose, Span, trimmed
from ..text.sentences import chunks, sentences
from ..text.transcript import Part, Piece, fold, parts_of
from ..validation import at_most
from .calls import Call, Prompt
from .model import Model
from .outputs import PartDetails
from .prepare.pictures import INLINE
from .prepare.prompts import encode, own_text, with_own_text
from .prepare.resolve import Resolved, check_splittable, unsplittable
from .prepare.translation import is_translation, task_of
from .replies import Answer, Reply, Update

MOST_PARTS = 50_000  # in one call
SENTENCE_TOKENS = 128  # translators are trained on few longer ones, and drop their clauses
GROWTH = 3  # a part's output may have this many times its tokens, unless a limit was given
_JOINT_TOKENS = 2  # a text may take more tokens after a prefix, or in a template, than alone

MOST_WARNINGS = 10  # about a document's parts; each part lists its own
_ONLY_COPIED = "The text has no prose, so it was copied as it is."
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]")


@dataclass(frozen=True, slots=True)
class Document:
    """One text of a call, and where its parts are."""

    text: str
    start: int  # where it begins, after any task that each part repeats
    spans: Sequence[Span]
    prompts: Sequence[Prompt]  # one for each span


def in_parts(model: Model, call: Call, resolved: Resolved, prompt: Prompt) -> bool:
    """Whether a prompt is to be split. By default a translation is, or it would lose sentences."""
    merged = resolved.merged
    if merged.split:
        return merged.in_parts
    # Without its special tokens a text has the caller's own, which its parts would lack.
    return call.dialect.add_special_tokens and is_translation(model, merged, prompt)


def split_documents(model: Model, call: Call, resolved: Resolved) -> list[Document | None]:
    """Each prompt's document, or None for a prompt that runs whole."""
    wanted = [in_parts(model, call, resolved, prompt) for prompt in call.prompts]
    texts = [own_text(prompt, "split") for prompt in call.prompts]
    if model.vision and any(PICTURE in text or INLINE.search(text) for text in texts):
        raise InvalidRequestError.about("{split} cannot divide a text that has pictures")
    most = model.settings.max_document_characters
    what = "with {split}, the characters of {field}"
    at_most("inputs", sum(map(len, texts)), most, "MAX_DOCUMENT_CHARACTERS", what)
    documents, left = list[Document | None](), MOST_PARTS
    for prompt, split in zip(call.prompts, wanted, strict=True):
        documents.append(document := _split(model, resolved, prompt, left) if split else None)
        left -= len(document.spans) if document else 1
    if any(documents):
        check_splittable(resolved.merged)
    return documents


def for_part(model: Model, resolved: Resolved, tokens: int) -> Resolved:
    """The parameters for a part of that many tokens, whose output a default limit must not cut."""
    if not resolved.default_limit or {"max_new_tokens", "max_length"} & {*model.operator_defaults}:
        return resolved
    return replace(resolved, max_new_tokens=max(resolved.max_new_tokens, GROWTH * tokens))


def _split(model: Model, resolved: Resolved, prompt: Prompt, parts: int) -> Document | None:
    def count(part: str) -> int:
        return len(model.tokenizer.encode(part, add_special_tokens=False))

    merged, text = resolved.merged, own_text(prompt, "split")
    task = task_of(model, merged, prompt)
    opening = task.words if task and not merged.prefix else ""
    prose, start = Prose(text[len(opening) :]), len(opening)
    opening = opening and f"{opening.strip()} "
    if not (merged.split or any(map(str.isalpha, prose.text))):
        return None
    if not prose.text.strip():
        raise InvalidRequestError.about("{inputs} cannot be empty")
    language = merged.src_lang or model.languages.source or (task and task.source) or "en"
    frame = with_own_text(prompt, f"{opening}a")
    if not merged.split:
        longest = min(_room(model, resolved, frame, None), SENTENCE_TOKENS)
        spans = list(islice(sentences(prose, language, count, longest), 2))
        is_bare = spans == [trimmed(prose.text, 0, len(prose.text))]
        if is_bare or (len(spans) < 2 and unsplittable(merged)):
            return None  # one sentence keeps its other beams, and streams token by token
    room, by_chunk = (
        _room(model, resolved, frame, resolved.prompt.truncate),
        merged.split == "chunks",
    )
    longest = room if by_chunk else min(room, SENTENCE_TOKENS)
    spans = list(islice(sentences(prose, language, count, longest), parts + 1))
    if len(spans) > parts:
        raise InvalidRequestError.about(
            "{inputs} must have at most {most} sentences; send it in pieces", most=MOST_PARTS
        )
    if by_chunk:
        spans = list(chunks(spans, lambda span: count(prose.read(span)), room))
    prompts = [with_own_text(prompt, opening + prose.read(span)) for span in spans]
    return Document(text, start, [Span(start + a, start + b) for a, b in spans], prompts)


def _room(model: Model, resolved: Resolved, frame: Prompt, truncate: int | None) -> int:
    """The tokens that a part can have beside its output, and `frame`: a prompt of one letter."""
    limits = model.backend.limits
    most = truncate or limits.input_tokens
    if not limits.encoder:
        half = limits.context // 2
        output = half if resolved.default_limit else min(resolved.max_new_tokens, half)
        most = min(most, limits.context - output)
    around = len(encode(model, frame, replace(resolved.prompt, truncate=None))) - 1
    if (room := most - around - _JOINT_TOKENS) < 1:
        raise ContextLengthError.about(
            "a prompt of {most} tokens has no room for a part of {inputs}, since {prefix} and "
            "what else goes around it take {around}",
            most=most,
            around=around,
        )
    return room


class Joiner:
    """One document's reply, as far as its parts have come. They end in any order."""

    def __init__(self, call: Call, resolved: Resolved, place: int, document: Document) -> None:
        self._call, self._resolved, self._place, self._document = call, resolved, place, document
        # The parts' own clocks feed the metrics. This one times tokens as the caller gets them.
        self.record = JobRecord(LatencyStreamer(call.record.arrived, lambda *_: None), 0, 0)
        self._early: dict[int, Reply] = {}
        self._parts: list[PartDetails] = []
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
        reply = Reply([answer], (), resolved, None, self.record, warnings=warnings)
        return self._update([piece], reply)

    def _update(self, pieces: Sequence[Piece], whole: Reply | None) -> Update:
        if whole:
            pieces[-1].finish_reason = whole.answers[0].finish_reason
        return Update(self._place, pieces if self._call.stream else (), whole)

    def _append(self, reply: Reply) -> None:
        (answer,), text, spans = reply.answers, self._document.text, self._document.spans
        (start, end), output = spans[len(self._parts)], answer.text.strip()
        is_last = len(self._parts) + 1 == len(spans)
        _set_between(answer.pieces, self._gap_before(start), text[end:] if is_last else "")
        warnings = [warning for warning in reply.warnings if warning not in self._resolved.warnings]
        if not output:
            warnings.append("The model gave nothing for this part.")
        self._parts.append(
            PartDetails(
                start=start,
                end=end,
                source=text[start:end],
                generated_text=output,
                finish_reason=answer.finish_reason,
                warnings=warnings,
            )
        )
        self._note(reply.record)
        self._stamp(answer.pieces)

    def _gap_before(self, start: int) -> str:
        """The source's own text before a part. Chinese has none, where English needs a space."""
        if not self._parts:
            return self._document.text[self._document.start : start]
        before = self._parts[-1]
        unspaced = not before.generated_text or _UNSPACED.match(before.generated_text[-1])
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
