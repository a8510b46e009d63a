"""`tokenmill chat`: a conversation in the terminal, with the model in this process."""

import asyncio
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ..chat import PICTURE, Conversation, Message
from ..errors import ROW_ERRORS, ContextLengthError, InvalidRequestError, PictureError
from ..llm import AsyncLLM
from ..llm.arguments import parameters_from
from ..pictures import Picture
from ..service.calls import Call, Dialect
from ..service.outputs import StreamFrame
from ..service.prepare.pictures import vision_of
from ..service.results import Frames
from ..settings import Settings
from ..validation import check_json
from .flags import parameters_flag, suggestion

HELP = '''\
/system TEXT      set the system prompt; alone, remove it
/set NAME VALUE   set a parameter, as in /set temperature 0.7; null unsets it; alone, list them
/picture PATH     attach a picture to the next message; alone, remove those attached
/retry            answer the last message again
/undo             forget the last message and its reply
/clear            start a new conversation
/bye              leave, as Ctrl-D does
"""               begin or end a message of several lines; a pasted text needs none
Ctrl-C stops a reply. The arrow keys edit a line, and recall earlier ones.'''
QUOTES = '"""'
PROMPT_SHARE = 0.75  # of the context; the rest is kept for the reply
CONTINUATION_TOKENS = 256  # a model that was not taught to chat may never end

_LISTED = ("/help", "/?", *re.findall(r"^/\w+", HELP, re.MULTILINE))
_COMMAND = re.compile(r"(/[\w?]+)(?:\s+(.*))?", re.DOTALL)  # so a path is a message
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(settings: Settings, parameters: str, system: str) -> int:
    """The exit status, which is 1 if a piped line got no reply."""
    given = parameters_flag(parameters)
    for stream in (sys.stdin, sys.stdout):
        with suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    llm = AsyncLLM(settings)
    try:
        asyncio.run(llm.check(parameters_from(given)))
        chat = TerminalChat(llm, given)
        chat.set_system(check_json(system))
        return _converse(chat) if sys.stdin.isatty() else _answer_lines(chat)
    except BrokenPipeError:  # as after `| head`; the last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        asyncio.run(llm.stop())


@dataclass(slots=True)
class Turn:
    """A message, and as much of its reply as has been shown."""

    message: str
    pictures: Sequence[Picture] = ()
    reply: str = ""


class TerminalChat:
    """The conversation so far. Each turn has an event loop of its own, which Ctrl-C ends."""

    def __init__(self, llm: AsyncLLM, parameters: dict[str, Any]) -> None:
        self.llm, self.info, self.parameters = llm, llm.info, parameters
        self.system, self.turns = "", list[Turn]()
        self.attached: list[Picture] = []  # for the next message

    def set_system(self, text: str) -> None:
        if text and not self.info.features.chat:
            raise InvalidRequestError("this model has no chat template, and so no system prompt")
        self.system = text

    def set_parameter(self, name: str, text: str) -> None:
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        changed = self.parameters | {name: value}
        asyncio.run(self.llm.check(parameters_from(changed)))
        self.parameters = {key: each for key, each in changed.items() if each is not None}

    def attach(self, paths: Sequence[Path]) -> None:
        """Read and decode them now, so that a bad one costs no message."""
        info, pictures = self.info, [Picture(path) for path in paths]
        if not info.features.chat:
            raise PictureError("this model has no chat template, which pictures need")
        vision_of(self.llm.model, len(self.attached) + len(pictures))
        for path, picture in zip(paths, pictures, strict=True):
            try:
                picture.open(info.max_picture_bytes, info.max_picture_pixels).decode()
            except PictureError as error:
                raise PictureError(f"{path.name} is not attached: {error}") from None
        self.attached += pictures

    def say(self, message: str) -> None:
        """Its pictures go with it even if it is refused, or they might spoil the next one too."""
        turn, self.attached = Turn(message, self.attached), []
        try:
            self.answer(turn)
        finally:
            if turn.pictures and not turn.reply:
                note("The message got no reply, and its pictures are no longer attached.")

    def answer(self, turn: Turn, again: bool = False) -> None:
        """Show the reply. A turn that ends before any text leaves the history as it was."""
        earlier = self.turns[: -1 if again else None] if self.info.features.chat else []
        turns, screen = [*earlier, turn], Screen()
        try:
            asyncio.run(self._stream(turns, screen))
        finally:
            if turns[-1].reply:
                self.turns = turns
            screen.end_line()

    async def _stream(self, turns: list[Turn], screen: "Screen") -> None:
        chats, before = self.info.features.chat, len(turns)
        prompt = await self._fitted(turns) if chats else turns[-1].message
        limit = None if chats else CONTINUATION_TOKENS
        defaults = {"separate_reasoning": True, "max_new_tokens": limit}
        dialect = Dialect(defaults, keeps_stop_string=False, limit_yields=True)
        parameters = parameters_from(self.parameters | {"details": True})
        frames = Frames(call := Call([prompt], parameters, stream=True, dialect=dialect))
        await self.llm.start()
        async with self.llm.submit(call) as updates:
            if forgotten := before - len(turns):
                note(
                    f"The context is full, so the oldest turns are forgotten: {forgotten} of them."
                )
            async for update in updates:
                for frame in frames.of(update):
                    turns[-1].reply += "" if frame.token.special else frame.token.text
                    screen.show(frame)

    async def _fitted(self, turns: list[Turn]) -> Conversation:
        """Drop the oldest turns that leave a reply no room.

        Half of them go at once, since the prefix cache loses all that follows a dropped turn.
        """
        info, parameters = self.info, parameters_from(self.parameters)
        context = min(info.max_total_tokens, info.max_batch_total_tokens)
        room = info.max_input_tokens
        room = room if info.features.seq2seq else min(room, int(PROMPT_SHARE * context))
        while len(turns) > 1:
            if sum(len(turn.pictures) for turn in turns) <= info.max_pictures:
                with suppress(ContextLengthError):
                    _, tokens = await self.llm.tokenize(self._conversation(turns), parameters)
                    if len(tokens) <= room:
                        break
            del turns[: len(turns) // 2]
        return self._conversation(turns)

    def _conversation(self, turns: list[Turn]) -> Conversation:
        messages = [Message("system", self.system)] if self.system else []
        for turn in turns:
            content = PICTURE * len(turn.pictures) + turn.message
            messages += [
                Message("user", content, pictures=turn.pictures),
                Message("assistant", turn.reply),
            ]
        return Conversation(messages[:-1])


class Screen:
    """One reply on its way out: the answer to stdout, and all the rest to stderr."""

    def __init__(self) -> None:
        self._reasoning = self._answering = False  # a line of that kind is open

    def show(self, frame: StreamFrame) -> None:
        if frame.reasoning:
            note(frame.reasoning if self._reasoning else f"Thinking: {frame.reasoning}", end="")
            self._reasoning = True
        if not frame.token.special:
            self._answer(frame.token.text)
        if not (details := frame.details):
            return
        for call in frame.tool_calls or ():
            self._answer("\n" * self._answering + call.model_dump_json())
        self._answering = True  # an empty reply is a line too
        self.end_line()
        for warning in frame.warnings or ():
            note(warning)
        if details.finish_reason == "length":
            note("The reply was cut at `max_new_tokens`, or at the end of the context.")
        timings = details.timings
        note(
            f"[tokens: {details.input_length} in ({timings.cached_tokens} cached), "
            f"{details.generated_tokens} out; first after {timings.first_token_ms:.0f} ms; "
            f"{timings.total_ms / 1000:.2f} s in all, {timings.tokens_per_second:.1f} tokens/s]"
        )

    def end_line(self) -> None:
        self._end_reasoning()
        if self._answering:
            self._answering = False
            print(flush=True)

    def _answer(self, text: str) -> None:
        if text:
            self._end_reasoning()
            self._answering = True
            print(printable(text), end="", flush=True)

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning = False
            note("\n")


def printable(text: str) -> str:
    """The text with its control characters spelled out, since a pipe may end in a terminal too."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def note(text: str, end: str = "\n") -> None:
    """Show what is no part of a reply, dimmed where a terminal can."""
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
    text = printable(text)
    print(f"\x1b[2m{text}\x1b[0m" if dim else text, end=end, file=sys.stderr, flush=True)


def _introduce(chat: TerminalChat) -> None:
    if not chat.info.features.chat:
        does = "answers" if chat.info.features.seq2seq else "continues"
        note(f"This model has no chat template, so it {does} each text by itself, with no history.")


def _answer_lines(chat: TerminalChat) -> int:
    """Every piped line is a message, even one that looks like a command."""
    _introduce(chat)
    status = 0
    for number, line in enumerate(sys.stdin, 1):
        try:
            if line.strip():
                chat.say(line.rstrip("\r\n"))
        except ROW_ERRORS as error:
            note(f"Line {number} got no reply: {error}")
            status = 1
    return status


def _converse(chat: TerminalChat) -> int:
    with suppress(ImportError):  # with it, `input` edits lines and recalls them
        import readline

        if "libedit" not in str(readline.__doc__):
            readline.parse_and_bind("set enable-bracketed-paste on")
    note(f"Chatting with {chat.info.model_id}. /help lists the commands, and Ctrl-D leaves.")
    _introduce(chat)
    while True:
        try:
            line = _read(">>> ")
            if command := _COMMAND.fullmatch(line.strip()):
                _obey(chat, command[1], "\n".join(_lines(command[2] or "")))
            elif (message := "\n".join(_lines(line))).strip():
                chat.say(message)
                note("")
        except EOFError:
            note("")
            return 0
        except KeyboardInterrupt:
            note("\nStopped. Ctrl-D leaves.")
        except ROW_ERRORS as error:
            note(f"Error: {error}")


def _read(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    note(prompt, end="")
    return input()


def _lines(first: str) -> Iterator[str]:
    """The lines of a message, which goes on to the closing quotes if it opens with them."""
    if not first.startswith(QUOTES):
        yield first
        return
    line = first.removeprefix(QUOTES) or _read("... ")
    while not line.rstrip().endswith(QUOTES):
        yield line
        line = _read("... ")
    if last := line.rstrip().removesuffix(QUOTES):
        yield last


def _paths(text: str) -> list[Path]:
    """A path as it was typed, or several as a terminal quotes the files that are dropped on it."""
    typed, dropped = [os.path.expanduser(text)], []  # noqa: PTH111
    with suppress(ValueError):  # an apostrophe in a name is no quote
        dropped = [*map(os.path.expanduser, shlex.split(text))]
    is_dropped = len(dropped) == 1 or any(map(os.path.isfile, dropped))
    return [*map(Path, dropped if is_dropped and not any(map(os.path.exists, typed)) else typed)]


def _obey(chat: TerminalChat, command: str, rest: str) -> None:
    match command, rest.split(maxsplit=1):
        case "/bye" | "/exit" | "/quit", []:
            raise EOFError
        case "/system", _:
            chat.set_system(rest)
            note("The system prompt is set." if rest else "There is no system prompt now.")
        case "/set", [name, value]:
            chat.set_parameter(name, value)
            note(json.dumps(chat.parameters, default=to_jsonable_python))
        case "/set", []:
            note(json.dumps(chat.parameters, default=to_jsonable_python))
        case "/picture", []:
            chat.attached.clear()
            note("No picture is attached now. /picture PATH attaches one.")
        case "/picture", _:
            chat.attach(_paths(rest))
            note(f"Pictures attached to the next message: {len(chat.attached)}.")
        case "/retry" | "/undo", [] if not chat.turns:
            note("There is no message yet.")
        case "/retry", []:
            chat.answer(replace(chat.turns[-1], reply=""), again=True)
            note("")
        case "/undo", []:
            chat.turns.pop()
            note("The last message and its reply are forgotten.")
        case "/clear", []:
            chat.turns.clear()
            chat.attached.clear()
            note("This is a new conversation.")
        case _ if command in _LISTED:
            note(HELP)
        case _:
            note(f"There is no command {command}{suggestion(command, _LISTED) or '; see /help'}")
