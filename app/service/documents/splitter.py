"""`split`: a call's texts, cut into parts that each become a prompt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ...chat import PICTURE, Conversation
from ...errors import ContextLengthError, InvalidRequestError
from ...formats import html, markdown
from ...formats import text as plain_text
from ...text.paragraphs import Prose
from ...text.segments import Passage, Segment, Span, plain, trimmed
from ...text.sentences import chunks, sentences
from ...translation.cutting import Cut, Cutter
from ...translation.glossary import Glossary
from ...translation.kept import protected
from ...translation.sentence import BOUND, Sentence
from ...validation import at_most
from ..calls import Call, Prompt
from ..model import Model
from ..prepare.checks import check_splittable, unsplittable
from ..prepare.languages import is_translation, task_words
from ..prepare.pictures import INLINE
from ..prepare.prompts import encode, own_text, with_own_text
from ..prepare.resolve import Resolved

MOST_PARTS = 50_000  # in one call
SENTENCE_TOKENS = 128  # translators are trained on few longer ones, and drop their clauses
GROWTH = 3  # a part's output may have this many times its tokens, unless a limit was given
_JOINT_TOKENS = 2  # a text may take more tokens after a prefix, or in a template, than alone
_FEW_TOKENS = 16  # for a part: most sentences have more

_CRAMPED = (
    "`truncate` leaves each part only {} tokens, so sentences and even words may have been cut "
    'apart. Raise it, or set `split` to "none" to cut the text short instead.'
)
_UNREADABLE = (
    "Words in letters that the tokenizer lacks were copied, not translated. The model may not "
    "know the text's language."
)
_Write = Callable[[Segment], str]
_PASSAGES = {"markdown": markdown.passages, "html": html.passages}


@dataclass(frozen=True, slots=True)
class DocumentPart:
    """A sentence or a chunk, or in a format with markup a passage of several sentences."""

    start: int
    end: int
    cut: Cut
    write: _Write | None  # None if it is no translation, so that the output stands as it is

    @classmethod
    def of(cls, span: Span, sentence: Sentence, write: _Write | None = None) -> "DocumentPart":
        return cls(*span, Cut([[], []], [sentence]), write)


@dataclass(frozen=True, slots=True)
class Document:
    """One text of a call, and its parts."""

    prompt: Prompt
    opening: str  # a task that each part repeats
    text: str
    start: int  # where the text begins, after that task
    parts: Sequence[DocumentPart]
    warnings: Sequence[str]

    def framed(self, text: str) -> Prompt:
        """The prompt in which the model reads one of its sentences."""
        return with_own_text(self.prompt, self.opening + text)


def in_parts(model: Model, call: Call, resolved: Resolved, prompt: Prompt) -> bool:
    """Whether a prompt is to be split. By default a translation is, or it would lose sentences."""
    return resolved.merged.in_parts or translates(model, call, resolved, prompt)


def translates(model: Model, call: Call, resolved: Resolved, prompt: Prompt) -> bool:
    """Whether a prompt is translated with all that is not prose in it kept."""
    merged = resolved.merged
    asked = bool(merged.format or merged.glossary or call.segments)
    if merged.split == "none" and not asked:
        return False
    # Without its special tokens a text has the caller's own, which its parts would lack.
    whole = call.dialect.add_special_tokens or merged.in_parts
    return (asked and merged.in_parts) or (whole and is_translation(model, merged, prompt))


def check_translations(model: Model, call: Call, resolved: Resolved) -> None:
    """Refuse the parameters that only a translation can heed, where there is none."""
    if resolved.merged.split == "chunks" and resolved.merged.format in _PASSAGES:
        raise InvalidRequestError.about('{split} cannot be "chunks" for a {format} with markup')
    # A conversation for a model that cannot chat is refused later, for that reason.
    chats = model.tokenizer.pretrained.chat_template
    prompts = [each for each in call.prompts if chats or not isinstance(each, Conversation)]
    for field in ("format", "glossary"):
        if getattr(call.parameters, field) and not all(
            translates(model, call, resolved, prompt) for prompt in prompts
        ):
            raise InvalidRequestError.about(
                "{field} is for a text to translate; give {tgt_lang}, or {split} and a {prefix} "
                "that asks for a translation",
                field,
            )


def split_documents(model: Model, call: Call, resolved: Resolved) -> list[Document | None]:
    """Each prompt's document, or None for a prompt that runs whole."""
    texts = [own_text(prompt, "split") for prompt in call.prompts]
    if model.vision and any(PICTURE in text or INLINE.search(text) for text in texts):
        raise InvalidRequestError.about("{split} cannot divide a text that has pictures")
    most = model.settings.max_document_characters
    what = "with {split}, the characters of {field}"
    at_most("inputs", sum(map(len, texts)), most, "MAX_DOCUMENT_CHARACTERS", what)
    splitter, documents = _Splitter(model, call, resolved), list[Document | None]()
    for place, prompt in enumerate(call.prompts):
        wanted = in_parts(model, call, resolved, prompt)
        documents.append(splitter.document(place) if wanted else None)
    if any(documents):
        check_splittable(resolved.merged)
    return documents


def for_prompt(
    model: Model, call: Call, resolved: Resolved, given: Prompt, tokens: int
) -> Resolved:
    """The parameters for that many tokens of `given`: all of it, or one of its parts."""
    if not in_parts(model, call, resolved, given):
        return resolved
    if translates(model, call, resolved, given) and model.alphabet.unknown is not None:
        # The unknown token has no text, so "Änderung" would lose its first letter. Another word
        # can say the same.
        masks = [*resolved.constraints.mask_tokens, model.alphabet.unknown]
        resolved = replace(resolved, constraints=replace(resolved.constraints, mask_tokens=masks))
    if not resolved.default_limit or {"max_new_tokens", "max_length"} & {*model.operator_defaults}:
        return resolved
    return replace(resolved, max_new_tokens=max(resolved.max_new_tokens, GROWTH * tokens))


class _Splitter:
    """The maker of one call's documents."""

    def __init__(self, model: Model, call: Call, resolved: Resolved) -> None:
        self._model, self._call, self._resolved = model, call, resolved
        self._merged, self._left = resolved.merged, MOST_PARTS
        self._glossary = Glossary(resolved.merged.glossary or {})

    def document(self, place: int) -> Document | None:
        model, merged, prompt = self._model, self._merged, self._call.prompts[place]
        whole, task = own_text(prompt, "split"), task_words(model, merged, prompt)
        start = len(task.words) if task and not (merged.prefix or self._call.segments) else 0
        text, opening = whole[start:], whole[:start] and f"{whole[:start].strip()} "
        by_default = not (merged.split or merged.format or self._call.segments)
        if not text.strip():
            raise InvalidRequestError.about("{inputs} cannot be empty")
        if by_default and not any(map(str.isalpha, text)) and self._is_bare(text):
            return None
        language = merged.src_lang or model.languages.source or (task and task.source) or "en"
        frame, truncate = with_own_text(prompt, f"{opening}a"), self._resolved.prompt.truncate
        if by_default and self._is_one_sentence(text, language, frame):
            return None  # which keeps its other beams, and streams token by token
        room = _room(model, self._resolved, frame, truncate)
        in_chunks = merged.split == "chunks"
        most = None if merged.split == "none" else room if in_chunks else min(room, SENTENCE_TOKENS)
        term_room = model.settings.max_document_characters
        cutter = Cutter(
            model.alphabet, self._glossary, language, self._count, most, term_room, in_chunks
        )
        parts = self._counted(self._parts(place, text, cutter))
        moved = [replace(part, start=start + part.start, end=start + part.end) for part in parts]
        warnings = [_UNREADABLE] * cutter.met_unreadable
        if truncate and room < _FEW_TOKENS and len(moved) > 1:
            warnings.append(_CRAMPED.format(room))
        return Document(prompt, opening, whole, start, moved, warnings)

    def _is_one_sentence(self, text: str, language: str, frame: Prompt) -> bool:
        longest = min(_room(self._model, self._resolved, frame, None), SENTENCE_TOKENS)
        spans = list(islice(sentences(Prose(text), language, self._count, longest), 2))
        if len(spans) < 2 and unsplittable(self._merged) and not self._merged.glossary:
            return True
        return spans == [(0, len(text))] and self._is_bare(text)

    def _is_bare(self, text: str) -> bool:
        """Whether the model can read it as it is, with nothing to keep."""
        alphabet = self._model.alphabet
        return (
            not plain_text.escaped_quotes(text)
            and protected(plain_text.inline(text), alphabet, self._glossary) == [text]
            and text.translate(alphabet.substitutes) == text
            and not BOUND.search(text)
        )

    def _parts(self, place: int, text: str, cutter: Cutter) -> Iterator[DocumentPart]:
        merged = self._merged
        if not translates(self._model, self._call, self._resolved, self._call.prompts[place]):
            for span, read in self._spans(text, cutter):
                yield DocumentPart.of(span, Sentence.verbatim(read))
        elif self._call.segments:
            whole = Passage(0, len(text), self._call.segments[place], plain)
            yield from _whole(text, [whole], cutter)
        elif merged.format in _PASSAGES:
            yield from _whole(text, _PASSAGES[merged.format](text), cutter)
        elif cutter.most:
            for passage in plain_text.passages(text):
                cut, at = cutter.cut(passage.segment), passage.start
                for (start, end), sentence in zip(cut.spans(), cut.sentences, strict=True):
                    yield DocumentPart.of(Span(at + start, at + end), sentence, passage.write)
        else:
            yield from _whole(text, [plain_text.whole(text)], cutter)

    def _spans(self, text: str, cutter: Cutter) -> Iterator[tuple[Span, str]]:
        """What `split` names in a text that is no translation, each as the model should read it."""
        if (most := cutter.most) is None:
            yield trimmed(text, 0, len(text)), text.strip()
            return
        prose = Prose(text)
        spans = sentences(prose, cutter.language, self._count, most)
        if cutter.in_chunks:
            listed = list(islice(spans, self._left + 1))
            _check_count(self._left - len(listed))
            spans = chunks(listed, lambda span: self._count(prose.read(span)), most)
        yield from ((span, prose.read(span)) for span in spans)

    def _counted(self, parts: Iterable[DocumentPart]) -> Iterator[DocumentPart]:
        for part in parts:
            self._left -= len(part.cut.sentences)
            _check_count(self._left)
            yield part

    def _count(self, text: str) -> int:
        return len(self._model.tokenizer.encode(text, add_special_tokens=False))


def _whole(text: str, passages: Iterable[Passage], cutter: Cutter) -> Iterator[DocumentPart]:
    """A part for each passage that has prose. Its format must write it all at once.

    A passage may have spaces at its ends. Those lie between the parts, and are copied from there.
    """
    for passage in passages:
        if (cut := cutter.cut(passage.segment)).sentences:
            yield DocumentPart(*trimmed(text, passage.start, passage.end), cut, passage.write)


def _check_count(left: int) -> None:
    if left < 0:
        raise InvalidRequestError.about(
            "{inputs} must have at most {most} sentences; send it in pieces", most=MOST_PARTS
        )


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
            "{prefix} and the template take {around} of the prompt's {most} tokens, which leaves "
            "no room for a part of {inputs}",
            "inputs",
            most=most,
            around=around,
        ).advising("shorten {prefix}", "raise {truncate}" if truncate else "raise MAX_INPUT_TOKENS")
    return room
