"""The strict base of request models, checks of limits, and pydantic's errors as our own."""

import difflib
from collections.abc import Collection, Iterable
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, to_json

from .errors import InvalidRequestError

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
_Model = TypeVar("_Model", bound=BaseModel)

# A list that stops at its first bad item, rather than reporting on millions.
Items = Annotated[list[_Item], Field(fail_fast=True)]


def option(description: str, **rules: Any) -> Any:
    return Field(None, description=description, **rules)


def if_given(description: str, **rules: Any) -> Any:
    """A field that is left out, rather than null, when it is None."""
    return option(description, exclude_if=lambda value: value is None, **rules)


def _string_or_not(value: Any) -> str:
    return "<text>" if isinstance(value, str) else "<other>"


def text_or(other: Any, text: Any = str) -> Any:
    """A union that reports errors of the form that was sent alone."""
    members = Annotated[text, Tag("<text>")] | Annotated[other, Tag("<other>")]
    return Annotated[members, Discriminator(_string_or_not)]


def words_or_picture(words: Any, picture: Any, picture_type: str) -> Any:
    """The same for a part of a message, which is a picture if it has that `type`."""

    def kind_of(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
        return "<picture>" if kind == picture_type else "<words>"

    members = Annotated[words, Tag("<words>")] | Annotated[picture, Tag("<picture>")]
    return Annotated[members, Discriminator(kind_of)]


def unsupported(reason: str) -> PydanticCustomError:
    """A validator's error that is described without the value."""
    return PydanticCustomError("unsupported", "{reason}", {"reason": reason})


class Lenient(BaseModel):
    """A model that takes unknown keys, as OpenAI's and Anthropic's clients expect."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)


class Strict(BaseModel):
    """A model that takes no unknown key, no string for a number, and no NaN."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            known = _keys_of(cls)
            for key in given:
                if key not in known:
                    name = str(key)[:64]
                    near = _likely_meant(name, known)
                    hint = f"; did you mean `{near[0]}`?" if near else ""
                    context = {"name": name, "hint": hint}
                    raise PydanticCustomError("unknown_key", "`{name}` is unknown{hint}", context)
        return given


@cache
def _keys_of(model: type[BaseModel]) -> Collection[str]:
    return dict.fromkeys(field.alias or name for name, field in model.model_fields.items())


def _likely_meant(name: str, known: Collection[str]) -> list[str]:
    """The names that have all of this one's words, or else one that is a typo away."""
    words = set(name.lower().split("_"))
    longer = [each for each in known if len(words) > 1 and words <= set(each.split("_"))]
    return longer or difflib.get_close_matches(name, known, 1, cutoff=0.82)


def validated(model: type[_Model], values: Any) -> _Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise invalid_request(error.errors()) from None


def check_json(value: _Value) -> _Value:
    """Refuse what no reply could hold: half a surrogate pair, or nesting over 255 levels."""
    try:
        to_json(value, fallback=str)
    except ValueError as error:
        reason = "half a surrogate pair" if "surrogate" in str(error) else "too deep a nesting"
        raise InvalidRequestError(f"the input has {reason}") from None
    return value


def invalid_request(errors: Any) -> InvalidRequestError:
    """Pydantic's errors as one of ours, whose field is the first one's path."""
    error, first = InvalidRequestError(describe(errors)), errors[0]
    key = [first["ctx"]["name"]] if first["type"] == "unknown_key" else []
    error.field = _path({"loc": [*first["loc"], *key]})
    return error


def describe(errors: Any, secrets: Collection[str] = ()) -> str:
    """Pydantic's errors as one line that names each field, its limit and its value."""
    found: dict[str, str] = {}
    for error in errors[:20]:
        path = _path(error)
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if error["type"] not in ("unknown_key", "unsupported") and path not in secrets:
            message += f", got {_shown(error.get('input'))}"
        if error["type"] == "missing":
            message = f"`{path}` is required"
        elif (path, error["type"]) != ("body", "unknown_key"):
            message = f"`{path}`: {message}"
        found.setdefault(path, message)
    return "; ".join(list(found.values())[:5])


def _path(error: Any) -> str:
    # Pydantic puts the names of a union's members into the path.
    steps = [step for step in error["loc"] if step != "body" and not _is_type_name(step)]
    return ".".join(str(step)[:64] for step in steps) or "body"


def _is_type_name(step: Any) -> bool:
    plain = step in ("int", "str", "bool", "float")
    return plain or (
        isinstance(step, str) and ("[" in step or step.startswith(("constrained-", "<")))
    )


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"{'a list' if isinstance(value, list) else 'an object'} of {len(value)}"
    return repr(value[:60] if isinstance(value, str | bytes) else value)[:80]


def at_most(
    field: str, value: int | None, limit: int, setting: str = "", what: str = "{field}"
) -> None:
    """Refuse a value over its limit. `what` words the value, where it is not the field itself."""
    if value is not None and value > limit:
        most = f"{limit} ({setting})" if setting else limit
        raise InvalidRequestError.about(f"{what} must be at most {most}, got {value}", field)


def check_ids(field: str, ids: Iterable[int], vocabulary: int) -> None:
    for token in ids:
        if not 0 <= token < vocabulary:
            raise InvalidRequestError.about(
                "{field}: token id {token} is outside the vocabulary, 0 to {last}",
                field,
                token=token,
                last=vocabulary - 1,
            )
