"""Regular expressions that look for many texts at once."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix


def any_of(texts: Iterable[str]) -> str:
    """A pattern shaped as a trie, so that a thousand texts cost no more to look for than one.

    Where one text starts with another, it matches only the shorter.
    """
    ordered = sorted(texts)
    if not ordered:
        return "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071
    if ordered[0] == shared:
        return re.escape(shared)
    groups = groupby((text[len(shared) :] for text in ordered), key=lambda text: text[0])
    return f"{re.escape(shared)}(?:{'|'.join(any_of(group) for _, group in groups)})"
