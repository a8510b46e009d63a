"""Tokenizing and detokenizing for their own sake, for callers who count or build token ids."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from ..chat import Conversation
from ..text.tokenizer import unescaped
from ..validation import at_most, check_ids
from .model import Model
from .parameters import Parameters
from .prepare.languages import direction, require_source, with_defaults
from .prepare.prompts import prompt_text
from .prepare.resolve import prompt_options

MOST_CHARACTERS = 1_000_000
MOST_TOKENS = 300_000  # more than that many characters of English make
MOST_DECODED = 16_000_000  # characters
_SLICE = 1 << 15


class TokenSpan(TypedDict):
    """One token, and where it lies in the text."""

    id: Annotated[int, Field(description="Its place in the vocabulary.")]
    text: Annotated[str, Field(description="Its slice of the text; empty if it was added.")]
    start: Annotated[int, Field(description="Offset in UTF-8 bytes.")]
    stop: Annotated[int, Field(description="Offset in UTF-8 bytes.")]


def token_spans(
    model: Model, prompt: str | Conversation, parameters: Parameters
) -> tuple[str, list[TokenSpan]]:
    """The text that the model would read, and its tokens. Nothing is truncated."""
    merged = with_defaults(model, parameters)
    require_source(model, merged)
    whole = prompt_text(model, prompt, prompt_options(model, merged, direction(model, merged)))
    text = whole.text
    at_most("inputs", len(text), MOST_CHARACTERS, what="the number of characters to tokenize")
    if len(text.encode()) > MOST_TOKENS:  # counting in slices takes little memory, and ends early
        slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
        for count in accumulate(len(model.tokenizer.encode(each, False)) for each in slices):
            at_most("inputs", count, MOST_TOKENS, what="the number of tokens to list")
    shown = unescaped(text)
    offsets = array("I", accumulate((len(character.encode()) for character in shown), initial=0))
    spans = [(token, 0, 0) for token in whole.before] + model.tokenizer.encode_with_spans(text)
    spans += [(token, 0, 0) for token in whole.after]
    return shown, [
        {"id": token, "text": shown[start:end], "start": offsets[start], "stop": offsets[end]}
        for token, start, end in spans
    ]


def decode(model: Model, ids: Sequence[int], skip_special_tokens: bool) -> str:
    tokenizer = model.tokenizer
    check_ids("ids", ids, max(model.backend.limits.vocabulary, tokenizer.size))
    length = sum(count * len(tokenizer.token_text(token)) for token, count in Counter(ids).items())
    at_most("ids", length, MOST_DECODED, what="the number of characters that {field} stand for")
    skipped = tokenizer.special if skip_special_tokens else frozenset()
    return tokenizer.decode([token for token in ids if token not in skipped])
