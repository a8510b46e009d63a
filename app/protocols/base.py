"""What every protocol is: an object that turns a body into a call, and updates into a reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel
from pydantic_core import to_json

from .. import errors
from ..contracts import Task
from ..llm import AsyncLLM
from ..service.calls import Call
from ..service.replies import Reply, Update
from ..telemetry.latency import CallRecord

STATUSES: dict[type[errors.TokenmillError], tuple[int, str]] = {
    errors.MalformedBodyError: (400, "The body cannot be read."),
    errors.PictureError: (400, "The body or a picture cannot be read."),
    errors.UnauthorizedError: (401, "The API key is missing or wrong."),
    errors.ForbiddenError: (403, "Without API keys: a foreign `Origin` or `Host`."),
    errors.NotFoundError: (404, "The model, memory or response does not exist."),
    errors.ConflictError: (409, "Another replica wrote this memory first; send the request again."),
    errors.TooLargeError: (413, "The body is over `PAYLOAD_LIMIT`."),
    errors.InvalidRequestError: (422, "A value is invalid, or beyond this server or its backend."),
    errors.GenerationError: (424, "The model failed on this request."),
    errors.OverloadedError: (429, "The queue is full; see `Retry-After`."),
    errors.UnavailableError: (503, "Loading, shutting down, or the engine or database is down."),
    errors.DeadlineError: (504, "`REQUEST_TIMEOUT` has passed."),
}


@dataclass(frozen=True, slots=True)
class Failure:
    """An error, as much of it as any protocol tells."""

    status: int  # as in STATUSES
    kind: str
    message: str
    field: str | None = None
    prompt_too_long: bool = False
    overflow: tuple[int, int] | None = None  # as a `ContextLengthError`'s
    of_picture: bool = False

    @classmethod
    def of(cls, error: errors.TokenmillError, field_names: Mapping[str, str]) -> "Failure":
        status = next((STATUSES[each][0] for each in type(error).__mro__ if each in STATUSES), 424)
        named = error.field and (field_names.get(error.field) or error.field)
        too_long = isinstance(error, errors.ContextLengthError)
        overflow = error.overflow if isinstance(error, errors.ContextLengthError) else None
        message, of_picture = error.message(field_names), isinstance(error, errors.PictureError)
        return cls(status, error.kind, message, named, too_long, overflow, of_picture)


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request."""

    owner: str = ""  # the API key's name
    record: CallRecord = field(default_factory=CallRecord)
    client: str = ""  # the calling program's name for itself


class Operation(ABC):
    """One request, in one protocol's words. A subclass's docstring describes it in `/docs`."""

    name: ClassVar[str]  # in the OpenAPI schema
    tag: ClassVar[str]
    body_type: ClassVar[type[BaseModel]]
    reply_type: ClassVar[Any] = None  # None if it only streams
    task: ClassVar[Task] = "generate"  # so `/docs` lists it only where a model does that
    needs_chat: ClassVar[bool] = False  # so `/docs` lists it only for a model with a chat template
    needs_languages: ClassVar[bool] = False  # likewise, for a model that takes `tgt_lang`
    takes_forms: ClassVar[bool] = False  # and query strings, with the key as the field `api_key`
    error_type: ClassVar[type[BaseModel]]
    statuses: ClassVar[Mapping[int, int]] = {}  # its own, in place of those of STATUSES

    field_names: Mapping[str, str] = {}  # its own, for those that the service's errors speak of
    stored_bytes = 0  # that it has read, and holds as if they were in its body

    @abstractmethod
    def __init__(self, body: Any, llm: AsyncLLM, caller: Caller) -> None:
        """Check the body. This may run on a worker's thread."""

    @classmethod
    def status(cls, usual: int) -> int:
        return cls.statuses.get(usual, usual)

    @classmethod
    def reads_stored_data(cls, body: Any) -> bool:
        """Whether a small body may stand for a large one, and so belongs on a thread too."""
        return False

    @abstractmethod
    async def answer(self, llm: AsyncLLM, caller: Caller) -> Any:
        """Do the work, and return a `reply_type`."""

    @classmethod
    @abstractmethod
    def error(cls, failure: Failure) -> BaseModel:
        """An `error_type`."""


class Protocol(Operation):
    """An operation that generates. The constructor sets `call`, and `reply` may run on a thread."""

    streams: ClassVar[bool] = True
    event_type: ClassVar[type[BaseModel] | None] = None  # if all its events have one
    error_event: ClassVar[str] = ""  # the name of the event that tells of a failure
    pings: ClassVar[bool] = False  # `events` is also given an empty update every few seconds

    call: Call

    def call_of(self, caller: Caller) -> Call:
        self.call.owner, self.call.record = caller.owner, caller.record
        return self.call

    async def answer(self, llm: AsyncLLM, caller: Caller) -> Any:
        return self.reply(await llm.replies(self.call_of(caller)))

    @abstractmethod
    def reply(self, replies: Sequence[Reply]) -> Any:
        """The answer to a call that is not streamed, from the reply to each of its prompts."""

    @abstractmethod
    def events(self, update: Update) -> bytes:
        """A stream's next events, if the update gives any."""

    def last_events(self) -> bytes:
        return b""

    def metadata(self, replies: Sequence[Reply]) -> dict[str, str]:
        """What goes beside the answer, by name. A stream has no replies yet."""
        return {}


def event(content: Any, name: str = "") -> bytes:
    """The bytes of one server-sent event."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + json_line(content) + b"\n\n"


def json_line(content: Any) -> bytes:
    line = to_json(content, inf_nan_mode="null")
    if line.isascii():
        return line
    # Clients that split lines as Python does would also split at these three.
    line = line.replace(b"\xc2\x85", b"\\u0085")
    return line.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
