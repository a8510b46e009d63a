"""The tools of one request, and which of them the model may or must call."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..schemas import Schema, enforceable
from .formats import TAG, KeyValues

DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "$schema", "optional"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *_NOTES}
_LARGEST_COPIES = 1_000_000  # characters of definitions, which each argument's grammar repeats


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    schema: Schema  # of its arguments, in the form that llguidance enforces
    unenforced: Sequence[str]
    strict: bool

    @classmethod
    def of(cls, name: str, parameters: Schema | None, strict: bool) -> "Tool":
        """Raises ValueError if the parameters are not those of an object."""
        schema: Schema = {"type": "object"} | (parameters or {"properties": {}})
        if schema["type"] not in ("object", ["object"]):
            raise ValueError("its parameters must have the type object")
        return cls(name, *enforceable(schema), strict)

    @property
    def arguments(self) -> dict[str, Schema]:
        """Each declared argument's schema."""
        declared = self.schema.get("properties", {}).items()
        return {key: {} if each is True else each for key, each in declared if each is not False}

    @property
    def fits_key_values(self) -> bool:
        """Whether each argument can be held to its schema by itself."""
        text = json.dumps(self.schema)
        referring = sum("$ref" in json.dumps(each) for each in self.arguments.values())
        return (
            self.schema.keys() <= _PLAIN_OBJECT
            and self.schema.get("additionalProperties") is False
            and all(re.fullmatch(r"[\w.-]+", key) for key in self.arguments)
            and all(isinstance(each, dict) for each in self.arguments.values())
            and not re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', text)
            and referring * len(text) <= _LARGEST_COPIES
        )


def is_raw(schema: Schema, key_values: KeyValues) -> bool:
    """Whether an argument is written as bare text. A string with other rules is written as JSON."""
    choices = schema.get("enum", [""])
    return (
        TAG.search(key_values.string.closing) is not None
        and schema.get("type") == "string"
        and schema.keys() <= {"type", "enum", *_NOTES}
        and isinstance(choices, list)
        and bool(choices)
        and all(isinstance(each, str) and not re.search(r"[<\[\n\0]", each) for each in choices)
    )


@dataclass(frozen=True, slots=True, eq=False)
class Toolbox:
    """A request's tools, with its choice among them."""

    definitions: Sequence[dict[str, Any]]  # all of them, as chat templates take them
    allowed: Sequence[Tool]
    required: bool
    parallel: bool
