"""The grammar of the values of a shape, in JSON or in another notation that chat templates use.

An object's members may come in any order, each at most once. A rule of llguidance's can take a
parameter of 64 bits, and is expanded only for the values that an output leads to. Here the
parameter holds which members have been written: as a rule, a bit for each key.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from llguidance import LLMatcher

from .lark import ANY_BYTES, NOTHING, Lark, first_tag, lacking, quoted
from .schemas import Schema
from .shapes import Array, Object, Shape
from .strings import ANY_STRING, Strings, matching

_BITS = 64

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
class Member:
    """A declared key and its value."""

    expression: str
    required: bool


@dataclass(frozen=True, slots=True)
class Members:
    """What one object can hold."""

    declared: Sequence[Member]
    others: Sequence[str]  # expressions that stand for many keys, and so can come many times
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Punctuation:
    """The expressions before an object's first member, between two, and at its end."""

    first: str
    separator: str
    end: str


@dataclass(frozen=True, slots=True)
class _Field:
    """Some neighbouring bits of the parameter."""

    start: int
    end: int

    def __bool__(self) -> bool:
        return self.end > self.start

    def __str__(self) -> str:
        return f"[{self.start}:{self.end}]"


class _Parameter:
    """The bits of the parameter, which are handed out in turn."""

    def __init__(self) -> None:
        self.left = _BITS

    def bits(self, count: int) -> _Field:
        """As many of these as there are."""
        start, self.left = _BITS - self.left, max(self.left - count, 0)
        return _Field(start, _BITS - self.left)

    def number(self, most: int) -> _Field:
        return self.bits(most.bit_length())


def members_rule(lark: Lark, members: Members, marks: Punctuation, in_order: bool) -> str:
    """With `in_order`, no key comes before a required one that was declared before it.

    Where the bits run out, further required keys keep their order among themselves. With
    `in_order`, so do optional ones. Without, those can come again, and the reader drops a repeat.
    """
    required = [each.expression for each in members.declared if each.required]
    fewest = max(members.least - len(required), 0)  # these two are of the other members
    most = None if members.most is None else members.most - len(required)
    others = members.others if most != 0 else ()
    ahead = accumulate(int(each.required) for each in members.declared)
    optional = [
        (each.expression, count * in_order)  # with the required keys that must come first
        for each, count in zip(members.declared, ahead, strict=True)
        if not each.required and most != 0
    ]
    if not (required or optional or others):
        return marks.end

    parameter = _Parameter()
    count = parameter.number(max(fewest, most or 0))
    needed = len(optional) + (len(required).bit_length() if in_order else len(required))
    # For optional keys without a bit: which came last, or else how many have come.
    late = parameter.number(2 * len(optional) * (needed > parameter.left))
    # For required keys without one: how many have come.
    turn = parameter.number(len(required) * (in_order or len(required) > parameter.left))
    required_bits = parameter.bits(len(required) * (not in_order))
    optional_bits = parameter.bits(len(optional))

    member, rest = lark.reserve(), lark.reserve()
    counted = _changing(lark, rest, f"incr({count})") if count else rest
    has_room = [f"lt({count}, {most})"] if most else []
    choices, turns, most_late = [], 0, 0
    for bit, expression in enumerate(required, required_bits.start):
        if bit < required_bits.end:
            choices.append(f"{expression} {rest}::set_bit({bit}) %if bit_clear({bit})")
        else:
            choices.append(f"{expression} {rest}::incr({turn}) %if eq({turn}, {turns})")
            turns += 1
    for bit, (expression, first) in enumerate(optional, optional_bits.start):
        if bit < optional_bits.end:
            then, is_new = f"{counted}::set_bit({bit})", f"bit_clear({bit})"
        elif in_order:
            most_late += 1
            placed = _changing(lark, counted, f"bit_or({most_late << late.start:#x})")
            kept = (1 << _BITS) - 1 - (1 << late.end) + (1 << late.start)
            then, is_new = f"{placed}::bit_and({kept:#x})", f"lt({late}, {most_late})"
        else:  # with a limit, since a model that may repeat itself often never stops
            most_late = 2 * len(optional)
            then, is_new = f"{counted}::incr({late})", f"lt({late}, {most_late})"
        is_due = [f"ge({turn}, {first})"] * bool(first)
        choices.append(f"{expression} {then}{_only_if([is_new, *is_due, *has_room])}")
    complete = [f"is_ones({required_bits})"] * bool(required_bits)
    complete += [f"eq({turn}, {turns})"] * bool(turns)
    choices += [f"{e} {counted}::_{_only_if(has_room + complete * in_order)}" for e in others]
    lark.define(f"{member}::_", choices)

    # A separator needs a member that can follow it.
    unused = [f"not(is_ones({optional_bits}))"] * bool(optional_bits)
    unused += [f"lt({late}, {most_late})"] * bool(most_late) + ["true"] * bool(others)
    reasons = [f"not({each})" for each in complete]
    reasons += [_joined("and", [_joined("or", unused), *has_room])] if unused else []
    more = f"{marks.separator} {member}::_ %if {_joined('or', reasons)}"
    enough = [f"ge({count}, {fewest})"] * bool(fewest)
    lark.define(f"{rest}::_", [more, marks.end + _only_if(complete + enough)])
    return lark.rule([f"{marks.first} {member}::0", *[marks.end] * (not (required or fewest))])


def _changing(lark: Lark, rule: str, change: str) -> str:
    """A rule that changes its parameter, and is then another."""
    name = lark.reserve()
    # Without a condition, llguidance takes it for an alias, and loses the change.
    lark.define(f"{name}::_", [f"{rule}::{change} %if ge(_, 0)"])
    return name


def _only_if(conditions: Sequence[str]) -> str:
    return f" %if {_joined('and', conditions)}" if conditions else ""


def _joined(operator: str, conditions: Iterable[str]) -> str:
    return reduce(lambda one, other: f"{operator}({one}, {other})", conditions)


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
