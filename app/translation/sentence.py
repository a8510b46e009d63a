"""A sentence as the model reads it, and the way from the model's output back to a segment."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import regex

from ..errors import InvalidRequestError
from ..text.placeholders import is_number, keeps_order
from ..text.segments import ESCAPE, LETTER, Mark, Segment, plain, tidied
from .alignment import Tag
from .kept import Kept, restored

MOST_MARKS = 200  # in one sentence; each may need a name, and a level of recursion

# Models copy these as they do a product's name, and all translators can spell them.
_NAMES = [letter + digit for letter in "XYQZJVWKUTSRPNMLGFEDCBAHIO" for digit in "123456789"]
# Before a plural, a count must read as one: "X1 errors" would be errors of the kind X1.
_COUNTS = ("27", "38", "46", "59")
_PLURAL = regex.compile(r"(?: \p{L}++){0,2}? \p{L}{2,}s\b")
_NAME = regex.compile(r"(?:[A-Z][1-9]|(?<!\d)\d\d)(?!\d)")
_WORD = regex.compile(r"\b\p{Ll}{2,}\b")
_SPACES = regex.compile(r"[ \u2000]++")
# Two words with only tags between them, which a style sheet parts: `<b>500</b><i>Users</i>`.
_SEAM = regex.compile(rf"\d{LETTER}|{LETTER}\d|\p{{Ll}}\p{{Lu}}")
# A word or a sign that a no-break space binds to the next.
BOUND = regex.compile(r"(?:(?<![\w%])[\w%]++\.?|\S)[\xa0\u202f](?=([\w%]++|\S))")
_IN_WORD = regex.compile(rf"{LETTER}|\d")
# An address or a variable has no mark for its end, and German would hyphenate it to a noun.
_OPEN = regex.compile(r"(?:[/@$:]|www\.)[\w./#?=&%~-]{0,200}+(?<=[\w/])\Z")
_GOES_ON = regex.compile(r"\A-?(?=\w)")
_ENDING = regex.compile(r"(?r)\s*+\p{Sentence_Terminal}*+[\p{Pe}\p{Pf}\"']*+")


@dataclass(slots=True)
class StandIn:
    """What a name in the model's text stands for."""

    items: Segment
    tight: tuple[bool, bool]  # whether a word touched it before, and after, as in `page{n}`
    ordered: bool = False  # whether it must not pass others that are

    @property
    def shown(self) -> str:
        return repr(plain(self.items)[:80])


@dataclass(slots=True)
class Sentence:
    """A sentence's items, and the text that the model reads in their place.

    A glossary's term is already translated in that text, so that the model can fit its grammar to
    it. If the output is to be `forced`, a term has a stand-in too, and each is a name. If it is
    `pinned`, so has each tag, and all keep their order.
    """

    items: Segment
    forced: bool = False
    pinned: bool = False
    text: str = field(init=False, default="")
    stand_ins: dict[str, StandIn] = field(init=False, default_factory=dict)
    terms: Counter[str] = field(init=False, default_factory=Counter)
    tags: list[Tag] = field(init=False, default_factory=list)
    spare: Sequence[str] = field(init=False, default=())  # names that a model might go on to use

    def __post_init__(self) -> None:
        marks = [item for item in self.items if isinstance(item, Mark)]
        read = " ".join(map(_read, self.items))
        free = _free_names(read) if marks else []
        counts = [] if self.forced else [count for count in _COUNTS if count not in read]
        if len(marks) > min(MOST_MARKS, len(free)):
            raise InvalidRequestError.about(
                "a sentence of {inputs} must have at most {most} tags and placeholders",
                most=MOST_MARKS,
            )
        levels = [Tag(None, 0)]  # the tags that are open, within one for the whole sentence
        for at, item in enumerate(self.items):
            if isinstance(item, str):
                self._add(item)
            elif item.kind == "word" or self.pinned:
                after = "".join(map(_read, self.items[at + 1 :]))
                is_count = counts and _PLURAL.match(after) and is_number(plain(restored([item])))
                self._add_word(item, counts if is_count else free, after)
            elif item.kind == "open":
                levels.append(Tag(item, len(self.text)))
            elif item.kind == "close":
                tag = levels.pop()
                tag.closing, tag.end = item, len(self.text)
                levels = levels or [Tag(None, 0)]  # it was opened in an earlier sentence
                levels[-1].children.append(tag)
            else:
                levels[-1].children.append(Tag(item, len(self.text), len(self.text)))
                self._add(" " * (item.kind == "break"))
        while len(levels) > 1:  # a later sentence closes these
            (tag := levels.pop()).end = len(self.text)
            levels[-1].children.append(tag)
        self.tags = levels[0].children
        self.spare = free[:9] if self.stand_ins else ()

    @classmethod
    def verbatim(cls, text: str) -> "Sentence":
        """One that is not to be translated, whose spaces may matter."""
        (sentence := cls([])).text = text
        return sentence

    def _add(self, text: str) -> None:
        text = _SPACES.sub(" ", text.replace(ESCAPE, ""))
        self.text += " " * bool(_SEAM.fullmatch(self.text[-1:] + text[:1]))
        self.text += text.removeprefix(" " * self.text.endswith(" "))

    def _add_word(self, word: Mark, names: list[str], after: str) -> None:
        if isinstance(word, Kept) and word.term and not self.forced:
            self.terms[word.term] += 1
            self.text += word.term
            return
        name = names.pop(0)
        before, behind = (bool(_IN_WORD.match(side)) for side in (self.text[-1:], after))
        items = restored([word])
        ordered = self.pinned or keeps_order(plain(items))
        self.stand_ins[name] = StandIn(items, (before, behind), ordered)
        self.text += " " * before + name + " " * behind

    @property
    def ordered(self) -> list[str]:
        """The names that must not pass each other."""
        return [name for name, each in self.stand_ins.items() if each.ordered]

    def is_echoed_in(self, output: str) -> bool:
        """Whether the model gave it back. Names and labels may be the same in any language."""
        return output.strip() == self.text and len(_WORD.findall(self.text)) > 2

    def is_whole_in(self, output: str) -> bool:
        """Whether an output has every term, and each stand-in once, in an order that is right."""
        names = [name for name in _NAME.findall(output) if name in (*self.stand_ins, *self.spare)]
        return (
            sorted(names) == sorted(self.stand_ins)
            and [name for name in names if name in self.ordered] == self.ordered
            and all(output.count(term) >= count for term, count in self.terms.items())
            and not (self.terms and self.is_echoed_in(output))  # a term made it look translated
        )

    def translation(
        self, output: str, placed: Sequence[tuple[int, Mark]]
    ) -> tuple[Segment, list[str]]:
        """An output's segment, with these marks at their offsets, and what had to be mended."""
        if "\n" not in self.text:  # a line break would end a cell or an item of a list
            output = output.replace("\n", " ").replace("\r", " ")
        for found in BOUND.finditer(self.text):  # tokenizers read it as a plain space
            output = output.replace(f"{found[0][:-1]} {found[1]}", found[0] + found[1])
        warnings: list[str] = []
        edits: list[tuple[int, int, Mark | StandIn | None]] = [(at, at, it) for at, it in placed]
        edits += self._replacements(output, warnings)
        items, done, last = Segment(), 0, None
        for start, end, edit in sorted(edits, key=itemgetter(0, 1)):
            text, done = _after(last, output[done:start]), max(done, end)
            if isinstance(edit, StandIn):
                is_apart = start == end or _IN_WORD.match(text[-1:])
                items += [text.rstrip() if edit.tight[0] else text + " " * bool(is_apart)]
                items += edit.items
            else:
                items += [text, edit] if edit else [text.rstrip()]
            last = edit if text or isinstance(edit, StandIn) or _is_break(edit) else last
        return tidied([*items, _after(last, output[done:])]), warnings

    def _replacements(
        self, output: str, warnings: list[str]
    ) -> Iterator[tuple[int, int, StandIn | None]]:
        """What goes where each name is. No output can lose a stand-in, or change their order."""
        missing, ordered = dict(self.stand_ins), self.ordered
        in_order = iter(ordered)
        seen: set[str] = set()
        for found in _NAME.finditer(output):
            if (name := found[0]) in seen or name in self.spare:
                yield *found.span(), None
            elif name in self.stand_ins:
                seen.add(name)
                own = next(in_order) if name in ordered else name
                if own != name:
                    warnings.append(f"{missing[own].shown} may be in another's place.")
                yield *found.span(), missing.pop(own)
        ending = _ENDING.match(output)
        assert ending  # it can be empty
        lost = [StandIn(each.items, (False, False)) for each in missing.values()]
        lacking = self.terms - Counter({term: output.count(term) for term in self.terms})
        lost += [StandIn([term], (False, False)) for term in lacking.elements()]
        for each in lost:
            warnings.append(f"The model left out {each.shown}, which was put at the end.")
            yield ending.start(), ending.start(), each


def _free_names(text: str) -> list[str]:
    """Those that a text does not have, and first those whose capital it does not."""
    taken, capitals = set(_NAME.findall(text)), set(text)
    return sorted((name for name in _NAMES if name not in taken), key=lambda it: it[0] in capitals)


def _after(last: Mark | StandIn | None, text: str) -> str:
    """The text that follows a mark or a stand-in, of which it must not become a part."""
    if _is_break(last) or (isinstance(last, StandIn) and last.tight[1]):
        return text.lstrip()
    if isinstance(last, StandIn) and _OPEN.search(plain(last.items)[-200:]):
        return _GOES_ON.sub(" ", text)
    return text


def _is_break(edit: Mark | StandIn | None) -> bool:
    return isinstance(edit, Mark) and edit.kind == "break"


def _read(item: str | Mark) -> str:
    """As much of an item as tells which names are taken, and whether a word begins here."""
    if isinstance(item, str):
        return item
    if isinstance(item, Kept) and item.term:
        return item.term
    return {"word": "x", "break": " "}.get(item.kind, "")
