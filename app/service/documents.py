"""`split`: a call's texts, cut into parts that each become a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ..errors import ContextLengthError, InvalidRequestError
from ..text.paragraphs import Prose, Span, trimmed
from ..text.sentences import chunks, sentences
from .calls import Call, Prompt
from .checks import at_most, check_splittable, unsplittable
from .model import Model
from .prompts import encode, own_text, with_own_text
from .resolve import Resolved
from .translation import is_translation, task_of

MOST_PARTS = 50_000  # in one call
SENTENCE_TOKENS = 128  # translators are trained on few longer ones, and drop their clauses
GROWTH = 3  # a part's output may have this many times its tokens, unless a limit was given
_JOINT_TOKENS = 2  # a text may take more tokens after a prefix, or in a template, than alone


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
