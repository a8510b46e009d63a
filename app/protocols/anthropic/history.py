"""A conversation of blocks as a chat's messages, and the tools that it leaves the model with."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ...chat import IN_PLACE
from ...errors import InvalidRequestError
from ...service.inputs import MOST_CALLS
from ...validation import at_most
from .schema import (
    AssistantTurn,
    CustomTool,
    ImageBlock,
    ImageSource,
    KeptTurns,
    MessagesBody,
    SystemTurn,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)

Message = dict[str, Any]  # as in a chat's body

_SIGNED = "tokenmill:"
# Claude Code starts its system prompt with this line for Anthropic's accounts. It varies between
# requests, so nothing after it would be found in the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def signature(omitted: str) -> str:
    """A thinking block's signature, in which the caller hands back what it was not shown."""
    return _SIGNED + base64.b64encode(omitted.encode()).decode()


def blocks_of(content: str | list[Any] | None) -> list[Any]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content or []


def chat_messages(body: MessagesBody) -> list[Message]:
    """The system prompt and the turns. Neighbours of one role count as one turn."""
    system = _joined(_BILLING.sub("", block.text) for block in blocks_of(body.system))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    called: set[str] = set()
    last_asked = max((n for n, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    shown = [
        turn
        for place, turn in enumerate(body.messages)
        if not isinstance(turn, SystemTurn)
        or (_text(turn.content) and (turn.clear_at != "next_user_message" or place >= last_asked))
    ]
    for role, group in groupby(shown, key=lambda turn: turn.role):
        turns: list[Any] = list(group)
        blocks = [block for turn in turns for block in blocks_of(turn.content)]
        if role == "assistant":
            called |= {block.id for block in blocks if isinstance(block, ToolUseBlock)}
            messages.append(_reply(turns, blocks))
        elif role == "user":
            messages += _results_and_words(blocks, called)
        else:  # moved to the start, it would change the prefix that is cached
            messages.append({"role": role, "content": _text(blocks), IN_PLACE: True})
    for edit in body.context_management.edits if body.context_management else ():
        if isinstance(edit.keep, KeptTurns) and edit.keep.type == "thinking_turns":
            _clear_thinking(messages, edit.keep.value)
    return messages


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def _text(content: str | list[Any] | None) -> str:
    return _joined(block.text for block in blocks_of(content) if isinstance(block, TextBlock))


def _reply(turns: Sequence[AssistantTurn], blocks: Sequence[Any]) -> Message:
    # A reply's blocks are pieces of one text, which citations may part within a sentence.
    texts = (
        "".join(block.text for block in blocks_of(turn.content) if isinstance(block, TextBlock))
        for turn in turns
    )
    thought = _joined(_thought(block) for block in blocks if isinstance(block, ThinkingBlock))
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, ToolUseBlock)
    ]
    at_most("messages", len(calls), MOST_CALLS, what="the `tool_use` blocks of one turn")
    message = {"role": "assistant", "content": _joined(texts), "tool_calls": calls}
    return message | {"reasoning": thought} if thought else message


def _thought(block: ThinkingBlock) -> str:
    if block.thinking or not (block.signature or "").startswith(_SIGNED):
        return block.thinking
    try:
        return base64.b64decode((block.signature or "")[len(_SIGNED) :], validate=True).decode()
    except ValueError:
        raise InvalidRequestError.about(
            "{messages} has a `thinking` block with an invalid `signature`; send it back unchanged"
        ) from None


def _results_and_words(blocks: list[Any], called: set[str]) -> Iterator[Message]:
    """The user's turn. Chat templates want the results straight after their calls."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        if result.tool_use_id not in called:
            raise InvalidRequestError.about(
                "{messages} has a `tool_result` whose `tool_use_id`, {id!r}, is that of no earlier "
                "`tool_use`",
                id=result.tool_use_id[:64],
            )
        failed = result.is_error or result.status == "failed"
        content = _parts(blocks_of(result.content), "Error: " if failed else "")
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    words = _parts([block for block in blocks if not isinstance(block, ToolResultBlock)])
    if words or not results:
        yield {"role": "user", "content": words}


def _parts(blocks: Sequence[Any], opening: str = "") -> list[dict[str, Any]]:
    """Blocks of texts, pictures and tools that were found, as a chat message's parts."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": opening}] if opening else []
    for are_pictures, run in groupby(blocks, key=lambda block: isinstance(block, ImageBlock)):
        if are_pictures:
            parts += [{"type": "image_url", "image_url": _url(block.source)} for block in run]
        elif text := _joined(
            block.text if isinstance(block, TextBlock) else f"{block.tool_name} can now be called."
            for block in run
        ):
            parts.append({"type": "text", "text": text})
    return parts


def _url(source: ImageSource) -> str:
    return f"data:;base64,{source.data or ''}" if source.type == "base64" else source.url or ""


def _clear_thinking(messages: Sequence[Message], kept: int) -> None:
    """Leave thinking only in the last turns that have any. A turn lasts through its calls."""
    has_thought = False
    for message in reversed(messages):
        if message["role"] == "user":
            kept, has_thought = kept - has_thought, False
        elif kept > 0:
            has_thought |= "reasoning" in message
        else:
            message.pop("reasoning", None)


def offered_tools(body: MessagesBody) -> dict[int, dict[str, Any]]:
    """The tools that the model is told of, as a chat's, by their places in `tools`."""
    tools = body.tools or []
    offered = {tool.name: not tool.defer_loading for tool in tools}
    for name, is_offered in _tool_changes(body):
        if is_offered and name not in offered:
            raise InvalidRequestError.about(
                "{messages} refers to the tool {name!r}, which is not among {tools}", name=name[:64]
            )
        offered[name] = is_offered
    return {place: _function(tool) for place, tool in enumerate(tools) if offered[tool.name]}


def _tool_changes(body: MessagesBody) -> Iterator[tuple[str, bool]]:
    for block in (block for turn in body.messages for block in blocks_of(turn.content)):
        if isinstance(block, ToolChangeBlock):
            yield block.tool.name, block.type == "tool_addition"
        elif isinstance(block, ToolResultBlock):
            found = blocks_of(block.content)
            yield from ((x.tool_name, True) for x in found if isinstance(x, ToolReferenceBlock))


def _function(tool: CustomTool) -> dict[str, Any]:
    examples = [
        f"Example input: {json.dumps(each, ensure_ascii=False)}"
        for each in tool.input_examples or ()
    ]
    description = _joined([tool.description or "", *examples]) or None
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}
