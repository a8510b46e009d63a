"""Conversations, through the model's own chat template, which transformers runs in a sandbox."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import TemplateError


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt that goes through the chat template."""

    messages: Sequence[Message]


def render(tokenizer: Any, conversation: Conversation) -> str:
    """The prompt, special tokens included. A final assistant message is continued.

    Where the template refuses or drops a message, as Mistral's does with a system message or two
    user turns in a row, neighbouring messages are merged and it is tried again.
    """
    if not tokenizer.chat_template:
        raise TemplateError("this model has no chat template; send plain text instead")
    messages, problem = conversation.messages, "it leaves out a message"
    for attempt in (messages, _merged(messages)):
        continuing = attempt[-1].role == "assistant"
        try:
            text: str = tokenizer.apply_chat_template(
                [{"role": message.role, "content": message.content} for message in attempt],
                tokenize=False,
                add_generation_prompt=not continuing,
                continue_final_message=continuing,
            )
        except Exception as error:
            problem = str(error)[:200]
            continue
        # Templates may rightly shorten earlier replies, such as by removing their reasoning.
        if _contains_all(text, [message for message in attempt if message.role != "assistant"]):
            return text
    raise TemplateError(f"the model's chat template cannot take these messages: {problem}")


def _contains_all(text: str, messages: Sequence[Message]) -> bool:
    return all(message.content.strip() in text for message in messages)


def _merged(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        role = "user" if message.role == "system" else message.role
        if merged and merged[-1].role == role:
            merged[-1] = Message(role, f"{merged[-1].content}\n\n{message.content}")
        else:
            merged.append(Message(role, message.content))
    return merged
