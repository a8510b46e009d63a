"""TGI's protocol, and the list-shaped one of custom handlers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from ..llm import AsyncLLM
from ..service.calls import Call, Dialect
from ..service.inputs import GenerateBody, to_prompts
from ..service.outputs import Generation, StreamFrame
from ..service.parameters import Parameters
from ..service.replies import Reply, Update
from ..service.results import Frames, generations
from .base import Caller, Failure, Protocol, event

_OPENINGS = {
    "validation": "Input validation error: ",
    "generation": "Request failed during generation: ",
}


class ErrorBody(BaseModel):
    """An error, as TGI sends it."""

    error: str = Field(description="What went wrong, naming the field and its limit.")
    error_type: str = Field(description="Such as `validation`, `overloaded` or `generation`.")


class TaskGeneration(Generation):
    """A seq2seq reply, with its text also where huggingface_hub's task calls look for it."""

    translation_text: str = Field(description="The same as `generated_text`.")
    summary_text: str = Field(description="The same as `generated_text`.")


class Generate(Protocol):
    """One object for one prompt; for a list of prompts, a list in the same order."""

    name, tag, streams = "generate", "generate", False
    body_type, error_type = GenerateBody, ErrorBody
    reply_type: ClassVar[Any] = Generation | list[Generation]

    def __init__(self, body: GenerateBody, llm: AsyncLLM, caller: Caller) -> None:
        self._llm, self._client = llm, caller.client
        prompts, self._several = to_prompts(body.inputs)
        self.call = Call(prompts, body.parameters or Parameters(), self._is_streamed(body))
        self._frames = Frames(self.call)
        if body.stream and not self.call.stream:
            self.call.dialect = Dialect(warnings=["`stream` had no effect; use /generate_stream."])

    def _is_streamed(self, body: GenerateBody) -> bool:
        return False

    def reply(self, replies: Sequence[Reply]) -> Any:
        results = generations(self.call, replies)
        return results if self._several else results[0]

    def events(self, update: Update) -> bytes:
        return b"".join(map(event, self._frames.of(update)))

    def metadata(self, replies: Sequence[Reply]) -> dict[str, str]:
        characters = sum(len(each) for each in self.call.prompts if isinstance(each, str))
        return {
            "x-compute-type": self._llm.settings.compute_type,
            "x-compute-characters": str(characters),
            **(_timings(replies) if replies else {}),
        }

    @classmethod
    def error(cls, failure: Failure) -> ErrorBody:
        opening = _OPENINGS.get(failure.kind, "")
        return ErrorBody(error=opening + failure.message, error_type=failure.kind)


class GenerateStream(Generate):
    """Server-sent events, one for each token, each with this JSON as its data."""

    name, streams, reply_type, event_type = "generate_stream", True, None, StreamFrame

    def _is_streamed(self, body: GenerateBody) -> bool:
        return True


class Predict(Generate):
    """Always a list, or events with `stream`. A causal model repeats a text prompt by default."""

    name, streams, reply_type = "predict", True, list[Generation | TaskGeneration]

    def __init__(self, body: GenerateBody, llm: AsyncLLM, caller: Caller) -> None:
        super().__init__(body, llm, caller)
        self.call.dialect = Dialect(echoes=llm.model.continues_text)

    def _is_streamed(self, body: GenerateBody) -> bool:
        return bool(body.stream)

    def reply(self, replies: Sequence[Reply]) -> Any:
        results = generations(self.call, replies)
        # Nothing in an `InferenceClient`'s body says which task it is for.
        from_hub = "hf_hub/" in self._client or "@huggingface/inference" in self._client
        if not (from_hub and self._llm.model.backend.limits.encoder):
            return results
        return [
            TaskGeneration(
                **dict(each), translation_text=each.generated_text, summary_text=each.generated_text
            )
            for each in results
        ]


def _timings(replies: Sequence[Reply]) -> dict[str, str]:
    clocks = [reply.record.latency for reply in replies]
    arrived, queued = clocks[0].arrived, clocks[0].queued
    started = min(clock.started or queued for clock in clocks)
    ended = max(clock.last_token or started for clock in clocks)
    generated = sum(len(reply.answers[0].pieces) for reply in replies)
    seconds = {
        "x-total-time": ended - arrived,
        "x-validation-time": queued - arrived,
        "x-queue-time": started - queued,
        "x-inference-time": ended - started,
        "x-time-per-token": (ended - started) / generated,
    }
    return {name: str(int(1000 * value)) for name, value in seconds.items()} | {
        "x-compute-time": f"{ended - arrived:.6f}",
        "x-prompt-tokens": str(sum(reply.record.prompt_tokens for reply in replies)),
        "x-generated-tokens": str(generated),
    }
