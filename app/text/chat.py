"""Conversations, through the model's own chat template, which transformers runs in a sandbox."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ..errors import TemplateError
from .tokenizer import Tokenizer, unescaped


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt that goes through the chat template."""

    messages: Sequence[Message]


def render(tokenizer: Tokenizer, conversation: Conversation, escape: bool = True) -> str:
    """The prompt's text, special tokens included. A final assistant message is continued.

    If the template refuses the messages or has no place for one, as Mistral's does with a system
    message or two user turns in a row, neighbouring messages are merged and it is tried again.
    """
    if not tokenizer.pretrained.chat_template:
        raise TemplateError("this model has no chat template; send plain text instead")
    messages, problem = conversation.messages, "it leaves out a message"
    if escape:  # templates look for tags in earlier replies, such as to remove their reasoning
        messages = [
            replace(each, content=tokenizer.escape(each.content, each.role == "assistant"))
            for each in messages
        ]
    for attempt in (messages, _merged(messages)):
        try:
            text = _apply(tokenizer, attempt)
            if _has_a_place_for_each(tokenizer, attempt):
                return text
        except Exception as error:
            problem = unescaped(str(error))[:200]
    raise TemplateError(f"the model's chat template cannot take these messages: {problem}")


def _apply(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    continuing = messages[-1].role == "assistant"
    text: str = tokenizer.pretrained.apply_chat_template(
        [{"role": message.role, "content": message.content} for message in messages],
        tokenize=False,
        add_generation_prompt=not continuing,
        continue_final_message=continuing,
    )
    return text


def _has_a_place_for_each(tokenizer: Tokenizer, messages: Sequence[Message]) -> bool:
    """Whether the template shows every message but earlier replies, which it may rightly drop.

    It may also edit what it shows, so it is asked again with a label in place of each content.
    """
    labelled = [replace(each, content=f"tokenmill{place}x") for place, each in enumerate(messages)]
    shown = set(re.findall(r"tokenmill\d+x", _apply(tokenizer, labelled).lower()))
    return all(each.content in shown for each in labelled if each.role != "assistant")


def _merged(messages: Sequence[Message]) -> list[Message]:
    runs = groupby(messages, key=lambda each: "user" if each.role == "system" else each.role)
    return [Message(role, "\n\n".join(each.content for each in run)) for role, run in runs]
