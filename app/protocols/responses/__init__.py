"""OpenAI's Responses API. A request is a chat in other words, which may go on from a stored one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...errors import InvalidRequestError
from ...llm import AsyncLLM
from ...service.inputs import MOST_CALLS, MOST_MESSAGES
from ...service.parameters import CommonParameters
from ...service.replies import Reply, Update
from ...text.transcript import parts_of
from ...validation import at_most
from ..base import Caller, Failure, Protocol
from ..openai import OpenAIOperation, Refusals, adapter_named, as_chat, chat_call
from ..openai.schema import ChatBody, OpenAIErrorBody
from .history import STORES_NOTHING, ResponseHistory, stored_inputs
from .schema import (
    InputCall,
    InputCallOutput,
    InputImage,
    InputMessage,
    InputReasoning,
    ItemReference,
    ModelResponse,
    ResponseBody,
    ResponseToolChoice,
    has_pictures,
    text_of,
)
from .writer import ResponseWriter

_FIELD_NAMES = {
    "inputs": "input",
    "max_new_tokens": "max_output_tokens",
    "grammar": "text.format",
    **dict.fromkeys(("truncate", "num_beams", "n"), ""),  # which it lacks
}
_REFUSED: Refusals = {
    "conversation": (None, "send `previous_response_id`"),
    "prompt": (None, "send its text as `instructions` and `input`"),
    "background": (False, "a response comes in the request that asks for it"),
    "context_management": (None, "shorten `input` yourself"),
    "truncation": ("disabled", "shorten `input` yourself"),
    "top_logprobs": (0, "`/v1/chat/completions` has log-probabilities"),
}
# These speak of hosted tools, of encrypted reasoning or of padding, and so change nothing here.
_HARMLESS = ("include", "max_tool_calls", "stream_options")
_LOGPROBS = "message.output_text.logprobs"


class Responses(OpenAIOperation, Protocol):
    """Answer a conversation with reasoning, a message or tool calls, and store the response."""

    name, body_type, reply_type, needs_chat = "responses", ResponseBody, ModelResponse, True

    def __init__(self, body: ResponseBody, llm: AsyncLLM, caller: Caller) -> None:
        adapter, given = adapter_named(body.model, llm), body.input
        items = [InputMessage(role="user", content=given)] if isinstance(given, str) else given
        if not (items or body.previous_response_id):
            raise InvalidRequestError.about("{input} is needed, or {previous_response_id}")
        self._history = ResponseHistory(llm, caller.owner)
        messages = _messages(body, self._history.conversation(body.previous_response_id, items))
        self.stored_bytes = self._history.bytes_read
        self.call, self.field_names = chat_call(_chat_body(body, messages), adapter), _FIELD_NAMES
        stores = body.store is not False and llm.responses.limit > 0
        self._writer = ResponseWriter(body, adapter or llm.model.served_names[0], stores)
        self._inputs = stored_inputs(self._writer.response.id, items) if stores else ()
        self._asked_to_store = body.store

    @classmethod
    def reads_stored_data(cls, body: ResponseBody) -> bool:
        refers = isinstance(body.input, list) and ItemReference in map(type, body.input)
        return refers or bool(body.previous_response_id)

    @classmethod
    def error(cls, failure: Failure) -> OpenAIErrorBody:
        if (failure.status, failure.field) == (404, "previous_response_id"):
            failure = replace(failure, kind="previous_response_not_found")  # as OpenAI's code is
        return super().error(failure)

    def reply(self, replies: Sequence[Reply]) -> ModelResponse:
        self._writer.add(parts_of(replies[0].answers[0].pieces))
        self._finish(replies[0])
        return self._writer.response

    def events(self, update: Update) -> bytes:
        self._writer.add(parts_of(update.pieces))
        if update.reply:
            self._finish(update.reply)
        return self._writer.take_events()

    def _finish(self, reply: Reply) -> None:
        """Store the response before its last event, on which a client may go on from it at once."""
        self._writer.finish(reply)
        response, why_not = self._writer.response, None
        if response.store:
            why_not = self._history.keep(response, self._inputs)
        elif self._asked_to_store:
            why_not = STORES_NOTHING
        if why_not:
            response.store = False
            response.warnings = [
                *(response.warnings or ()),
                f"The response was not stored: {why_not}.",
            ]
            reply.record.warnings = response.warnings
        self._writer.emit_end()


def check_include(names: object) -> None:
    if _LOGPROBS in str(names):
        raise InvalidRequestError.about(f"{{include}} cannot have {_LOGPROBS}")


def _chat_body(body: ResponseBody, messages: list[dict[str, Any]]) -> ChatBody:
    check_include((body.model_extra or {}).get("include"))
    if not messages:
        raise InvalidRequestError.about("{input} has nothing for the model to read; add a message")
    at_most("input", len(messages), MOST_MESSAGES, what="the messages in {field}")
    for message in messages:
        calls = len(message.get("tool_calls", ()))
        at_most("input", calls, MOST_CALLS, what="the calls of one response in {field}")
    form = body.text and body.text.format
    shared = {*CommonParameters.model_fields, "model", "stream", "parallel_tool_calls"}
    values: dict[str, Any] = body.model_dump(include=shared) | {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in body.tools or ()],
        "tool_choice": _tool_choice(body.tool_choice),
    }
    if form and form.type == "json_schema" and form.schema_ is None:
        raise InvalidRequestError.about("{field} lacks its `schema`", "text.format")
    if form:
        schema = {"schema": form.schema_, "strict": form.strict}
        values["response_format"] = {"type": form.type}
        values["response_format"] |= {"json_schema": schema} if form.type == "json_schema" else {}
    return as_chat(body, values, _REFUSED, _HARMLESS, nested=("text", "reasoning"))


def _tool_choice(choice: str | ResponseToolChoice | None) -> Any:
    if not isinstance(choice, ResponseToolChoice):
        return choice
    for needed in ("name",) if choice.type == "function" else ("mode", "tools"):
        if not getattr(choice, needed):
            raise InvalidRequestError.about(
                f"{{tool_choice}} of type {choice.type} lacks its `{needed}`"
            )
    if choice.type == "function":
        return {"function": {"name": choice.name}}
    tools = [{"function": {"name": tool.name}} for tool in choice.tools or ()]
    return {"type": choice.type, "allowed_tools": {"mode": choice.mode, "tools": tools}}


def _messages(body: ResponseBody, items: list[Any]) -> list[dict[str, Any]]:
    """The conversation. The items of one earlier response become one message again."""
    messages: list[dict[str, Any]] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    for message in _parts(items):
        last = messages[-1] if messages else {}
        if not message["role"] == last.get("role") == "assistant":
            messages.append(message)
        elif "tool_calls" in message:
            last.setdefault("tool_calls", []).extend(message["tool_calls"])
        elif last.keys() & message.keys() == {"role"}:
            last |= message
        else:
            messages.append(message)
    return messages


def _parts(items: list[Any]) -> Iterator[dict[str, Any]]:
    for item in items:
        match item:
            case InputMessage():
                yield {"role": item.role, "content": _content(item.content)}
            case InputReasoning() if item.content:
                yield {"role": "assistant", "reasoning": text_of(item.content)}
            case InputCall():
                function = {"name": item.name, "arguments": item.arguments}
                yield {
                    "role": "assistant",
                    "tool_calls": [{"id": item.call_id, "function": function}],
                }
            case InputCallOutput():
                yield {
                    "role": "tool",
                    "tool_call_id": item.call_id,
                    "content": _content(item.output),
                }


def _content(content: Any) -> Any:
    if not has_pictures(content):
        return text_of(content)
    return [
        {"type": "image_url", "image_url": {"url": part.image_url or "", "detail": part.detail}}
        if isinstance(part, InputImage)
        else {"type": "text", "text": part.text}
        for part in content
    ]
