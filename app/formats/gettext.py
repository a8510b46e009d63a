"""gettext's catalogs and templates, as a format.

polib reads the messages. Its writer would lose comments and change escapes, so translations are
put into the text as it was written.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from gettext import c2py

import polib
from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from ..errors import DatasetError
from ..text.codes import language_name
from ..text.placeholders import placeholders
from ..text.segments import Segment
from . import text as plain_text
from .files import Document, Edit, Language, Translations, edited, line_end, line_numbers

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LINE = re.compile(rf"(?:(?P<keyword>msg[a-z_]+(?:\[\d\])?)\s*)?(?P<string>{_STRING})")
_UNREAD_ESCAPE = re.compile(r'\\[^\\ntrvbf"]')  # as `\033`, which polib takes for four characters
_CHARSET = re.compile(
    r'^\s*(?:msgstr\s*)?".{0,500}?Content-Type:[^"]{0,80}?charset=([\w.:-]+)', re.M
)
_PLURAL_FORMS = re.compile(r"\s*nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
_ACCELERATOR = r"(?<![\w&])(?:[^\W_]*{0}[^\W_]+)(?![\w;&])"
_UNFILLED = {"Last-Translator": "FULL NAME", "Language-Team": "LANGUAGE"}  # as templates have them


@dataclass(slots=True)
class _Entry:
    """Where an entry's parts are written."""

    comments: int
    start: int  # of `msgctxt` or `msgid`
    answer: int = 0  # of the first `msgstr`
    end: int = 0


@dataclass(frozen=True, slots=True)
class _Message:
    """A text to translate, without the spaces around it and the mark of its accelerator."""

    source: str
    segment: Segment
    accelerator: str  # as `_F`, if it has one

    @classmethod
    def of(cls, source: str, markers: str) -> "_Message":
        text, accelerator = source.strip(), ""
        if (at := _accelerator_in(text, markers)) is not None:
            text, accelerator = text[:at] + text[at + 1 :], text[at : at + 2]
        return cls(source, plain_text.segment(text), accelerator)

    def written(self, translation: Segment) -> str:
        text = plain_text.written(translation).strip()
        text = _with_accelerator(text, *self.accelerator) if self.accelerator else text
        return self.source.replace(self.source.strip(), text, 1) if text else self.source


def declared_encoding(text: str) -> str | None:
    """The header's. A template has only the word CHARSET."""
    return found[1] if (found := _CHARSET.search(text)) and found[1] != "CHARSET" else None


def read(text: str, source: Language | None, target: Language, fuzzy: bool = False) -> Document:
    """The messages that have no translation yet; or all, of a catalog in the source's language."""
    places, view = _layout(text)
    catalog, line, newline = _parsed(view), line_numbers(text), line_end(text)
    header = next((each for each in places if _is_header(text[each.start : each.answer])), None)
    entries = list(zip((each for each in places if each is not header), catalog, strict=True))
    anew = _is_source_catalog(catalog, source, target)
    rule = _plural_rule(catalog, target, anew)
    markers, numbers = _markers(catalog), _numbers_by_form(rule)

    warnings: list[str] = []
    messages: list[_Message] = []
    where: list[str] = []
    wanted: list[tuple[_Entry, polib.POEntry, list[str | int]]] = []  # an int is a message's place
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
        edits = _header_edits(text, header, _fields(catalog, target, rule), newline)
        for place, entry, forms in wanted:
            new = {n: translations[n] for n in forms if isinstance(n, int)}
            texts = {n: messages[n].written(it) for n, it in new.items() if it is not None}
            if len(texts) < len(new):
                continue
            answers = [texts[form] if isinstance(form, int) else form for form in forms]
            edits.append((place.answer, place.end, _answers(answers, entry, newline)))
            is_format = re.search(r"[, ](?!no-)[\w+-]+-format", _flags(text, place))
            broken = is_format and any(_slots(texts[n]) != _slots(messages[n].source) for n in new)
            if broken:
                warnings.append(f"line {line(place.start)}: marked fuzzy, as placeholders changed")
            if broken or fuzzy:
                edits += _marked_fuzzy(text, place, newline)
        return edited(text, edits).encode()

    return Document([each.segment for each in messages], where, write, warnings)


def _layout(text: str) -> tuple[list[_Entry], str]:
    """The entries' places, and the lines for polib, which refuses comments that gettext takes."""
    entries: list[_Entry] = []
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
            entries.append(_Entry(comments, line.start()))
        if not (found and entries):
            raise DatasetError(f"line {number} is not valid in a gettext file: {written!r:.80}")
        if keyword.startswith("msgstr") and not entries[-1].answer:
            entries[-1].answer = line.start()
        entries[-1].end, comments = line.end(1), line.end()
        view.append(" ".join(f"{keyword} {found['string']}".splitlines()))
    if entries and not entries[-1].answer:
        raise DatasetError("the last message has no msgstr; the file may be cut short")
    return entries, "\n".join(view) + "\n"


def _parsed(view: str) -> polib.POFile:
    try:
        return polib.pofile(view, encoding="utf-8")
    except OSError as error:
        raise DatasetError(
            str(error).replace("Syntax error in po file", "a syntax error")
        ) from None


def _is_header(ids: str) -> bool:
    return re.fullmatch(r'\s*msgid(?:\s*"")+\s*', ids) is not None


def _is_source_catalog(catalog: polib.POFile, source: Language | None, target: Language) -> bool:
    """Whether its `msgstr`s are the texts to translate, as where each `msgid` is only a key."""
    declared = catalog.metadata.get("Language", "").partition("@")[0]
    code = Language.of(declared).code if declared else target.code
    if code == target.code or not any(e.msgstr or any(e.msgstr_plural.values()) for e in catalog):
        return False
    if source and code == source.code:
        return True
    raise DatasetError(
        f"its header says that it has {language_name(code)} texts, which would be mixed with "
        f"{language_name(target.code)}; translate its template, or give --from {code}"
    )


def _plural_rule(catalog: polib.POFile, target: Language, anew: bool) -> str:
    """The catalog's own, if it was chosen for this language or translations depend on it."""
    own: str = catalog.metadata.get("Plural-Forms", "")
    is_targets = Language.of(catalog.metadata.get("Language", "")).code == target.code
    in_use = not anew and any(any(entry.msgstr_plural.values()) for entry in catalog)
    if _PLURAL_FORMS.match(own) and (is_targets or in_use):
        return own
    for locale in (target.tag.replace("-", "_"), target.code):
        try:
            return get_plural(locale).plural_forms
        except (UnknownLocaleError, ValueError):
            continue
    return get_plural("en").plural_forms


def _numbers_by_form(rule: str) -> list[set[int]]:
    """The small numbers that take each plural form."""
    found = _PLURAL_FORMS.match(rule)
    assert found
    try:
        form_of: Callable[[int], int] = c2py(found[2].strip())
        return [{n for n in range(200) if form_of(n) == form} for form in range(int(found[1]))]
    except (ValueError, ArithmeticError) as error:
        raise DatasetError(f"its header's Plural-Forms is not valid: {error}") from None


def _forms(entry: polib.POEntry, numbers: Sequence[set[int]], anew: bool) -> list[tuple[str, str]]:
    """For each `msgstr`, the translation that it keeps, and the text that it would translate."""
    if not entry.msgid_plural:
        return [("", entry.msgstr or entry.msgid) if anew else (entry.msgstr, entry.msgid)]
    one, many, kept = entry.msgid, entry.msgid_plural, entry.msgstr_plural
    if anew:
        one, many, kept = kept.get(0) or one, kept.get(1) or many, {}
    # Russian's form for 1 is also that for 21, which "One file" would not show.
    counts = _slots(one) == _slots(many)
    singular = [each == {1} or (1 in each and 2 not in each and counts) for each in numbers]
    return [(kept.get(form, ""), one if it else many) for form, it in enumerate(singular)]


def _slots(text: str) -> Counter[str]:
    """What a program fills in, and the signs that it would take for the start of such."""
    kept = (text[start:end] for start, end in placeholders(text))
    return Counter([*(each for each in kept if each[0] in "%{"), *re.findall("[%{}]", text)])


def _markers(catalog: polib.POFile) -> str:
    """The signs with which this program marks accelerators: GTK's, Qt's, or none."""
    ids = [entry.msgid for entry in catalog]
    return "".join(
        sign
        for sign in "_&"
        if any(re.search(rf"(?:^|\s){sign}[A-Z][a-z]*\b(?![;_])", each) for each in ids)
    )


def _accelerator_in(text: str, markers: str) -> int | None:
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


def _with_accelerator(text: str, sign: str, key: str) -> str:
    """On the same letter, or else the first. Scripts that have no capitals show it in brackets."""
    kept = {at for start, end in placeholders(text) for at in range(start, end)}
    letters = [at for at, it in enumerate(text) if it.lower() != it.upper() and at not in kept]
    same = [at for at in letters if text[at].lower() == key.lower()]
    if not letters:
        stem = text.rstrip(".…:： ")
        return f"{stem}({sign}{key.upper()}){text[len(stem) :]}"
    at = next((at for at in same if not text[at - 1 : at].isalpha()), (same or letters)[0])
    return f"{text[:at]}{sign}{text[at:]}"


def _answers(texts: Sequence[str], entry: polib.POEntry, newline: str) -> str:
    names = [f"msgstr[{n}]" for n in range(len(texts))] if entry.msgid_plural else ["msgstr"]
    return newline.join(f"{n} {_quoted(t, newline)}" for n, t in zip(names, texts, strict=True))


def _quoted(text: str, newline: str) -> str:
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    return newline.join(f'"{polib.escape(it)}"' for it in [""] * (len(lines) != 1) + lines)


def _flags(text: str, place: _Entry) -> str:
    return " ".join(found[0] for found in _flag_lines(text, place))


def _flag_lines(text: str, place: _Entry) -> Iterator[re.Match[str]]:
    return re.compile(r"#,[^\r\n]*(?:\r\n?|\n)").finditer(text, place.comments, place.start)


def _marked_fuzzy(text: str, place: _Entry, newline: str) -> list[Edit]:
    if "fuzzy" in _flags(text, place):
        return []
    if lines := list(_flag_lines(text, place)):
        return [(lines[-1].start(), lines[-1].start() + 2, "#, fuzzy,")]
    return [(place.start, place.start, f"#, fuzzy{newline}")]


def _fields(catalog: polib.POFile, target: Language, rule: str) -> dict[str, str]:
    fields = {"Project-Id-Version": ""} | dict(catalog.metadata)
    for name, unfilled in _UNFILLED.items():
        if fields.get(name, unfilled).startswith(unfilled):
            fields[name] = "Automatically generated" if name == "Last-Translator" else "none"
    declared = fields.get("Language", "")
    is_named = target.tag == target.code == Language.of(declared.partition("@")[0]).code
    return fields | {
        "PO-Revision-Date": datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M%z"),
        "Language": declared if is_named else target.tag.replace("-", "_"),
        "MIME-Version": "1.0",
        "Content-Type": "text/plain; charset=UTF-8",
        "Content-Transfer-Encoding": "8bit",
        "Plural-Forms": rule,
    }


def _header_edits(
    text: str, place: _Entry | None, fields: dict[str, str], newline: str
) -> list[Edit]:
    """Some compilers skip a fuzzy header, and then know neither the encoding nor the plurals."""
    lines = "".join(f"{name}: {value}\n" for name, value in fields.items())
    answer = f"msgstr {_quoted(lines, newline)}"
    if not place:
        return [(0, 0, f'msgid ""{newline}{answer}{newline * 2}')]
    flags = [(*it.span(), "") for it in _flag_lines(text, place) if it[0][2:].strip() == "fuzzy"]
    return [*flags, (place.answer, place.end, answer)]
