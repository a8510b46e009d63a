"""Pictures within messages, in a form that the chat template has a place for.

Until the template is applied, a picture is a mark in its message's text. So it follows that text
wherever messages are merged or moved.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from ..text.tokenizer import secret_mark
from .history import Turn

PICTURE = secret_mark()
_NUMBERED = re.compile(rf"{PICTURE}(\d+);")


class PictureMarkup(NamedTuple):
    """What a model's chat template writes for a picture."""

    whole: str
    placeholder: str  # the token in it that stands for the picture itself


def numbered(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with each mark followed by its place among all the pictures."""
    numbers = count()
    return [
        turn | {"content": re.sub(PICTURE, lambda _: f"{PICTURE}{next(numbers)};", turn["content"])}
        for turn in turns
    ]


def order_in(turns: Sequence[Turn]) -> list[int]:
    return [int(number) for turn in turns for number in _NUMBERED.findall(turn["content"])]


class Contents(NamedTuple):
    """One way to give the template its messages' contents."""

    markup: str = ""
    user_pictures_as_parts: bool = False
    all_as_parts: bool = False

    def of(self, turns: Sequence[Turn]) -> list[Turn]:
        return [turn | {"content": self._content(turn)} for turn in turns]

    def _content(self, turn: Turn) -> Any:
        first, *others = _NUMBERED.split(turn["content"])[::2]
        is_listed = self.user_pictures_as_parts and others and turn["role"] == "user"
        if not (is_listed or self.all_as_parts):
            return self.markup.join([first, *others])
        parts = [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            parts += [{"type": "image"}, *[{"type": "text", "text": text}] * bool(text)]
        return parts


def ways_to_give(markup: PictureMarkup | None, has_pictures: bool) -> Iterator[Contents]:
    """Best first. Templates have a place for the user's pictures, and seldom for a tool's.

    Some were written for text alone, and some read nothing but lists of parts.
    """
    if markup and has_pictures:
        yield Contents(markup.whole, user_pictures_as_parts=True)
    yield Contents(markup.whole if markup else "")
    if markup:
        yield Contents(all_as_parts=True)
