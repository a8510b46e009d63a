"""A message, built up block by block. A stream also gets each change as an event."""

import uuid
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from ...chat import new_call_id
from ...service.replies import Reply
from ...telemetry.latency import JobRecord
from ...text.transcript import Part
from ..base import event
from .history import signature
from .schema import (
    MessageReply,
    MessagesBody,
    MessageUsage,
    StopReason,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
)

# For each kind of part: its type of block, its type of delta, and the key of the text in that.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}


class MessageWriter:
    """One call's message so far, and the events that have not been sent."""

    def __init__(self, body: MessagesBody, model: str, record: JobRecord) -> None:
        self.message = MessageReply(
            id=f"msg_{uuid.uuid4().hex}", model=model, usage=_usage(record, 0)
        )
        self._streams, self._max_tokens = bool(body.stream), body.max_tokens
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._events: list[bytes] = []
        self._texts: list[str] = []  # of the last block
        self._emit("message_start", message=self.message)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, parts: Iterable[Part]) -> None:
        content = self.message.content
        for kind, text in parts if self._max_tokens != 0 else ():
            if kind == "call":
                call_id = f"toolu_{new_call_id()}"
                self._open(ToolUseBlock(type="tool_use", id=call_id, name=text, input={}))
            elif text and kind in _BLOCKS:
                wanted, delta, key = _BLOCKS[kind]
                if not content or content[-1].type != wanted:
                    self._open(_empty(wanted))
                self._texts.append(text)
                if not (kind == "reasoning" and self._omits_thinking):
                    self._emit_delta(delta, key, text)

    def finish(self, reply: Reply) -> None:
        message, answer = self.message, reply.answers[0]
        if self._max_tokens == 0:
            message.stop_reason, message.usage = "max_tokens", _usage(reply.record, 0)
        else:
            if not message.content:  # programs read `content[0].text`
                self._open(_empty("text"))
            self._close()
            message.stop_reason, message.stop_sequence = self._reason(reply), answer.stop_string
            message.usage = _usage(reply.record, len(answer.pieces))
            message.usage.output_tokens_details = {"thinking_tokens": answer.reasoning_tokens}
        message.memory, message.warnings = reply.memory, list(reply.warnings) or None
        delta = message.model_dump(include={"stop_reason", "stop_sequence"})
        rest = message.model_dump(include={"usage", "memory", "warnings"})
        self._emit("message_delta", delta=delta, **rest)
        self._emit("message_stop")

    def _reason(self, reply: Reply) -> StopReason:
        answer = reply.answers[0]
        if answer.finish_reason == "length":
            had_room = reply.record.max_new_tokens >= (
                self._max_tokens or reply.resolved.max_new_tokens
            )
            return "max_tokens" if had_room else "model_context_window_exceeded"
        if answer.stop_string:
            return "stop_sequence"
        return "tool_use" if answer.tool_calls else "end_turn"

    def _open(self, block: ThinkingBlock | TextBlock | ToolUseBlock) -> None:
        self._close()
        index = len(self.message.content)
        self._emit("content_block_start", index=index, content_block=block)
        self.message.content.append(block)

    def _close(self) -> None:
        if not self.message.content:
            return
        block, text, self._texts = self.message.content[-1], "".join(self._texts), []
        if isinstance(block, TextBlock):
            block.text = text
        elif isinstance(block, ToolUseBlock):
            # Of a cut call, the arguments that are whole, as a client reads them from a stream.
            block.input = from_json(text.strip() or "{}", allow_partial=True)
        else:
            block.thinking, omitted = ("", text) if self._omits_thinking else (text, "")
            block.signature = signature(omitted)
            self._emit_delta("signature_delta", "signature", block.signature)
        self._emit("content_block_stop", index=len(self.message.content) - 1)

    def _emit_delta(self, kind: str, key: str, text: str) -> None:
        index = len(self.message.content) - 1
        self._emit("content_block_delta", index=index, delta={"type": kind, key: text})

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._streams:
            self._events.append(event({"type": kind, **fields}, kind))


def _empty(kind: str) -> ThinkingBlock | TextBlock:
    if kind == "thinking":
        return ThinkingBlock(type="thinking", thinking="", signature="")
    return TextBlock(type="text", text="")


def _usage(record: JobRecord, output_tokens: int) -> MessageUsage:
    return MessageUsage(
        input_tokens=record.prompt_tokens - record.cached_tokens,
        cache_read_input_tokens=record.cached_tokens,
        output_tokens=output_tokens,
    )
