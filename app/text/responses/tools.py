"""The tools of one request, and which of them the model may or must call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..schemas import Schema, enforceable
from ..shapes import Shape, outline
from ..values import is_bare_key


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    schema: Schema  # of its arguments, in the form that llguidance enforces
    shape: Shape | None  # the same; None if only llguidance can compile it
    unenforced: Sequence[str]
    strict: bool

    @classmethod
    def of(cls, name: str, parameters: Schema | None, strict: bool) -> "Tool":
        """Raises ValueError if the parameters are not those of an object."""
        schema: Schema = {"type": "object"} | (parameters or {"properties": {}})
        if schema["type"] not in ("object", ["object"]):
            raise ValueError("its parameters must have the type object")
        schema, notes = enforceable(schema)
        if found := outline(schema):
            return cls(name, schema, found.shape, [*notes, *found.unenforced], strict)
        return cls(name, schema, None, notes, strict)

    @property
    def fits_key_values(self) -> bool:
        """Whether each key can stand without quotes, and alone tells the shape of its value."""
        if not self.shape or len(self.shape.objects) > 1:
            return False
        (arguments,) = self.shape.objects
        return not arguments.patterned and all(map(is_bare_key, arguments.declared))


@dataclass(frozen=True, slots=True, eq=False)
class Toolbox:
    """A request's tools, with its choice among them."""

    definitions: Sequence[dict[str, Any]]  # all of them, as chat templates take them
    allowed: Sequence[Tool]
    required: bool
    parallel: bool
