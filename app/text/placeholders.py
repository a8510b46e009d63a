"""What is not prose in a plain text: placeholders, addresses and code."""

from collections.abc import Iterator

import regex

from .paragraphs import Span

_KEPT = regex.compile(
    r"\{\{.{0,200}?\}\}|\{%.{0,200}?%\}|\$?\{[\w.:!]*\}|%(?:\(\w+\))?[sd]|https?://\S+[\w/]|`[^`]+`"
)


def placeholders(text: str) -> Iterator[Span]:
    """Each run of the text that a translation must have as it is, in order."""
    return (Span(*found.span()) for found in _KEPT.finditer(text))
