"""Conversations, through the model's own chat template, which transformers runs in a sandbox."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from ..errors import InvalidRequestError, TemplateError
from ..pictures import Picture
from ..text.tokenizer import Tokenizer, still_escaped, unescaped
from .effort import reasoning_controls
from .formats import CallFormat, Calls, ChatFormat, Layout, layout_after, response_parser
from .history import Turn, presentations
from .parts import PICTURE, Contents, PictureMarkup, numbered, order_in, ways_to_give
from .tools import Toolbox

_SYSTEM_ROLES = ("system", "developer")
# A key for `Message.extra`: this system message is never moved to the start of the conversation.
IN_PLACE = "in_place"


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict)  # its other keys, such as `name`
    pictures: Sequence[Picture] = ()  # one for each `PICTURE` in the content

    @property
    def text(self) -> str:
        return self.content.replace(PICTURE, " ")


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt that goes through the chat template."""

    messages: Sequence[Message]

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in message.pictures]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """How a conversation is rendered. With neither flag, a final assistant message is continued."""

    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    escape: bool = True  # keep special-token text as text
    format: ChatFormat = field(default_factory=ChatFormat)
    tools: Toolbox | None = None
    answer_has_grammar: bool = False
    separate_reasoning: bool | None = None


@dataclass(frozen=True, slots=True)
class Rendered:
    """A conversation as the text of a prompt."""

    text: str
    continues: bool  # it ends within a message
    layout: Layout  # of the response
    warnings: Sequence[str] = ()
    pictures: Sequence[int] = ()  # for each placeholder, its place in `Conversation.pictures`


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


def render(
    tokenizer: Tokenizer,
    conversation: Conversation,
    options: ChatOptions,
    markup: PictureMarkup | None = None,
) -> Rendered:
    """Apply the chat template. Only a vision model has a `markup`.

    If it refuses the messages or has no place for one, as Mistral's does with a second system
    message or two user turns in a row, messages are merged and it is tried again. If that fails
    too, tools and their calls are put into the messages' text.
    """
    if not (template := str(tokenizer.pretrained.chat_template or "")):
        raise TemplateError("this model has no chat template; send plain text instead")
    messages, arguments = _ending(conversation.messages, options)
    variables, ending = reasoning_controls(options.variables, template, options.format.channels)
    unread = [name[:64] for name in variables if name not in template][:5]
    warnings = [
        f"The chat template does not read {name!r}, so it had no effect." for name in unread
    ]
    turns = [_turn(message, template) for message in messages]
    tools = list(options.tools.definitions if options.tools else ())
    if options.escape:
        turns = [_escaped_turn(tokenizer, turn) for turn in turns]
        tools, variables = _escaped(tokenizer, tools), _escaped(tokenizer, variables)
    turns = numbered(turns) if (pictures := len(conversation.pictures)) else turns
    forms = [*ways_to_give(markup, pictures > 0)]
    problem, continues = "it leaves out a message", arguments["continue_final_message"]
    for way in presentations(turns, tools, options.format, _own_format_fits(options)):
        apply = partial(
            tokenizer.pretrained.apply_chat_template,
            tokenize=False,
            **({"tools": way.tools} if way.tools else {}),
            **arguments,
            **variables,
        )
        arranged = _arrangements(way.turns, continues)
        for attempt, contents in ((each, form) for each in arranged for form in forms):
            try:
                text = still_escaped(apply(contents.of(attempt)))
            except Exception as error:
                problem = unescaped(str(error))[:200]
                continue
            if markup and text.count(markup.placeholder) < pictures:
                problem = "it leaves out a picture"
            elif _has_a_place_for_each(apply, contents, attempt):
                text += ending * arguments["add_generation_prompt"]
                begun = messages[-1].content if continues else None
                layout = _layout(text, begun, way.calls, options)
                return Rendered(text, continues, layout, warnings, order_in(attempt))
    raise TemplateError(f"the model's chat template cannot take these messages: {problem}")


def _layout(
    prompt: str, begun: str | None, form: CallFormat | None, options: ChatOptions
) -> Layout:
    own, calls = options.format, _calls(form, options)
    layout = layout_after(prompt, begun, own, calls)
    separate = options.separate_reasoning
    if separate is None:  # where the text would not show what is reasoning
        separate = own.hides_delimiters or (layout.reasoning_is_open and begun is None)
    if separate:
        return layout
    return layout_after(prompt, begun, replace(own, reasoning=None, answer=None), calls)


def _own_format_fits(options: ChatOptions) -> bool:
    """Whether the grammar can hold this request's calls in the model's own format."""
    if not (options.tools and (form := options.format.calls)):
        return True
    is_marked = form.tag or (options.format.channels and options.format.channels.calls)
    if options.answer_has_grammar and not (is_marked or options.tools.required):
        return False  # an answer in JSON could not be told from a call
    return not form.key_values or all(tool.fits_key_values for tool in options.tools.allowed)


def _calls(form: CallFormat | None, options: ChatOptions) -> Calls | None:
    if not (form and options.tools):
        return None
    free = not (options.tools.required or options.answer_has_grammar)
    after_text = free and form.tag and response_parser()
    return Calls(options.tools, form, lead=not after_text, beside_free_text=free)


def _ending(
    messages: Sequence[Message], options: ChatOptions
) -> tuple[Sequence[Message], dict[str, Any]]:
    """The messages to render, and the two flags that say how the prompt ends."""
    last, continuing = messages[-1], options.continue_final_message
    is_reply = last.role == "assistant" and "tool_calls" not in last.extra
    if continuing is None:
        continuing = is_reply and options.add_generation_prompt is None
    if continuing and is_reply and not last.content.strip() and len(messages) > 1:
        # To continue nothing is to start a reply. transformers would cut into the turn's header.
        return messages[:-1], {"continue_final_message": False, "add_generation_prompt": True}
    opening = not continuing and options.add_generation_prompt is not False
    return messages, {"continue_final_message": continuing, "add_generation_prompt": opening}


def _turn(message: Message, template: str) -> Turn:
    turn = {"role": message.role, "content": message.content, **message.extra}
    if message.role == "developer" and "developer" not in template:
        turn["role"] = "system"
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):
        turn.setdefault("thinking" if ".thinking" in template else "reasoning_content", reasoning)
    return turn


def _escaped_turn(tokenizer: Tokenizer, turn: Turn) -> Turn:
    # Templates look for tags in earlier replies, such as to remove their reasoning.
    content = tokenizer.escape(turn["content"], keep_tags=turn["role"] == "assistant")
    return {**_escaped(tokenizer, turn | {"content": ""}), "content": content}


def _escaped(tokenizer: Tokenizer, value: Any) -> Any:
    if isinstance(value, str):
        return tokenizer.escape(value)
    if isinstance(value, Mapping):
        return {_escaped(tokenizer, key): _escaped(tokenizer, each) for key, each in value.items()}
    return [_escaped(tokenizer, each) for each in value] if isinstance(value, list) else value


def _has_a_place_for_each(
    apply: Callable[[list[Turn]], str], contents: Contents, turns: Sequence[Turn]
) -> bool:
    """Whether the template shows every call and message but earlier replies, which it may drop.

    It may also edit what it shows, so it is asked again with a label in place of each content.
    """
    labelled = [
        turn if "tool_calls" in turn else turn | {"content": f"tokenmill{place}x"}
        for place, turn in enumerate(turns)
    ]
    try:
        text = apply(contents.of(labelled))
    except Exception:  # it wants contents of some form, and so it reads them
        return True
    shown = set(re.findall(r"tokenmill\d+x", text.lower()))
    called = [call["function"]["name"] for turn in turns for call in turn.get("tool_calls", ())]
    return all(name in text for name in called[-1:]) and all(
        turn["content"] in shown for turn in labelled if turn["role"] != "assistant"
    )


def _arrangements(turns: Sequence[Turn], continues: bool) -> Iterator[list[Turn]]:
    """The turns as they are; with one system message; and with that as the user's words."""
    yield list(turns)
    others = [place for place, turn in enumerate(turns) if turn["role"] not in _SYSTEM_ROLES]
    start, end = others[0] if others else len(turns), len(turns) - continues
    if others and turns[others[-1]]["role"] == "assistant":
        end = others[-1]  # what follows the last reply is all that there is to answer
    system, rest = list(turns[:start]), list[Turn]()
    for place, turn in enumerate(turns[start:], start):
        moves = turn["role"] in _SYSTEM_ROLES and place < end and not turn.get(IN_PLACE)
        (system if moves else rest).append(turn)
    if system:
        yield [system[0] | {"content": _joined(system)}, *_merged(rest)]
    yield _merged(turns)


def _joined(turns: Sequence[Turn]) -> str:
    return "\n\n".join(turn["content"] for turn in turns)


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    def role_of(turn: Turn) -> object:
        if turn["role"] == "tool" or "tool_calls" in turn:
            return object()  # each stands alone
        return "user" if turn["role"] in _SYSTEM_ROLES else turn["role"]

    merged = []
    for role, group in groupby(turns, key=role_of):
        run = list(group)
        joined = {"role": role, "content": _joined(run)}
        merged.append(run[-1] | joined if isinstance(role, str) else run[-1])
    return merged
