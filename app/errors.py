"""What can go wrong, free of HTTP. Each message is written for the person who can fix it."""


class TokenmillError(Exception):
    """A failure with a message that is safe to show; `kind` names it in replies and metrics."""

    kind = "generation"


class StartupError(TokenmillError):
    """The server cannot start with this model, machine or settings."""

    kind = "startup"


class UnsupportedModelError(StartupError):
    """Our own networks do not cover this config, though the `transformers` backend may."""


class ModelTooLargeError(StartupError):
    """The weights do not fit on one device."""


class DatasetError(TokenmillError):
    """A batch's input or output file cannot be used at all."""


class InvalidRequestError(TokenmillError):
    kind = "validation"


class ContextLengthError(InvalidRequestError):
    """The prompt does not fit."""


class NoTokenLeftError(InvalidRequestError):
    def __init__(self) -> None:
        super().__init__(
            "the constraints leave no token to choose; loosen `mask_tokens`, "
            "`no_repeat_ngram_size`, `min_new_tokens` or `grammar`"
        )


class TemplateError(InvalidRequestError):
    kind = "template_error"


class MalformedBodyError(TokenmillError):
    kind = "validation"


class TooLargeError(TokenmillError):
    kind = "validation"


class UnauthorizedError(TokenmillError):
    kind = "unauthorized"


class ForbiddenError(TokenmillError):
    kind = "forbidden"


class NotFoundError(TokenmillError):
    kind = "not_found"


class ConflictError(TokenmillError):
    """Someone else changed the same thing first; sending the request again is safe."""

    kind = "conflict"


class OverloadedError(TokenmillError):
    kind = "overloaded"


class DeadlineError(TokenmillError):
    kind = "timeout"


class UnavailableError(TokenmillError):
    """The server is loading, draining or broken, or its database is."""

    kind = "unavailable"


class GenerationError(TokenmillError):
    """The model failed on a valid request."""
