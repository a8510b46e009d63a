"""`split`: a call's texts, cut into parts that each become a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ..errors import ContextLengthError, InvalidRequestError
from ..text.paragraphs import Span, Unwrapped, trimmed
from ..text.sentences import chunks, sentences
from .calls import Call, Prompt
from .checks import at_most
from .model import Model
from .prompts import encode, own_text, with_own_text
from .resolve import Resolved

MOST_PARTS = 50_000  # in one call
SENTENCE_TOKENS = 128  # translators are trained on few longer ones, and drop their clauses
GROWTH = 3  # a part's output may have this many times its tokens, unless a limit was given
_JOINT_TOKENS = 2  # a text may take more tokens after a prefix, or in a template, than alone


@dataclass(frozen=True, slots=True)
class Document:
    """One text of a call, and where its parts are."""

    text: str
    spans: Sequence[Span]
    prompts: Sequence[Prompt]  # one for each span


def split_documents(model: Model, call: Call, resolved: Resolved) -> list[Document]:
    texts = [own_text(prompt, "split") for prompt in call.prompts]
    most = model.settings.max_document_characters
    what = "with {split}, the characters of {field}"
    at_most("inputs", sum(map(len, texts)), most, "MAX_DOCUMENT_CHARACTERS", what)
    documents, parts = [], 0
    for prompt, text in zip(call.prompts, texts, strict=True):
        documents.append(document := _split(model, resolved, prompt, text, MOST_PARTS - parts))
        parts += len(document.spans)
    return documents


def for_part(model: Model, resolved: Resolved, tokens: int) -> Resolved:
    """The parameters for a part of that many tokens, whose output a default limit must not cut."""
    if not resolved.default_limit or {"max_new_tokens", "max_length"} & {*model.operator_defaults}:
        return resolved
    return replace(resolved, max_new_tokens=max(resolved.max_new_tokens, GROWTH * tokens))


def _split(model: Model, resolved: Resolved, prompt: Prompt, text: str, parts: int) -> Document:
    def count(part: str) -> int:
        return len(model.tokenizer.encode(part, add_special_tokens=False))

    if not text.strip():
        raise InvalidRequestError.about("{inputs} cannot be empty")
    room, by_sentence = _room(model, resolved, prompt), resolved.merged.split == "sentences"
    language = resolved.merged.src_lang or model.languages.source or "en"
    longest = min(room, SENTENCE_TOKENS) if by_sentence else room
    spans = list(islice(sentences(text, language, count, longest), parts + 1))
    if len(spans) > parts:
        raise InvalidRequestError.about(
            "{inputs} must have at most {most} sentences; send it in pieces", most=MOST_PARTS
        )
    if not spans:  # a text without words is still answered
        spans = [trimmed(text, 0, len(text))]
    read = Unwrapped(text).read
    if not by_sentence:
        spans = list(chunks(spans, lambda span: count(read(span)), room))
    return Document(text, spans, [with_own_text(prompt, read(span)) for span in spans])


def _room(model: Model, resolved: Resolved, prompt: Prompt) -> int:
    """The tokens that a part can have, beside its prefix, its template and its output."""
    limits = model.backend.limits
    most = resolved.prompt.truncate or limits.input_tokens
    if not limits.encoder:
        half = limits.context // 2
        output = half if resolved.default_limit else min(resolved.max_new_tokens, half)
        most = min(most, limits.context - output)
    frame = len(encode(model, with_own_text(prompt, "a"), replace(resolved.prompt, truncate=None)))
    if (room := most - (frame - 1) - _JOINT_TOKENS) < 1:
        raise ContextLengthError.about(
            "a prompt of {most} tokens has no room for a part of {inputs}, since {prefix} and "
            "what else goes around it take {frame}",
            most=most,
            frame=frame - 1,
        )
    return room
