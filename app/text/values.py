"""The grammar of the values of a shape, in JSON or in another notation that chat templates use."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from llguidance import LLMatcher

from .lark import ANY_BYTES, NOTHING, Lark, first_tag, lacking, quoted
from .members import Member, Members, Punctuation, members_rule
from .schemas import Schema
from .shapes import Array, Object, Shape
from .strings import ANY_STRING, Strings, matching

# Given the freedom, small models write white space until their tokens run out.
GAP = r"(?:\x20|\n{1,2}\x20{0,32})?"
NOT_IN_BARE_KEY = r"""\x00-\x1f<>"'=:,(){}\\"""
BARE_KEY = rf"[^ \]{NOT_IN_BARE_KEY}][^{NOT_IN_BARE_KEY}]*"  # which can stand without quotes
_NO_ESCAPES = r"""/[^"\\\x00-\x1f]*/"""
# With no escape for ASCII, so that a declared key cannot be passed off as another.
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u(00[89a-f]H|0[1-9a-f]HH|[1-9a-f]HHH))*/'.replace(
    "H", "[0-9a-f]"
)


@dataclass(frozen=True, slots=True)
class Notation:
    """The spellings of values that are taken. JSON's are always among them."""

    loose: bool = False  # white space may vary, and any character may be escaped
    python: bool = False  # None, True and 'text'
    quote: str = ""  # a tag around strings, within which nothing is escaped; keys are then bare
    sorts: bool = False  # keys are written in alphabetical order


def _json_options(notation: Notation) -> Schema:
    """The options for what llguidance compiles by itself."""
    space = " ?" if notation.loose else " "
    options = {"whitespace_flexible": False, "coerce_one_of": True}
    options |= {"json_allow_general_unicode_escapes": True} if notation.loose else {}
    return options | {"item_separator": f",{space}", "key_separator": f":{space}"}


def json_grammar(schema: Schema, notation: Notation, strict: bool = False) -> str:
    """llguidance's own grammar. Unless `strict`, what it cannot enforce becomes a warning."""
    options: Any = _json_options(notation) | {"lenient": not strict}
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), options)


class Values:
    """The writer of shapes into one grammar. Each method returns an expression.

    For `in_order`, see `members_rule`.
    """

    def __init__(self, lark: Lark, notation: Notation, in_order: bool = False) -> None:
        self._lark, self._notation, self._in_order = lark, notation, in_order
        self._options = _json_options(notation)
        self._rules: dict[Shape, str] = {}
        gap = GAP if notation.loose else ""
        self._comma = lark.lexeme(f"/,{gap}/" if gap else '", "')
        self._colon = lark.lexeme("/: ?/" if gap else '": "')
        self._opening = {each: lark.lexeme(rf"/\{each}{gap}/") for each in "[{"}
        self._closing = {each: lark.lexeme(rf"/{gap}\{each}/") for each in "]}"}

    def of(self, shape: Shape) -> str:
        if shape not in self._rules:
            if not (shape.arrays or shape.objects):  # most are like another
                return self._rules.setdefault(shape, self._lark.rule(self._scalars(shape)))
            name = self._rules[shape] = self._lark.reserve()
            nested = [*map(self._array, shape.arrays), *map(self._object, shape.objects)]
            self._lark.define(name, [*self._scalars(shape), *nested])
        return self._rules[shape]

    def members(
        self,
        form: Object,
        marks: Punctuation,
        key: Callable[[str], str],
        other_keys: Callable[[Sequence[str]], list[str]],
        value: Callable[[Shape], str],
    ) -> str:
        """An object's members. `other_keys` gives the keys that keep some rules and are new."""
        keys = sorted(form.declared, key=str.lower) if self._notation.sorts else form.declared
        declared = [
            Member(f"{key(name)} {value(shape)}", name in form.required)
            for name in keys
            if (shape := form.declared[name])
        ]
        others = []
        for own, shape in [*form.patterned.items(), (None, form.other)]:
            if shape:
                rules = [("" if each == own else "~") + matching(each) for each in form.patterned]
                others += [f"{each} {value(shape)}" for each in other_keys(rules)]
        members = Members(declared, others, form.least, form.most)
        return members_rule(self._lark, members, marks, self._in_order)

    def raw(self, strings: Sequence[Strings], closing: str, unlike: str = "") -> str:
        """A string as it is, and the delimiter that ends it. It does not start with `unlike`."""
        if ANY_STRING in strings:
            return self._lark.text_through(closing.lstrip())
        rules = [f"({' | '.join(each.expression for each in strings)})"]
        rules.append(lacking(quoted(first_tag(closing.lstrip()))))
        rules += [f"~(/{unlike}/ {ANY_BYTES})"] if unlike else []
        return self._lark.followed(" & ".join(rules), closing)

    def _scalars(self, shape: Shape) -> list[str]:
        words = [json.dumps(each) for each in shape.words]
        words += [repr(each) for each in shape.words if self._notation.python]
        choices = [quoted(each) for each in words]
        if schemas := [*shape.numbers, *(each.schema for each in shape.strings)]:
            whole = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
            choices.append(f"%json {json.dumps(whole | {'x-guidance': self._options})}")
        if shape.strings and (quote := self._notation.quote):
            choices.append(f"{self._lark.literal(quote)} {self.raw(shape.strings, quote)}")
        return choices + [each for strings in shape.strings for each in self._quoted(strings)]

    def _quoted(self, strings: Strings) -> list[str]:
        """The spellings of strings in quotes that llguidance's JSON lacks."""
        if strings.is_plain_list:
            others = [each for text in strings.choices for each in self._spellings(text)[1:]]
            return [self._lark.lexeme(" | ".join(map(quoted, others)))] if others else []
        if not self._notation.python:
            return []
        if strings == ANY_STRING:
            return [rf"/{quote}([^{quote}\\]|\\(?s:.))*{quote}/" for quote in "'\""]
        if strings == Strings((), strings.least, strings.most):
            return [rf"/'([^'\\]|\\[\\'nrt]){strings.repeats}'/"]
        return [self._lark.lexeme(rf""""'" ({strings.expression} & /[^'\\]*/) "'" """)]

    def _spellings(self, text: str) -> list[str]:
        """A string in quotes, in JSON's usual way first."""
        others = [json.dumps(text)] * self._notation.loose + [repr(text)] * self._notation.python
        return list(dict.fromkeys([json.dumps(text, ensure_ascii=False), *others]))

    def _array(self, form: Array) -> str:
        items = [self.of(each) for each in form.first or filter(None, [form.rest])][: form.most]
        tail = ""  # what can follow an item, built from the last
        if form.rest and len(items) != form.most:
            most = "" if form.most is None else form.most - len(items)
            least = max(form.least - len(items), 0)
            tail = f"({self._comma} {self.of(form.rest)}){{{least},{most}}}"
        for place, item in reversed([*enumerate(items)]):
            written = f"{self._comma if place else ''} {item} {tail}"
            tail = self._lark.rule([written, *[NOTHING] * (place >= form.least)])
        return f"{self._opening['[']} {tail} {self._closing[']']}"

    def _object(self, form: Object) -> str:
        marks = Punctuation("", self._comma, self._closing["}"])
        other_keys = partial(self._other_keys, list(form.declared))
        return f"{self._opening['{']} {self.members(form, marks, self._key, other_keys, self.of)}"

    def _key(self, key: str) -> str:
        spellings = self._spellings(key)
        spellings += [key] if self._notation.quote and is_bare_key(key) else []
        either = " | ".join(map(quoted, spellings))
        return f"{self._lark.lexeme(either) if spellings[1:] else either} {self._colon}"

    def _other_keys(self, declared: Sequence[str], rules: Sequence[str]) -> list[str]:
        # A pattern is about a key's own characters, so those cannot be escaped.
        forms = {'"': _NO_ESCAPES if rules else _JSON_KEY}
        forms |= {"'": r"/[^'\\\x00-\x1f]*/"} if self._notation.python else {}
        forms |= {"": f"/{BARE_KEY}/"} if self._notation.quote else {}
        taken = {json.dumps(k, ensure_ascii=only)[1:-1] for k in declared for only in (True, False)}
        rules = [*rules, *none_of(sorted({*taken, *declared}))]
        keys = (
            f"{quoted(quote)} ({' & '.join([characters, *rules])}) {quoted(quote)}"
            for quote, characters in forms.items()
        )
        return [f"{self._lark.lexeme(each)} {self._colon}" for each in keys]


def none_of(texts: Sequence[str]) -> list[str]:
    return [f"~({' | '.join(map(quoted, texts))})"] if texts else []


def is_bare_key(key: str) -> bool:
    return re.fullmatch(BARE_KEY, key) is not None
