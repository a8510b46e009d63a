"""Structured output: llguidance says which tokens keep a reply inside its grammar."""

from __future__ import annotations

import json
import threading
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ..errors import InvalidRequestError
from .tokenizer import Tokenizer

MOST_CHARACTERS = 200_000
# The default fuel holds one mask to some milliseconds, so that no grammar can stall a step.
_LIMITS = LLParserLimits(verbose_errors=False)


@dataclass(slots=True)
class _Parser:
    """The matcher that all rows of a job share. Winding it to each row beats copying it."""

    matcher: LLMatcher
    vocabulary: LLTokenizer
    size: int
    ends: list[int]
    consumed: tuple[int, ...] = ()

    def allowed_after(self, tokens: tuple[int, ...]) -> NDArray[np.bool_]:
        matcher, consumed = self.matcher, self.consumed
        shared = min(len(tokens), len(consumed))
        while tokens[:shared] != consumed[:shared]:
            shared -= 1
        if shared < len(consumed):
            matcher.rollback(len(consumed) - shared)
        matcher.consume_tokens(list(tokens[shared:]))
        self.consumed = tokens
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self.vocabulary.eos_token] = False
        allowed[self.ends] = matcher.is_accepting()
        return allowed[: self.size]


@dataclass(frozen=True, slots=True)
class GrammarState:
    """A row's place in a grammar: the engine's `Grammar`."""

    parser: _Parser
    tokens: tuple[int, ...] = ()

    def allowed(self) -> NDArray[np.bool_]:
        return self.parser.allowed_after(self.tokens)

    def after(self, token: int) -> GrammarState:
        return GrammarState(self.parser, (*self.tokens, token))

    def for_another_job(self) -> GrammarState:
        return GrammarState(replace(self.parser, matcher=self.parser.matcher.deep_copy()))


class Grammars:
    """The grammar compiler. The first grammar takes a second more, to index the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(
        self, kind: str, value: str | dict[str, Any], ends: Collection[int]
    ) -> GrammarState:
        if not ends:
            raise InvalidRequestError.about("{grammar} needs an end token; drop {ignore_eos}")
        size = len(value if isinstance(value, str) else json.dumps(value))
        if size > MOST_CHARACTERS:
            raise _refusal(f"it must have at most {MOST_CHARACTERS} characters, got {size}")
        source, vocabulary = _source(kind, value), self._indexed()
        matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        start = GrammarState(_Parser(matcher, vocabulary, self._size, sorted(ends)))
        start.allowed()  # whatever is wrong with the grammar shows now
        return start

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                tokenizer, size = self._tokenizer.pretrained, max(self._size, self._tokenizer.size)
                try:
                    text = tokenizer.backend_tokenizer.to_str()
                    self._vocabulary = LLTokenizer(text, size, tokenizer.eos_token_id)
                except (AttributeError, ValueError) as error:
                    raise _refusal("llguidance cannot read this model's tokenizer") from error
            return self._vocabulary


def _source(kind: str, value: Any) -> str:
    if kind == "regex":
        if not isinstance(value, str):
            raise _refusal("a regex must be a string")
        return LLMatcher.grammar_from_regex(value)
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if kind == "json_schema" and isinstance(schema, dict):
            schema = schema.get("schema", schema)
        if not isinstance(schema, dict):
            raise ValueError("a JSON Schema must be an object")
        # Given the freedom, small models write white space until their tokens run out.
        return LLMatcher.grammar_from_json_schema(
            schema, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        )
    except (ValueError, RecursionError) as error:
        raise _refusal(str(error)) from error


def _refusal(reason: str) -> InvalidRequestError:
    reason = " ".join(reason.split())[:300]
    return InvalidRequestError.about("{grammar} cannot be used: {reason}", reason=reason)
