"""The grammar compiler: llguidance says which tokens keep a reply inside its grammar."""

from __future__ import annotations

import json
import re
import threading
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ..errors import InvalidRequestError
from ..text.tokenizer import Tokenizer
from .lark import Lark
from .schemas import Schema, check_pattern, enforceable
from .shapes import outline
from .values import Notation, Values, json_grammar

MOST_CHARACTERS = 200_000
# The default fuel holds one mask to some milliseconds, so that no grammar can stall a step.
# A row has an item for each key that can come next, in each object of a union.
_LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
_PATIENCE = 0.002  # seconds that a mask waits for its grammar to be compiled again


@dataclass(slots=True)
class _Parser:
    """The matcher that all rows of a job share. It is wound to each, and keeps what it learns."""

    grammar: CompiledGrammar
    ends: list[int]
    matcher: LLMatcher | None = None  # copied when the job first needs it
    origin: Future[LLMatcher] | None = None  # of that copy
    consumed: tuple[int, ...] = ()
    has_retried: bool = False

    def allowed_after(self, tokens: tuple[int, ...]) -> NDArray[np.bool_]:
        matcher = self._sound_matcher()
        shared = _shared_length(tokens, self.consumed)
        if shared < len(self.consumed):
            matcher.rollback(len(self.consumed) - shared)
            shared = self._replace_kept_mask(matcher, shared)
        matcher.consume_tokens([self.grammar.prelude, *tokens][shared + 1 :])
        self.consumed = tokens
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():  # for good, though these tokens may have been only a draft
            self.matcher = None
            if "lexer error" in matcher.get_error():  # all copies share one lexer
                self.grammar.matcher = self.grammar.compile_again()
                if not self.has_retried:  # it may be earlier jobs that have filled that lexer
                    self.has_retried = True
                    return self.allowed_after(tokens)
        _check(matcher, self.grammar.field)
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self.grammar.own_end] = False
        allowed[self.ends] = matcher.is_accepting()
        return allowed[: self.grammar.vocabulary]

    def _sound_matcher(self) -> LLMatcher:
        origin = self.grammar.matcher
        if not self.matcher or self.origin is not origin:
            if not wait([origin], _PATIENCE).done:
                raise TimeoutError("the grammar is being compiled again")
            self.matcher, self.origin, self.consumed = origin.result().deep_copy(), origin, ()
        return self.matcher

    def _replace_kept_mask(self, matcher: LLMatcher, length: int) -> int:
        """Have the matcher forget another row's mask, and return how many tokens it then holds.

        llguidance gives its last mask again after as many lexemes, even if those have been rolled
        back. It keeps a mask only where no text is forced, as is so before the prelude at -1.
        """
        while length >= 0 and self.grammar.forces and matcher.compute_ff_bytes():
            matcher.rollback(1)
            length -= 1
        matcher.compute_bitmask()
        return length


def _shared_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    """The length of the common start, by bisection, since comparing slices runs at C's speed."""
    if one[: len(other)] == other:
        return len(other)
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


@dataclass(eq=False)
class GrammarState:
    """A row's place in a grammar: the engine's `Grammar`."""

    parser: _Parser
    exempt: int = 0  # next tokens that are no part of the text, such as a forced language code
    tokens: tuple[int, ...] = ()
    mask: NDArray[np.bool_] | None = None
    # So that a draft's masks are computed once. Weak, or the first state would keep every mask.
    following: WeakValueDictionary[int, GrammarState] = field(default_factory=WeakValueDictionary)

    def allowed(self) -> NDArray[np.bool_]:
        if self.exempt:
            return np.ones(self.parser.grammar.vocabulary, np.bool_)
        if self.mask is None:
            self.mask = self.parser.allowed_after(self.tokens)
        return self.mask

    def after(self, token: int) -> GrammarState:
        if self.exempt:
            return GrammarState(self.parser, self.exempt - 1)
        if not (state := self.following.get(token)):
            state = self.following[token] = GrammarState(self.parser, 0, (*self.tokens, token))
        return state


@dataclass(slots=True)
class CompiledGrammar:
    """A grammar at its start. It is only ever copied, so any number of jobs can use it."""

    matcher: Future[LLMatcher]
    compile_again: Callable[[], Future[LLMatcher]]  # on another thread
    own_end: int  # the end token that llguidance knows, which a request need not have
    prelude: int  # a token that the matcher has taken before the text
    forces: bool  # where only one text can follow, only its usual tokens can
    vocabulary: int
    unenforced: Sequence[str]
    field: str

    def start(self, ends: Collection[int], exempt: int = 0) -> GrammarState:
        """The first state of one job."""
        return GrammarState(_Parser(self, sorted(ends)), exempt)


class GrammarCompiler:
    """The compiler for one tokenizer. Its first grammar takes a second more, to index that."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._lock, self._repairs = threading.Lock(), ThreadPoolExecutor(1, "grammar-repair")
        self._index: tuple[LLTokenizer, bool] | None = None

    def compile(self, source: GrammarSource, drops_space: bool) -> CompiledGrammar:
        """Compile a source that has passed `trial`. Any other might end the process.

        `drops_space` is for an output whose first space is not shown, as with SentencePiece.
        """
        index, canonical = self._indexed()
        text = source.text
        # Where only one text can follow, llguidance allows only its usual tokens. That fails for
        # the text of a marker, whose usual token is no text.
        bare = text.replace("\\", "")
        canonical &= not any(json.dumps(m)[1:-1].replace("\\", "") in bare for m in self.markers)
        # JSON starts with no space of its own, so it reads the same with one or without.
        space = "" if not drops_space else '" "?' if source.is_json else '" "'
        options = json.dumps({"no_forcing": not canonical})
        outer = {"lark_grammar": f"%llguidance {options}\nstart: <[*]> {space} @body"}
        inner, *others = json.loads(text)["grammars"]
        text = json.dumps({"grammars": [outer, inner | {"name": "body"}, *others]})
        end, prelude = index.eos_token, int(index.eos_token == 0)

        def build() -> LLMatcher:
            matcher = LLMatcher(index, text, log_level=0, limits=_LIMITS)
            matcher.consume_token(prelude)
            matcher.compute_bitmask()  # whatever is wrong with the grammar shows now
            _check(matcher, source.field)
            return matcher

        first: Future[LLMatcher] = Future()
        first.set_result(build())
        notes = [*source.unenforced, *map(_plainly, first.result().get_grammar_warnings())]
        again = partial(self._repairs.submit, build)
        return CompiledGrammar(
            first, again, end, prelude, canonical, self._vocabulary, notes, source.field
        )

    @cached_property
    def markers(self) -> dict[str, int]:
        """The tokens that are not text, which a grammar names by id."""
        tokenizer = self._tokenizer
        added = {token: text for text, token in tokenizer.pretrained.get_added_vocab().items()}
        texts = {added.get(each) or tokenizer.token_text(each): each for each in tokenizer.special}
        return {text: token for text, token in texts.items() if text}

    def _indexed(self) -> tuple[LLTokenizer, bool]:
        """The vocabulary's index, and whether it also knows how text is tokenized."""
        with self._lock:
            if self._index is None:
                tokenizer, size = self._tokenizer, max(self._vocabulary, self._tokenizer.size)
                end = tokenizer.pretrained.eos_token_id
                end = min(tokenizer.special, default=size) if end is None else end
                self._index = _index(tokenizer, size, end)
            return self._index


def _index(tokenizer: Tokenizer, size: int, end: int) -> tuple[LLTokenizer, bool]:
    try:
        own = LLTokenizer(tokenizer.pretrained.backend_tokenizer.to_str(), size, end, slices=[])
    except (AttributeError, ValueError):  # it reads only BPE that can spell any byte
        texts = [tokenizer.token_bytes(token) for token in range(max(size, end + 1))]
        return LLTokenizer(TokenizerWrapper(_Spellings(texts, end, None))), False
    # llguidance takes any added token in angle brackets for a marker, such as Gemma's `<b>`.
    added = {*tokenizer.pretrained.get_added_vocab().values(), *tokenizer.special}
    texts = [
        tokenizer.token_bytes(token) if token in added else own.decode_bytes([token])
        for token in range(size)
    ]
    return LLTokenizer(TokenizerWrapper(_Spellings(texts, end, own))), True


class _Spellings:
    """A vocabulary for llguidance, from the bytes of each token. A marker has none."""

    def __init__(self, texts: Sequence[bytes], end: int, encoder: LLTokenizer | None) -> None:
        self.eos_token_id, self.bos_token_id, self._encoder = end, None, encoder
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        # With llguidance's mark for what is not text.
        self.tokens = [text or b"\xff[%d]" % token for token, text in enumerate(texts)]

    def __call__(self, text: bytes) -> list[int]:
        return self._encoder.tokenize_bytes(text) if self._encoder else []


@dataclass(frozen=True, slots=True)
class GrammarSource:
    """A grammar in llguidance's form, not yet compiled."""

    text: str
    is_json: bool
    unenforced: tuple[str, ...] = ()
    field: str = "grammar"  # of the request, to blame in errors


def grammar_source(kind: str, value: Any) -> GrammarSource:
    check_size(value)
    with refusing_bad_schemas():
        if kind != "regex":
            return _json_source(*enforceable(schema_in(kind, value)))
        if not isinstance(value, str):
            raise refusal("a regex must be a string")
        check_pattern(value)
        return GrammarSource(LLMatcher.grammar_from_regex(value), is_json=False)


def schema_in(kind: str, value: Any) -> Schema:
    """A JSON grammar's schema, out of its string or its wrapper."""
    schema = json.loads(value) if isinstance(value, str) else value
    if kind == "json_schema" and isinstance(schema, dict):
        schema = schema.get("schema", schema)
    if not isinstance(schema, dict):
        raise ValueError("a JSON Schema must be an object")
    return schema


def _json_source(schema: Schema, notes: Sequence[str]) -> GrammarSource:
    """Required keys keep their order, which people use to put the reasoning before the answer."""
    found = None if "x-guidance" in schema else outline(schema)  # those are llguidance's options
    if not (found and found.has_optional_keys):  # llguidance's one order loses nothing
        return GrammarSource(json_grammar(schema, Notation()), True, tuple(notes))
    lark = Lark({})
    text = lark.text([Values(lark, Notation(), in_order=True).of(found.shape)])
    return GrammarSource(text, True, (*notes, *found.unenforced))


def check_size(value: Any, field: str = "grammar") -> None:
    size = len(value if isinstance(value, str) else json.dumps(value))
    if size > MOST_CHARACTERS:
        raise refusal(f"it must have at most {MOST_CHARACTERS} characters, got {size}", field)


@contextmanager
def refusing_bad_schemas(field: str = "grammar") -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise refusal("it is nested too deeply; simplify it", field) from error
    except (TypeError, AttributeError) as error:
        raise refusal(f"a keyword has a value of the wrong type ({error})", field) from error
    except ValueError as error:
        raise refusal(str(error), field) from error


def refusal(reason: str, field: str = "grammar") -> InvalidRequestError:
    reason = " ".join(reason.removesuffix("<non-verbose/>").split())[:300]
    return InvalidRequestError.about("{field} cannot be used: {reason}", field, reason=reason)


def _check(matcher: LLMatcher, field: str) -> None:
    if "NoExtensionBias" in matcher.get_error():
        reason = "this model's vocabulary has no token for the character that must come next"
        raise refusal(f"{reason}; T5's, for one, lacks the `{{` of every JSON object", field)
    if matcher.is_error():
        # Without the place in the grammar's text and the lines around it, which no caller wrote.
        place = r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n *\d+ \| .*"
        raise refusal(re.sub(place, "", matcher.get_error(), flags=re.S), field)


def _plainly(warning: str) -> str:
    """One of llguidance's warnings, as the name of what it leaves out."""
    warning = re.sub(r" \(\d+ times\)$", "", warning)
    if keys := re.fullmatch(r"Unimplemented keys: (.*)", warning):
        return ", ".join(re.findall(r"\w+", keys[1]))
    if warning.startswith("oneOf"):
        return "that only one of oneOf fits"
    return warning.replace("Unknown format: ", "the format ")[:120]
