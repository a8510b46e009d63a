"""The errors that tokenmill raises. Each message is written for the person who can fix it."""

import os
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import TypeVar

_Error = TypeVar("_Error", bound="TokenmillError")


class TokenmillError(Exception):
    """A failure whose message is safe to show to the caller."""

    kind = "generation"  # names it in replies and metrics
    field: str | None = None  # the request's field at fault, as `/generate` names it
    _template: str | None = None
    _remedies: Sequence[str] = ()

    @classmethod
    def about(
        cls: type[_Error], template: str, field: str | None = None, **values: object
    ) -> _Error:
        """Make an error whose message names request fields, which some protocols call otherwise.

        A placeholder that has no value is such a field: `about("{truncate} is {n}", n=0)`.
        `{field}` stands for the argument `field`, which defaults to the first one named.
        """
        error = cls()
        error._word(template, field, values)
        return error

    def advising(self: _Error, *remedies: str) -> _Error:
        """Add what the caller can do. Each is told only in a protocol that has its fields."""
        self._remedies = remedies
        self.args = (self.message({}),)
        return self

    def message(self, names: Mapping[str, str]) -> str:
        """The message, with each field as `names` calls it. A protocol that lacks one gives ""."""
        if self._template is None:
            return str(self)
        possible = [each for each in self._remedies if "" not in map(names.get, _keys(each))]
        template = "; ".join(filter(None, (self._template, ", or ".join(possible))))
        fields = {key: (key == "field" and self.field) or key for key in _keys(template)}
        spelled = {key: f"`{names.get(name) or name}`" for key, name in fields.items()}
        return template.format_map(spelled | self._values)

    def _word(self, template: str, field: str | None, values: dict[str, object]) -> None:
        self._template, self._values = template, values
        self.field = field or next((key for key in _keys(template) if key not in values), None)
        self.args = (self.message({}),)


def _keys(template: str) -> list[str]:
    return [key for _, key, *_ in Formatter().parse(template) if key]


class StartupError(TokenmillError):
    """The server cannot start with this model, machine or settings."""

    kind = "startup"

    @classmethod
    def untrusted(cls, model: str) -> "StartupError":
        return cls(f"{model} brings its own code; read it, then set TRUST_REMOTE_CODE=true")

    @classmethod
    def damaged(cls, path: object, reason: str) -> "StartupError":
        advice = "if it is cut short, delete it and download again"
        return cls(f"cannot read {path} ({reason}); {advice}")

    @classmethod
    def forbidden(cls, error: PermissionError) -> "StartupError":
        return cls(
            f"user {os.getuid()} has no permission for {error.filename}; change its owner or its "
            "mode (`chmod -R a+rX` for a model), or run as its owner"
        )


class UnsupportedModelError(StartupError):
    """Our own networks do not cover this config, though the `transformers` backend may."""


class ModelTooLargeError(StartupError):
    """The weights do not fit on one device."""


class DatasetError(TokenmillError):
    """A file that a command reads or writes cannot be used at all."""


class InvalidRequestError(TokenmillError):
    """A value is invalid, or beyond this server or its backend."""

    kind = "validation"


class ContextLengthError(InvalidRequestError):
    """The prompt does not fit."""

    # Its tokens and the most that it may have. Far beyond that, the first is an estimate.
    overflow: tuple[int, int] | None = None


class PictureError(InvalidRequestError):
    """A picture is damaged or over a limit, or the model reads none."""


class NoTokenLeftError(InvalidRequestError):
    """A request's constraints rule out every token."""

    def __init__(self) -> None:
        template = (
            "the constraints leave no token to choose; loosen {mask_tokens}, "
            "{no_repeat_ngram_size}, {min_new_tokens} or {grammar}"
        )
        self._word(template, None, {})


class TemplateError(InvalidRequestError):
    """The model's chat template cannot render these messages."""

    kind = "template_error"


class MalformedBodyError(TokenmillError):
    """A request's body cannot be read."""

    kind = "validation"


class TooLargeError(TokenmillError):
    """A request's body is over a limit."""

    kind = "validation"


class UnauthorizedError(TokenmillError):
    """The API key is missing or wrong."""

    kind = "unauthorized"


class ForbiddenError(TokenmillError):
    """A page of another site called a server that has no API key."""

    kind = "forbidden"


class NotFoundError(TokenmillError):
    """The model or memory that a request names does not exist."""

    kind = "not_found"


class ConflictError(TokenmillError):
    """Someone else changed the same thing first; sending the request again is safe."""

    kind = "conflict"


class OverloadedError(TokenmillError):
    """A queue is full; sending the request again later is safe."""

    kind = "overloaded"


class DeadlineError(TokenmillError):
    """A request took longer than REQUEST_TIMEOUT."""

    kind = "timeout"


class UnavailableError(TokenmillError):
    """The server is loading, draining or broken, or its database is."""

    kind = "unavailable"


class GenerationError(TokenmillError):
    """The model failed on a valid request."""


def needs_extra(what: str, extra: str) -> str:
    """The message for a library that is not installed."""
    return f"{what} needs the `{extra}` extra: pip install '.[{extra}]'"


# What can be the fault of one row of a dataset, and so does not end the run.
ROW_ERRORS = (InvalidRequestError, GenerationError, DeadlineError)
