"""A catalog's entries as they are written.

polib reads the messages. Its writer would lose comments and change escapes, so translations are
put into the text as it was.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polib

from ...errors import DatasetError
from ..files import Edit

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LINE = re.compile(rf"(?:(?P<keyword>msg[a-z_]+(?:\[\d\])?)\s*)?(?P<string>{_STRING})")


@dataclass(slots=True)
class Entry:
    """Where an entry's parts are written."""

    comments: int
    start: int  # of `msgctxt` or `msgid`
    answer: int = 0  # of the first `msgstr`
    end: int = 0


def layout(text: str) -> tuple[list[Entry], str]:
    """The entries' places, and the lines for polib, which refuses comments that gettext takes."""
    entries: list[Entry] = []
    view, comments = [], 0
    for number, line in enumerate(re.finditer(r"([^\r\n]*)(?:\r\n?|\n|\Z)", text), 1):
        written = line[1].strip()
        if not written or written.startswith("#"):
            comments = line.end() if written.startswith("#~") else comments
            view.append("")
            continue
        found = _LINE.fullmatch(written)
        keyword = (found and found["keyword"]) or ""
        if keyword in ("msgctxt", "msgid") and (not entries or entries[-1].answer):
            entries.append(Entry(comments, line.start()))
        if not (found and entries):
            raise DatasetError(f"line {number} is not valid in a gettext file: {written!r:.80}")
        if keyword.startswith("msgstr") and not entries[-1].answer:
            entries[-1].answer = line.start()
        entries[-1].end, comments = line.end(1), line.end()
        view.append(" ".join(f"{keyword} {found['string']}".splitlines()))
    if entries and not entries[-1].answer:
        raise DatasetError("the last message has no msgstr; the file may be cut short")
    return entries, "\n".join(view) + "\n"


def parsed(view: str) -> polib.POFile:
    try:
        return polib.pofile(view, encoding="utf-8")
    except OSError as error:
        raise DatasetError(
            str(error).replace("Syntax error in po file", "a syntax error")
        ) from None


def is_header(ids: str) -> bool:
    return re.fullmatch(r'\s*msgid(?:\s*"")+\s*', ids) is not None


def written_answers(texts: Sequence[str], entry: polib.POEntry, newline: str) -> str:
    names = [f"msgstr[{n}]" for n in range(len(texts))] if entry.msgid_plural else ["msgstr"]
    return newline.join(f"{n} {_quoted(t, newline)}" for n, t in zip(names, texts, strict=True))


def _quoted(text: str, newline: str) -> str:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    return newline.join(f'"{polib.escape(it)}"' for it in [""] * (len(lines) != 1) + lines)


def flags_of(text: str, place: Entry) -> str:
    return " ".join(found[0] for found in _flag_lines(text, place))


def _flag_lines(text: str, place: Entry) -> Iterator[re.Match[str]]:
    return re.compile(r"#,[^\r\n]*(?:\r\n?|\n)").finditer(text, place.comments, place.start)


def marked_fuzzy(text: str, place: Entry, newline: str) -> list[Edit]:
    if "fuzzy" in flags_of(text, place):
        return []
    if lines := list(_flag_lines(text, place)):
        return [(lines[-1].start(), lines[-1].start() + 2, "#, fuzzy,")]
    return [(place.start, place.start, f"#, fuzzy{newline}")]


def header_edits(
    text: str, place: Entry | None, fields: dict[str, str], newline: str
) -> list[Edit]:
    """Some compilers skip a fuzzy header, and then know neither the encoding nor the plurals."""
    lines = "".join(f"{name}: {value}\n" for name, value in fields.items())
    answer = f"msgstr {_quoted(lines, newline)}"
    if not place:
        return [(0, 0, f'msgid ""{newline}{answer}{newline * 2}')]
    flags = [(*it.span(), "") for it in _flag_lines(text, place) if it[0][2:].strip() == "fuzzy"]
    return [*flags, (place.answer, place.end, answer)]
