"""JSON Schemas as pydantic, zod and people write them, rewritten into what llguidance enforces."""

import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MOST_NODES = 50_000  # after the definitions that are merged with others have been copied in

_ONE = ("items", "additionalItems", "additionalProperties")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_UNIONS = ("anyOf", "oneOf")
_MORE_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames")
_BEYOND_GRAMMARS = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
}
# Look-arounds, word boundaries and back-references, which no finite automaton has.
_BEYOND_AUTOMATA = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[bBk1-9])")
# The formats allow a 60th second, and the parsers of Python and JavaScript do not.
_NO_LEAP_SECOND = {"time": "^.{6}[0-5]", "date-time": "^.{17}[0-5]"}
_UUID = re.compile(r"uuid([1-8])")


def enforceable(schema: Schema) -> tuple[Schema, list[str]]:
    """The schema for llguidance, and a note on each part that had to be left out.

    An object with `properties` gets those keys alone, unless it says that it may have more. JSON
    Schema itself allows any, but a model that may invent keys does, and often never stops.
    """
    rewriter = _Rewriter(schema)
    return rewriter.rewrite(schema), list(rewriter.notes)


def check_pattern(pattern: str) -> None:
    """llguidance would drop a last backslash without a word."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("a regular expression cannot end with a lone backslash")


def target(root: Schema, node: Schema) -> Any:
    """What a node's `$ref` points to, if that is in this schema."""
    reference, found = node.get("$ref"), root
    if not (isinstance(reference, str) and re.match("#(/|$)", reference)):
        return None
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name)] if isinstance(found, list) else found[name]
    except (LookupError, TypeError, ValueError):
        return None
    return found


class _Rewriter:
    """One schema's walk. It copies what it changes."""

    def __init__(self, root: Schema) -> None:
        self._root, self._nodes = root, 0
        self._keys: dict[int, dict[str, None] | None] = {}
        self.notes: dict[str, None] = {}

    def rewrite(self, node: Any, shared: bool = False) -> Any:
        """`shared` says that other schemas declare keys of the same object, so this stays open."""
        if isinstance(node, list):
            return [self.rewrite(each, shared) for each in node]
        if not isinstance(node, dict):
            return node
        if (nodes := self._nodes + 1) > MOST_NODES:
            raise ValueError(f"it has over {MOST_NODES} parts, once its definitions are merged")
        self._nodes = nodes
        if node.get("not") in ({}, True):  # zod 3 writes this for "absent"
            return False
        merged = sum(keys != {} for keys in self._declarations(node)) > 1
        keys = self._declared_keys(node) if merged or "properties" in node else None
        node = self._simplified(dict(node))
        if (merged or shared) and (referred := target(self._root, node)):
            # Elsewhere the definition may stand alone, and be closed.
            del node["$ref"]
            node["allOf"] = [referred, *node.get("allOf", ())]
        self._descend(node, merged or shared)
        if keys is not None and not shared:
            own = node.get("properties", {})
            node["properties"] = {key: own.get(key, True) for key in keys}
            node["additionalProperties"] = False
        if "patternProperties" in node and not (shared or merged):
            node.setdefault("additionalProperties", False)
        if "properties" in node:
            node.setdefault("type", "object")
        return node

    def _descend(self, node: Schema, shared: bool) -> None:
        for name, value in node.items():
            if name in _NAMED and isinstance(value, dict):
                node[name] = {key: self.rewrite(each) for key, each in value.items()}
            elif name in (*_ONE, "prefixItems", "allOf", *_UNIONS):
                node[name] = self.rewrite(value, shared and name in ("allOf", *_UNIONS))

    def _declarations(self, node: Schema) -> list[dict[str, None] | None]:
        """The keys from each of the schemas that one value must all fit. None is any key."""
        is_open = any(node.get(name, False) is not False for name in _MORE_KEYS)
        own = None if is_open else dict.fromkeys(node.get("properties", ()))
        parts = [target(self._root, node), *node.get("allOf", ())]
        found = [own, *map(self._declared_keys, parts)]
        return found + [
            _joined([*map(self._declared_keys, node.get(name, ()))]) for name in _UNIONS
        ]

    def _declared_keys(self, node: Any) -> dict[str, None] | None:
        if not isinstance(node, dict):
            return {}
        if id(node) not in self._keys:
            self._keys[id(node)] = {}  # for a definition that leads back to itself
            keys = _joined(self._declarations(node))
            required = node.get("required") if keys or "properties" in node else None
            if keys is not None and isinstance(required, list):
                keys |= dict.fromkeys(required)
            self._keys[id(node)] = keys
        return self._keys[id(node)]

    def _simplified(self, node: Schema) -> Schema:
        """The node, with keywords that llguidance lacks put in terms of those that it has."""
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if version := _UUID.fullmatch(str(node.get("format"))):
            node["format"] = "uuid"
            node.setdefault("pattern", f"^.{{14}}{version[1]}.{{4}}[89ab].{{16}}$")
        if pattern := _NO_LEAP_SECOND.get(str(node.get("format"))):
            node.setdefault("pattern", pattern)
        if _BEYOND_AUTOMATA.search(str(node.get("pattern", ""))):
            self.notes[f"the pattern {node.pop('pattern')[:80]!r}"] = None
        if isinstance(tag := node.get("discriminator"), dict) and "propertyName" in tag:
            # A tag that has a default is not `required`, yet the union cannot be read without it.
            node["required"] = [*dict.fromkeys([tag["propertyName"], *node.get("required", ())])]
        for bound in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            if isinstance(node.get(bound), int | float) and abs(node[bound]) >= 2**63:
                self.notes[f"the {bound} {node.pop(bound)}"] = None
        if isinstance(node.get("propertyNames"), dict):
            self._replace_property_names(node)
        for each in (node.get("pattern", ""), *node.get("patternProperties", ())):
            check_pattern(str(each))
        for name in [name for name in node if name in _BEYOND_GRAMMARS]:
            del node[name]
            self.notes[name] = None
        return node

    def _replace_property_names(self, node: Schema) -> None:
        """Records and dictionaries, whose keys are any string, one of a list, or fit a pattern."""
        names = {**(target(self._root, node["propertyNames"]) or {}), **node["propertyNames"]}
        rules = names.keys() - {"type", "title", "description", "$ref"}
        values = node.get("additionalProperties", True)
        if rules and ("properties" in node or "patternProperties" in node):
            return
        if rules == {"enum"}:
            node["properties"] = dict.fromkeys(map(str, names["enum"]), values)
        elif rules == {"pattern"} and not _BEYOND_AUTOMATA.search(names["pattern"]):
            node["patternProperties"] = {names["pattern"]: values}
        elif rules:
            return
        node |= {"additionalProperties": False} if rules else {}
        del node["propertyNames"]


def _joined(declarations: list[dict[str, None] | None]) -> dict[str, None] | None:
    keys: dict[str, None] = {}
    for each in declarations:
        if each is None:
            return None
        keys |= each
    return keys
