"""Plain text, as a format."""

from ..text.paragraphs import Prose
from ..text.segments import Passage, plain


def passages(text: str) -> list[Passage]:
    """Each paragraph, heading, list item and table cell."""
    prose = Prose(text)
    return [Passage(*span, [prose.read(span)], plain) for span in prose.paragraphs]
