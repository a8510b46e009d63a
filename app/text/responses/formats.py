"""The ways in which models write reasoning and tool calls, as the literal text around them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

TAG = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/]{3,40}\]")  # such as <tool_call> or [TOOL_CALLS]
NAME_CHARACTER = r"[A-Za-z0-9_.:/-]"  # of a tool's name
CALL_ID = "\0"  # stands in a format for an id that the model makes up
CALL_ID_PATTERN = "[A-Za-z0-9]{9}"  # Mistral's templates take no other
CALL_ANNOUNCEMENT = "<|python_tag|>"  # Llama 3.1 may write it first, though its template does not


@dataclass(frozen=True, slots=True)
class Delimiters:
    """The text before a region, and after it."""

    opening: str
    closing: str


@dataclass(frozen=True, slots=True)
class KeyValues:
    """Arguments that are written one by one, as in `<parameter=KEY>VALUE</parameter>`."""

    first: str  # before the first key
    separator: str  # before each other key
    value: Delimiters  # around JSON; the opening follows the key
    string: Delimiters  # around a string that is written as it is


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls as `opening NAME before_arguments ARGUMENTS (between NAME ...)* closing`."""

    opening: str
    before_arguments: str
    between: str | None  # None if a turn can have only one call
    closing: str
    key_values: KeyValues | None = None  # None if the arguments are a JSON object

    @property
    def tag(self) -> str | None:
        """The tag that starts the calls. Without one, only a reply's start can be a call."""
        found = TAG.match(self.opening)
        return found[0] if found else None

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """These names and arguments, in a format whose arguments are JSON."""
        written = [
            name + self.before_arguments + json.dumps(arguments, ensure_ascii=False)
            for name, arguments in calls
        ]
        between = self.between or self.closing + self.opening
        return (self.opening + between.join(written) + self.closing).replace(CALL_ID, "a" * 9)


def json_between(opening: str, closing: str) -> CallFormat:
    """The format in which each call is an object with a name and arguments, between two tags."""
    first, last = opening + '{"name": "', "}" + closing
    return CallFormat(first, '", "arguments": ', f"{last}\n{first}", last)


# Hermes's and Qwen's format. More models know it than any other, so it also serves those with none.
PLAIN = json_between("<tool_call>\n", "\n</tool_call>")
# Small models often leave its tags out.
UNTAGGED = CallFormat('{"name": "', PLAIN.before_arguments, None, "}")


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """What a model's templates say about its responses. By default, nothing."""

    reasoning: Delimiters | None = None
    answer: Delimiters | None = None
    calls: CallFormat | None = None
    lists_tools: bool = False  # the chat template tells the model of its tools
    shows_calls: bool = False  # it writes out the calls of earlier turns
    short_ids: bool = False  # it insists on ids of nine characters
