"""Anthropic's Messages API. A request is a chat in other words."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...errors import InvalidRequestError
from ...llm import AsyncLLM
from ...service.parameters import CommonParameters
from ...service.replies import Reply, Update
from ...text.transcript import parts_of
from ..base import Caller, Failure, Operation, Protocol, event
from ..openai import Refusals, adapter_named, as_chat, chat_call
from ..openai.schema import ChatBody
from .history import blocks_of, chat_messages, offered_tools
from .schema import (
    AnthropicError,
    AnthropicErrorBody,
    MessageReply,
    MessagesBody,
    RedactedBlock,
    SystemTurn,
    TokenCount,
    ToolUseChoice,
)
from .writer import MessageWriter

_FIELD_NAMES = {
    "inputs": "messages",
    "max_new_tokens": "max_tokens",
    "stop": "stop_sequences",
    "grammar": "output_config.format",
    **dict.fromkeys(("truncate", "num_beams", "n"), ""),  # which it lacks
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_OFF = {"type": "disabled"}
_REFUSED: Refusals = {
    **dict.fromkeys(("container", "mcp_servers"), (_OFF, "this server runs no tools itself")),
    **dict.fromkeys(("thread", "resumption"), (_OFF, "send the whole conversation as `messages`")),
    "compaction": (_OFF, "shorten `messages` yourself"),
}
# These speak of Anthropic's caches, bills and data centres, and so change nothing here.
_HARMLESS = (
    *("cache_control", "metadata", "diagnostics", "service_tier", "speed", "inference_geo"),
    *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    *("anthropic_version", "anthropic_beta", "betas"),
)


class AnthropicOperation(Operation):
    """An operation on a conversation, with Anthropic's errors."""

    tag, body_type, error_type, needs_chat = "anthropic", MessagesBody, AnthropicErrorBody, True
    statuses = {422: 400, 424: 500}  # noqa: RUF012

    def __init__(self, body: MessagesBody, llm: AsyncLLM, caller: Caller) -> None:
        # Agents ask for Claude by several names of their own choosing, as for a session's title.
        is_claude = "claude" in (body.model or "") and body.model not in llm.settings.lora_adapters
        adapter = None if is_claude else adapter_named(body.model, llm)
        self._body, self._model = body, adapter or llm.model.served_names[0]
        tools, (variables, warnings) = offered_tools(body), _reasoning(body, llm)
        self.call = chat_call(_chat_body(body, list(tools.values()), variables), adapter)
        self.call.dialect = replace(
            self.call.dialect,
            limit_yields=True,
            reasoning_budget=body.thinking.budget_tokens if body.thinking else None,
            warnings=[*self.call.dialect.warnings, *warnings],
        )
        places = {f"tools.{shown}": f"tools.{given}" for shown, given in enumerate(tools)}
        self.field_names = _FIELD_NAMES | places

    @classmethod
    def error(cls, failure: Failure) -> AnthropicErrorBody:
        status, message = cls.status(failure.status), failure.message
        # Agents know these words, and read the two numbers, to shorten their conversation.
        if failure.overflow:
            message = "prompt is too long: {} tokens > {} maximum".format(*failure.overflow)
        elif failure.prompt_too_long:
            message = f"prompt is too long: {message}"
        elif failure.of_picture:  # at these, they drop the picture and go on
            message = f"Could not process image: {message}"
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        # The client's tool runner starts with a thread, and at this code goes on without one.
        details = (
            {"error_code": "thread_unsupported_request"} if failure.field == "thread" else None
        )
        return AnthropicErrorBody(error=AnthropicError(type=kind, message=message, details=details))


class Messages(AnthropicOperation, Protocol):
    """Answer a conversation with thinking, text or calls of tools."""

    name, reply_type, error_event, pings = "messages", MessageReply, "error", True

    _writer: MessageWriter | None = None  # from the first token, when the cache's share is known

    def reply(self, replies: Sequence[Reply]) -> MessageReply:
        writer = MessageWriter(self._body, self._model, replies[0].record)
        writer.add(parts_of(replies[0].answers[0].pieces))
        writer.finish(replies[0])
        return writer.message

    def events(self, update: Update) -> bytes:
        if not (update.pieces or update.reply):
            return event({"type": "ping"}, "ping")
        if not self._writer:
            self._writer = MessageWriter(self._body, self._model, self.call.record.jobs[0])
        self._writer.add(parts_of(update.pieces))
        if update.reply:
            self._writer.finish(update.reply)
        return self._writer.take_events()


class CountTokens(AnthropicOperation):
    """Count the tokens that `/v1/messages` would give the model, even if they are too many."""

    name, reply_type = "count_tokens", TokenCount

    async def answer(self, llm: AsyncLLM, caller: Caller) -> TokenCount:
        call = self.call
        _, tokens = await llm.tokenize(call.prompts[0], call.parameters, caller.owner)
        return TokenCount(input_tokens=len(tokens), warnings=list(call.dialect.warnings) or None)


def _chat_body(body: MessagesBody, tools: list[Any], variables: dict[str, Any]) -> ChatBody:
    config, choice, messages = body.output_config, body.tool_choice, chat_messages(body)
    if config and config.format and body.output_format:
        raise InvalidRequestError.about("{output_format} cannot be combined with {output_config}")
    values: dict[str, Any] = body.model_dump(include={*CommonParameters.model_fields, "stream"})
    values |= {
        "messages": messages,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
        "tools": tools,
        "tool_choice": choice and _tool_choice(choice),
        "parallel_tool_calls": choice and not choice.disable_parallel_tool_use,
        "chat_template_kwargs": variables | (body.chat_template_kwargs or {}),
    }
    if isinstance(metadata := (body.model_extra or {}).get("metadata"), dict):
        values["user"] = metadata.get("user_id")
    if body.max_tokens == 0:  # caching a prompt takes a step, whose token nobody must keep
        values |= {"max_tokens": 1, "update_rule": "none"}
    if form := (config and config.format) or body.output_format:
        last = messages[-1] if messages else {}
        if last.get("role") == "assistant" and last["content"] and not last["tool_calls"]:
            raise InvalidRequestError.about(
                "{field} cannot be combined with a final assistant message", "output_config.format"
            )
        values["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.schema_}}
    return as_chat(body, values, _REFUSED, _HARMLESS, nested=("output_config",))


def _tool_choice(choice: ToolUseChoice) -> Any:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name:
        raise InvalidRequestError.about("{tool_choice} of type tool lacks its `name`")
    return {"function": {"name": choice.name}}


def _reasoning(body: MessagesBody, llm: AsyncLLM) -> tuple[dict[str, Any], list[str]]:
    """The chat template's variables for thinking and effort, and warnings of what is lost."""
    model, variables, warnings = llm.model, dict[str, Any](), list[str]()
    read = model.chat_format.reasoning_variables
    configs = [turn.output_config for turn in body.messages if isinstance(turn, SystemTurn)]
    efforts = [each.effort for each in [body.output_config, *configs] if each and each.effort]
    if efforts and "reasoning_effort" in read:
        variables["reasoning_effort"] = "xhigh" if efforts[-1] == "max" else efforts[-1]
    elif efforts:
        warnings.append("This model has no levels of effort, so `effort` had no effect.")
    kind, reasons = body.thinking and body.thinking.type, model.chat_format.reasoning is not None
    is_on = kind in ("enabled", "adaptive")
    if "enable_thinking" in read:
        stated = {*variables, *model.operator_defaults.get("chat_template_kwargs", ())}
        if kind or not stated & {"enable_thinking", "reasoning_effort"}:
            variables["enable_thinking"] = is_on
    elif (kind == "enabled" and not reasons) or (kind and reasons and not is_on):
        warnings.append("This model has no switch for thinking, so `thinking` had no effect.")
    if any(isinstance(x, RedactedBlock) for turn in body.messages for x in blocks_of(turn.content)):
        warnings.append("This model cannot read `redacted_thinking`, so that was left out.")
    return variables, warnings
