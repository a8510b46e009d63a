"""gettext's catalogs and templates, as a format."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polib

from ...text.placeholders import placeholders
from ...text.segments import Segment
from .. import text as plain_text
from ..files import Language, SourceFile, Translations, edited, line_end, line_numbers
from .accelerators import accelerator_in, markers_of, with_accelerator
from .entries import (
    Entry,
    flags_of,
    header_edits,
    is_header,
    layout,
    marked_fuzzy,
    parsed,
    written_answers,
)
from .header import (
    declared_encoding,
    header_fields,
    is_source_catalog,
    numbers_by_form,
    plural_rule,
)

__all__ = ["declared_encoding", "read"]

_UNREAD_ESCAPE = re.compile(r'\\[^\\ntrvbf"]')  # as `\033`, which polib takes for four characters


@dataclass(frozen=True, slots=True)
class _Message:
    """A text to translate, without the spaces around it and the mark of its accelerator."""

    source: str
    segment: Segment
    accelerator: str  # as `_F`, if it has one

    @classmethod
    def of(cls, source: str, markers: str) -> "_Message":
        text, accelerator = source.strip(), ""
        if (at := accelerator_in(text, markers)) is not None:
            text, accelerator = text[:at] + text[at + 1 :], text[at : at + 2]
        return cls(source, plain_text.segment(text), accelerator)

    def written(self, translation: Segment) -> str:
        text = plain_text.written(translation).strip()
        text = with_accelerator(text, *self.accelerator) if self.accelerator else text
        return self.source.replace(self.source.strip(), text, 1) if text else self.source


def read(text: str, source: Language | None, target: Language, fuzzy: bool = False) -> SourceFile:
    """The messages that have no translation yet; or all, of a catalog in the source's language."""
    places, view = layout(text)
    catalog, line, newline = parsed(view), line_numbers(text), line_end(text)
    header = next((each for each in places if is_header(text[each.start : each.answer])), None)
    entries = list(zip((each for each in places if each is not header), catalog, strict=True))
    anew = is_source_catalog(catalog, source, target)
    rule = plural_rule(catalog, target, anew)
    markers, numbers = markers_of(catalog), numbers_by_form(rule)

    warnings: list[str] = []
    messages: list[_Message] = []
    where: list[str] = []
    wanted: list[tuple[Entry, polib.POEntry, list[str | int]]] = []  # an int is a message's place
    for place, entry in entries:
        forms = _forms(entry, numbers, anew)
        if all(kept for kept, _ in forms):
            continue
        if _UNREAD_ESCAPE.search(text[place.start : place.end].replace("\\\\", "")):
            warnings.append(f"line {line(place.start)}: left as it is, for its control characters")
            continue
        wanted.append(
            (place, entry, [kept or len(messages) + n for n, (kept, _) in enumerate(forms)])
        )
        messages += [_Message.of("" if kept else original, markers) for kept, original in forms]
        where += [f"line {line(place.start)}"] * len(forms)

    def write(translations: Translations) -> bytes:
        edits = header_edits(text, header, header_fields(catalog, target, rule), newline)
        for place, entry, forms in wanted:
            new = {n: translations[n] for n in forms if isinstance(n, int)}
            texts = {n: messages[n].written(it) for n, it in new.items() if it is not None}
            if len(texts) < len(new):
                continue
            answers = [texts[form] if isinstance(form, int) else form for form in forms]
            edits.append((place.answer, place.end, written_answers(answers, entry, newline)))
            is_format = re.search(r"[, ](?!no-)[\w+-]+-format", flags_of(text, place))
            broken = is_format and any(
                _filled_in(texts[n]) != _filled_in(messages[n].source) for n in new
            )
            if broken:
                warnings.append(f"line {line(place.start)}: marked fuzzy, as placeholders changed")
            if broken or fuzzy:
                edits += marked_fuzzy(text, place, newline)
        return edited(text, edits).encode()

    return SourceFile([each.segment for each in messages], where, write, warnings)


def _forms(entry: polib.POEntry, numbers: Sequence[set[int]], anew: bool) -> list[tuple[str, str]]:
    """For each `msgstr`, the translation that it keeps, and the text that it would translate."""
    if not entry.msgid_plural:
        return [("", entry.msgstr or entry.msgid) if anew else (entry.msgstr, entry.msgid)]
    one, many, kept = entry.msgid, entry.msgid_plural, entry.msgstr_plural
    if anew:
        one, many, kept = kept.get(0) or one, kept.get(1) or many, {}
    # Russian's form for 1 is also that for 21, which "One file" would not show.
    counts = _filled_in(one) == _filled_in(many)
    singular = [each == {1} or (1 in each and 2 not in each and counts) for each in numbers]
    return [(kept.get(form, ""), one if it else many) for form, it in enumerate(singular)]


def _filled_in(text: str) -> Counter[str]:
    """What a program fills in, and the signs that it would take for the start of such."""
    kept = (text[start:end] for start, end in placeholders(text))
    return Counter([*(each for each in kept if each[0] in "%{"), *re.findall("[%{}]", text)])
