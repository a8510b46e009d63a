"""Structured output: llguidance says which tokens keep a reply inside its grammar."""

from __future__ import annotations

import json
import threading
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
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
    """The matcher that all rows of a job share. It is wound to each, and keeps what it learns."""

    grammar: CompiledGrammar
    ends: list[int]
    matcher: LLMatcher | None = None  # copied when the job first needs it
    consumed: tuple[int, ...] = ()

    def allowed_after(self, tokens: tuple[int, ...]) -> NDArray[np.bool_]:
        matcher = self.matcher = self.matcher or self.grammar.copy()
        shared = _shared_length(tokens, self.consumed)
        if shared < len(self.consumed):
            matcher.rollback(len(self.consumed) - shared)
        matcher.consume_tokens(list(tokens[shared:]))
        self.consumed = tokens
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise refusal(matcher.get_error())
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self.grammar.own_end] = False
        allowed[self.ends] = matcher.is_accepting()
        return allowed[: self.grammar.vocabulary]


def _shared_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    """The length of the common start, by bisection, since comparing slices runs at C's speed."""
    if one[: len(other)] == other:
        return len(other)
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


@dataclass(slots=True)
class GrammarState:
    """A row's place in a grammar: the engine's `Grammar`."""

    parser: _Parser
    tokens: tuple[int, ...] = ()
    mask: NDArray[np.bool_] | None = None

    def allowed(self) -> NDArray[np.bool_]:
        if self.mask is None:
            self.mask = self.parser.allowed_after(self.tokens)
        return self.mask

    def after(self, token: int) -> GrammarState:
        return GrammarState(self.parser, (*self.tokens, token))


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    """A grammar at its start. It is only ever copied, so any number of jobs can use it."""

    matcher: LLMatcher
    own_end: int  # the end token that llguidance knows, which a request need not have
    vocabulary: int

    def copy(self) -> LLMatcher:
        return self.matcher.deep_copy()

    def start(self, ends: Collection[int]) -> GrammarState:
        """The first state of one job."""
        return GrammarState(_Parser(self, sorted(ends)))


class GrammarCompiler:
    """The compiler for one tokenizer. Its first grammar takes a second more, to index that."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def compile(self, source: str) -> CompiledGrammar:
        """Compile a source that has passed `grammar_trial`. Any other might end the process."""
        index = self._indexed()
        matcher = LLMatcher(index, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # whatever is wrong with the grammar shows now
        if matcher.is_error():
            raise refusal(matcher.get_error())
        return CompiledGrammar(matcher, index.eos_token, self._vocabulary)

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._index is None:
                pretrained = self._tokenizer.pretrained
                size = max(self._vocabulary, self._tokenizer.size)
                try:
                    text = pretrained.backend_tokenizer.to_str()
                    self._index = LLTokenizer(text, size, pretrained.eos_token_id)
                except (AttributeError, ValueError) as error:
                    raise refusal("llguidance cannot read this model's tokenizer") from error
            return self._index


def grammar_source(kind: str, value: Any) -> str:
    """A request's schema or regular expression as llguidance's source. This compiles nothing."""
    size = len(value if isinstance(value, str) else json.dumps(value))
    if size > MOST_CHARACTERS:
        raise refusal(f"it must have at most {MOST_CHARACTERS} characters, got {size}")
    if kind == "regex":
        if not isinstance(value, str):
            raise refusal("a regex must be a string")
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
        raise refusal(str(error)) from error


def refusal(reason: str) -> InvalidRequestError:
    reason = " ".join(reason.split())[:300]
    return InvalidRequestError.about("{grammar} cannot be used: {reason}", reason=reason)
