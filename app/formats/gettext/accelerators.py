"""The marks of a menu's keys, as in `_File` and `E&xit`."""

import re

import polib

from ...text.placeholders import placeholders

_ACCELERATOR = r"(?<![\w&])(?:[^\W_]*{0}[^\W_]+)(?![\w;&])"


def markers_of(catalog: polib.POFile) -> str:
    """The signs with which this program marks accelerators: GTK's, Qt's, or none."""
    ids = [entry.msgid for entry in catalog]
    return "".join(
        sign
        for sign in "_&"
        if any(re.search(rf"(?:^|\s){sign}[A-Z][a-z]*\b(?![;_])", each) for each in ids)
    )


def accelerator_in(text: str, markers: str) -> int | None:
    """The place of the sign in `_File` or `E&xit`, but not in `file_name` or `R&D`."""
    for sign in markers:
        words = list(re.finditer(_ACCELERATOR.format(sign), text))
        if len(words) != 1 or re.search(r"[%{$/=(<]$", text[: words[0].start()]):
            continue
        head, tail = words[0][0].split(sign)
        is_word = sign == "&" or head.istitle() or 1 in (len(head), len(tail))
        if not head or (is_word and tail.islower()):
            return words[0].start() + len(head)
    return None


def with_accelerator(text: str, sign: str, key: str) -> str:
    """On the same letter, or else the first. Scripts that have no capitals show it in brackets."""
    kept = {at for start, end in placeholders(text) for at in range(start, end)}
    letters = [at for at, it in enumerate(text) if it.lower() != it.upper() and at not in kept]
    same = [at for at in letters if text[at].lower() == key.lower()]
    if not letters:
        stem = text.rstrip(".…:： ")
        return f"{stem}({sign}{key.upper()}){text[len(stem) :]}"
    at = next((at for at in same if not text[at - 1 : at].isalpha()), (same or letters)[0])
    return f"{text[:at]}{sign}{text[at:]}"
