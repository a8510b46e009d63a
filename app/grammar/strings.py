"""The strings that a schema allows, as a lexeme of their own characters, with no quotes."""

import re
from dataclasses import dataclass

from llguidance import regex_to_lark

from .lark import quoted
from .schemas import Schema

_DAY = "(0[1-9]|[12][0-9])"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[A-Za-z0-9!#$%&'*+\/=?^_`{|}~-]+"
_OCTET, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", "[0-9A-Fa-f]"
_GROUP = _HEX + "{1,4}"
# Eight groups, or at most seven with `::` among them.
_IPV6 = f"({_GROUP}:){{7}}{_GROUP}|({_GROUP}:){{7}}:|::({_GROUP}(:{_GROUP}){{0,6}})?|" + "|".join(
    f"({_GROUP}:){{{before}}}:({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" for before in range(1, 7)
)
_IN_URI = rf"([A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"
# Those that llguidance knows, though only within JSON's quotes.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(\/\/\[({_IPV6})\])?{_IN_URI}(#{_IN_URI})?",
}


@dataclass(frozen=True, slots=True)
class Strings:
    """The strings that keep all of some rules."""

    choices: tuple[str, ...] = ()  # if they are listed
    least: int = 0
    most: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()

    @property
    def is_plain_list(self) -> bool:
        return bool(self.choices) and self == Strings(self.choices)

    @property
    def schema(self) -> Schema:
        rules: list[Schema] = [{"pattern": each} for each in self.patterns]
        rules += [{"format": each} for each in self.formats]
        whole = {"enum": self.choices, "minLength": self.least, "allOf": rules}
        whole = {"type": "string"} | {name: value for name, value in whole.items() if value}
        return whole if self.most is None else whole | {"maxLength": self.most}

    @property
    def repeats(self) -> str:
        return f"{{{self.least},{'' if self.most is None else self.most}}}"

    @property
    def expression(self) -> str:
        rules = [*map(matching, self.patterns), *(f"/{FORMATS[each]}/" for each in self.formats)]
        if self.choices:
            rules.append(f"({' | '.join(map(quoted, self.choices))})")
        if self.least or self.most is not None:
            rules.append(f"/(?s:.{self.repeats})/")
        return " & ".join(rules) or "TEXT"


ANY_STRING = Strings()


def matching(pattern: str) -> str:
    """The texts in which a schema's pattern is found. A lexeme's own must match from end to end."""
    signs = re.sub(r"\\.|\[(\\.|[^\]])*\]", "", pattern)
    before, after = ("" if anchor in signs else "(?s:.*)" for anchor in "^$")
    return f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/"
