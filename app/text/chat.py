"""Conversations, through the model's own chat template, which transformers runs in a sandbox."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from ..errors import InvalidRequestError, TemplateError
from .tokenizer import Tokenizer, unescaped


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict)  # its other keys, such as `name`


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt that goes through the chat template."""

    messages: Sequence[Message]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """How a conversation is rendered. With neither flag, a final assistant message is continued."""

    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    escape: bool = True  # keep special-token text as text


@dataclass(frozen=True, slots=True)
class Rendered:
    """A conversation as the text of a prompt."""

    text: str
    continues: bool  # it ends within a message
    warnings: Sequence[str] = ()


def check_options(tokenizer: Tokenizer, options: ChatOptions) -> None:
    if options.continue_final_message and options.add_generation_prompt:
        raise InvalidRequestError.about(
            "{continue_final_message} and {add_generation_prompt} cannot both be true"
        )
    if options.variables:  # these would go to transformers itself, not to the template
        own = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        reserved = {*own, "self", "messages", "conversations"} - {"documents"}
        if names := sorted(reserved & options.variables.keys()):
            raise InvalidRequestError.about(
                "{chat_template_kwargs} cannot set {name!r}", name=names[0]
            )


def render(tokenizer: Tokenizer, conversation: Conversation, options: ChatOptions) -> Rendered:
    """Apply the chat template.

    If it refuses the messages or has no place for one, as Mistral's does with a system message or
    two user turns in a row, neighbouring messages are merged and it is tried again.
    """
    if not (template := str(tokenizer.pretrained.chat_template or "")):
        raise TemplateError("this model has no chat template; send plain text instead")
    messages, arguments = _ending(conversation.messages, options)
    if "developer" not in template:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    unread = [name[:64] for name in options.variables if name not in template][:5]
    warnings = [
        f"The chat template does not read {name!r}, so it had no effect." for name in unread
    ]
    arguments |= _escaped(tokenizer, options.variables) if options.escape else options.variables
    if options.escape:
        messages = [_escaped_message(tokenizer, message) for message in messages]
    problem = "it leaves out a message"
    for arrange in (list, _merged):
        attempt = arrange(messages)
        try:
            text = _apply(tokenizer, attempt, arguments)
        except Exception as error:
            problem = unescaped(str(error))[:200]
            continue
        if _has_a_place_for_each(tokenizer, attempt, arguments):
            return Rendered(text, arguments["continue_final_message"], warnings)
    raise TemplateError(f"the model's chat template cannot take these messages: {problem}")


def _ending(
    messages: Sequence[Message], options: ChatOptions
) -> tuple[Sequence[Message], dict[str, Any]]:
    """The messages to render, and the two flags that say how the prompt ends."""
    last, continuing = messages[-1], options.continue_final_message
    if continuing is None:
        continuing = last.role == "assistant" and options.add_generation_prompt is None
    if continuing and last.role == "assistant" and not last.content.strip() and len(messages) > 1:
        # To continue nothing is to start a reply. transformers would cut into the turn's header.
        return messages[:-1], {"continue_final_message": False, "add_generation_prompt": True}
    opening = not continuing and options.add_generation_prompt is not False
    return messages, {"continue_final_message": continuing, "add_generation_prompt": opening}


def _escaped_message(tokenizer: Tokenizer, message: Message) -> Message:
    # Templates look for tags in earlier replies, such as to remove their reasoning.
    content = tokenizer.escape(message.content, keep_tags=message.role == "assistant")
    return Message(message.role, content, _escaped(tokenizer, message.extra))


def _escaped(tokenizer: Tokenizer, value: Any) -> Any:
    if isinstance(value, str):
        return tokenizer.escape(value)
    if isinstance(value, Mapping):
        return {_escaped(tokenizer, key): _escaped(tokenizer, each) for key, each in value.items()}
    return [_escaped(tokenizer, each) for each in value] if isinstance(value, list) else value


def _apply(tokenizer: Tokenizer, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
    turns = [{"role": each.role, "content": each.content, **each.extra} for each in messages]
    text: str = tokenizer.pretrained.apply_chat_template(turns, tokenize=False, **arguments)
    return text


def _has_a_place_for_each(
    tokenizer: Tokenizer, messages: Sequence[Message], arguments: Mapping[str, Any]
) -> bool:
    """Whether the template shows every message but earlier replies, which it may rightly drop.

    It may also edit what it shows, so it is asked again with a label in place of each content.
    """
    labelled = [replace(each, content=f"tokenmill{place}x") for place, each in enumerate(messages)]
    try:
        shown = set(re.findall(r"tokenmill\d+x", _apply(tokenizer, labelled, arguments).lower()))
    except Exception:  # it wants contents of some form, and so it reads them
        return True
    return all(each.content in shown for each in labelled if each.role != "assistant")


def _merged(messages: Sequence[Message]) -> list[Message]:
    def role_of(message: Message) -> str:
        return "user" if message.role in ("system", "developer") else message.role

    runs = [(role, list(run)) for role, run in groupby(messages, key=role_of)]
    return [Message(role, "\n\n".join(m.content for m in run), run[-1].extra) for role, run in runs]
