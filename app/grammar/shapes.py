"""The shape of the values that a JSON Schema allows, with its references and unions worked out.

llguidance compiles a schema by itself, but only to JSON, and with each object's keys in one order.
A shape can be written in any order, and in any notation.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from .schemas import Schema, target
from .strings import FORMATS, Strings

_MOST_DEPTH, _MOST_KEYS = 64, 1000
_STEPS_PER_CHARACTER = 10  # unions multiply, so a short schema could take any time
_ENDLESS = 1_000_000  # a length that no output reaches
_TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_RULES = {
    *("type", "enum", "const", *_OF_NUMBERS, "minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("properties", "required", "additionalProperties", "patternProperties"),
}


@dataclass(eq=False, slots=True)
class Shape:
    """The values of each kind that are allowed. Shapes may form cycles."""

    words: list[bool | None] = field(default_factory=list)
    numbers: list[Schema] = field(default_factory=list)
    strings: list[Strings] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    objects: list[Object] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.words or self.numbers or self.strings or self.arrays or self.objects)


@dataclass(frozen=True, slots=True)
class Array:
    """Arrays of one form."""

    first: Sequence[Shape]
    rest: Shape | None
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Object:
    """Objects of one form. None is the shape of a key that cannot be there."""

    declared: dict[str, Shape | None]
    required: frozenset[str]
    patterned: dict[str, Shape | None]
    other: Shape | None
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Outline:
    """A whole schema's shape."""

    shape: Shape
    unenforced: Sequence[str]
    has_optional_keys: bool


class _UnusualError(Exception):
    """The schema is beyond this module, or wrong."""


def outline(schema: Schema) -> Outline | None:
    """None leaves the schema to llguidance, which also has the words for what is wrong with it."""
    walk = _Walk(schema)
    try:
        shape = walk.shape([schema])
    except (_UnusualError, TypeError, AttributeError, RecursionError):
        return None
    return Outline(shape, list(walk.notes), walk.has_optional_keys) if shape else None


_Case = tuple[Schema, ...]  # schemas that one value must all fit, apart from their unions


class _Walk:
    """One schema's walk."""

    def __init__(self, root: Schema) -> None:
        self._root, self._depth = root, 0
        self._steps_left = _STEPS_PER_CHARACTER * (len(json.dumps(root)) + 200)
        # With their cases, which keeps the ids in use.
        self._shapes: dict[object, tuple[Shape | None, list[_Case]]] = {}
        self.notes: dict[str, None] = {}
        self.has_optional_keys = False

    def shape(self, schemas: Sequence[Any]) -> Shape | None:
        """What fits all of these; None if nothing does."""
        cases = self._cases(schemas)
        key = tuple(tuple(map(id, case)) for case in cases)
        if key not in self._shapes:
            self._shapes[key] = (shape := Shape()), cases
            self._depth += 1
            for case in cases:
                self._add(shape, case)
            self._depth -= 1
            if shape.is_empty:
                self._shapes[key] = None, cases
        return self._shapes[key][0]

    def _step(self, count: int) -> None:
        self._steps_left -= count
        if self._steps_left < 0 or self._depth > _MOST_DEPTH:
            raise _UnusualError

    def _cases(self, schemas: Iterable[Any], checks: bool = True) -> list[_Case]:
        """The ways to fit all of these. `checks` says to note a `oneOf` that is only an `anyOf`."""
        cases: list[_Case] = [()]
        for schema in schemas:
            self._step(5)
            if schema is False:
                return []
            if schema is True:
                continue
            if schema is not self._root and "$id" in schema:  # it changes what `#` refers to
                raise _UnusualError
            if not _RULES.isdisjoint(schema):
                cases = self._crossed(cases, [(schema,)])
            if "$ref" in schema or "allOf" in schema:
                referred = [target(self._root, schema)] if "$ref" in schema else []
                parts = self._cases([*referred, *schema.get("allOf", ())], checks)
                cases = self._crossed(cases, parts)
            for union in ("anyOf", "oneOf"):
                if union in schema:
                    ways = [self._crossed(cases, self._cases([s], checks)) for s in schema[union]]
                    cases = [case for way in ways for case in way]
                    if checks and union == "oneOf" and not self._are_apart(ways):
                        self.notes["that only one of oneOf fits"] = None
        return cases

    def _crossed(self, ones: list[_Case], others: list[_Case]) -> list[_Case]:
        if ones == [()]:
            return others
        self._step((len(ones) + sum(map(len, ones))) * (len(others) + sum(map(len, others))) // 2)
        return [
            (*one, *(each for each in other if all(each is not known for known in one)))
            for one in ones
            for other in others
        ]

    def _are_apart(self, ways: list[list[_Case]]) -> bool:
        listed = [self._constants(case) or [None] for way in ways for case in way]
        texts = [each for values in listed for each in values]
        if all(isinstance(each, str) for each in texts) and len({*texts}) == len(texts):
            return True  # a long list of choices with titles, which has too many pairs to try
        return all(self._exclusive(*pair) for pair in combinations(ways, 2))

    def _exclusive(self, ones: list[_Case], others: list[_Case], depth: int = 2) -> bool:
        """Whether it is plain that no value fits both."""
        for case in self._crossed(ones, others):
            types, constants = _types(case), self._constants(case)
            if not types or constants == []:
                continue
            required = [key for each in case for key in each.get("required", ())]
            values = (self._cases(self._of_key(case, key), checks=False) for key in required)
            if not (depth and types == {"object"}) or not any(
                self._exclusive(value, [()], depth - 1) for value in values
            ):
                return False
        return True

    def _constants(self, case: _Case) -> list[Any] | None:
        """The only values that are allowed, if they are listed."""
        lists = [each["enum"] for each in case if "enum" in each]
        lists += [[each["const"]] for each in case if "const" in each]
        if not lists:
            return None
        if not all(isinstance(each, list) for each in lists):
            raise _UnusualError
        self._step(len(lists[0]) * (1 + sum(map(len, lists[1:]))))
        types = _types(case)
        return [
            value
            for value in lists[0]
            if _type_of(value) in types
            and all(any(_same(value, each) for each in other) for other in lists[1:])
        ]

    def _add(self, shape: Shape, case: _Case) -> None:
        types, constants = _types(case), self._constants(case)
        self._step(10 + 5 * len(case) + len(constants or ()))

        def listed(*kinds: str) -> list[Any]:
            return [each for each in constants or () if _type_of(each) in kinds]

        words = [None, True, False] if constants is None else listed("null", "boolean")
        shape.words += [w for w in words if _type_of(w) in types and w not in shape.words]
        if "integer" in types and (constants is None or listed("integer", "number")):
            rules = [{k: v for k, v in each.items() if k in _OF_NUMBERS} for each in case]
            number: Schema = {"type": "number" if "number" in types else "integer"}
            number |= {"enum": listed("integer", "number")} if constants else {}
            number |= {"allOf": [*filter(None, rules)]} if any(rules) else {}
            if _bound(case, "minimum", -math.inf) <= _bound(case, "maximum", math.inf):
                shape.numbers.append(number)
        if "string" in types and (constants is None or listed("string")):
            shape.strings += self._strings(case, listed("string"))
        for kind in ("array", "object"):
            if kind in types:
                for each in [()] if constants is None else map(_exactly, listed(kind)):
                    if kind == "array":
                        shape.arrays += self._arrays((*each, *case))
                    else:
                        shape.objects += self._objects((*each, *case))

    def _strings(self, case: _Case, choices: list[str]) -> list[Strings]:
        least, most = _lengths(case, "Length")
        formats = [each["format"] for each in case if "format" in each]
        patterns = tuple(each["pattern"] for each in case if "pattern" in each)
        if not all(isinstance(each, str) for each in (*patterns, *formats)):
            raise _UnusualError
        self.notes |= {f"the format {each}"[:120]: None for each in formats if each not in FORMATS}
        known = tuple(each for each in formats if each in FORMATS)
        if choices:
            kept = tuple(each for each in choices if least <= len(each) <= _or_endless(most))
            return [Strings(kept, 0, None, patterns, known)] * bool(kept)
        return [Strings((), least, most, patterns, known)] * (least <= _or_endless(most))

    def _arrays(self, case: _Case) -> list[Array]:
        forms = [
            (each["items"], each.get("additionalItems", True))  # a tuple, before draft 2020
            if isinstance(each.get("items"), list)
            else (each.get("prefixItems", ()), each.get("items", True))
            for each in case
        ]
        least, most = _lengths(case, "Items")
        first, rest = [], self.shape([rest for _, rest in forms])
        for place in range(max((len(start) for start, _ in forms), default=0)):
            if not (item := self.shape([s[place] if place < len(s) else r for s, r in forms])):
                rest = None
                break
            first.append(item)
        if not rest:
            most = len(first) if most is None else min(most, len(first))
        return [Array(first[:most], rest, least, most)] * (least <= _or_endless(most))

    def _objects(self, case: _Case) -> list[Object]:
        if not all(isinstance(each.get("required", []), list) for each in case):
            raise _UnusualError
        required = dict.fromkeys(key for each in case for key in each.get("required", ()))
        keys = {key: None for each in case for key in each.get("properties", ())} | required
        if len(keys) > _MOST_KEYS or not all(isinstance(key, str) for key in keys):
            raise _UnusualError
        declared = {key: self.shape(self._of_key(case, key)) for key in keys}
        others = [each.get("additionalProperties", True) for each in case]
        tables = [each.get("patternProperties", {}) for each in case]
        patterned = {
            pattern: self.shape([t.get(pattern, o) for t, o in zip(tables, others, strict=True)])
            for table in tables
            for pattern in table
        }
        other, (least, most) = self.shape(others), _lengths(case, "Properties")
        possible = sum(map(bool, declared.values()))
        room = math.inf if other or any(patterned.values()) else possible
        fewest = max(least, len(required))
        if not all(declared[key] for key in required) or fewest > min(room, _or_endless(most)):
            return []
        self.has_optional_keys |= possible > len(required)
        return [Object(declared, frozenset(required), patterned, other, least, most)]

    def _of_key(self, case: _Case, key: str) -> list[Any]:
        """The schemas that a key's value must fit."""
        if any(each.get("patternProperties") for each in case):
            raise _UnusualError  # a caller's pattern is never run outside the grammar's limits
        self._step(len(case))
        return [
            each.get("properties", {}).get(key, each.get("additionalProperties", True))
            for each in case
        ]


def _types(case: _Case) -> frozenset[str]:
    types = _TYPES
    for named in (each["type"] for each in case if "type" in each):
        own = {named} if isinstance(named, str) else set(named)
        if not own <= _TYPES:
            raise _UnusualError
        types &= own | {"integer"} if "number" in own else own
    return types


def _type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return "null" if value is None else _TYPE_OF.get(type(value), "object")


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and _type_of(one) == _type_of(other)  # to Python, True is 1


def _exactly(value: list[Any] | dict[str, Any]) -> _Case:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return ({"prefixItems": items, "items": False, "minItems": len(items)},)
    values = {key: {"const": each} for key, each in value.items()}
    return ({"properties": values, "required": list(values), "additionalProperties": False},)


def _bound(case: _Case, keyword: str, default: float) -> float:
    strictest = max if keyword.startswith("min") else min
    return strictest([default, *(each[keyword] for each in case if keyword in each)])


def _lengths(case: _Case, of: str) -> tuple[int, int | None]:
    least, most = _bound(case, f"min{of}", 0), _bound(case, f"max{of}", _ENDLESS)
    if least >= _ENDLESS or most < 0:
        raise _UnusualError
    return int(least), int(most) if most < _ENDLESS else None


def _or_endless(most: int | None) -> int:
    return _ENDLESS if most is None else most
