"""Grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

TAG = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z_/]{3,40}\]")  # such as <tool_call> or [TOOL_CALLS]
NOTHING = '""'
# For what a lexeme must not have. With TEXT, which is only UTF-8, llguidance would not see at once
# that nothing can follow, and would try every length up to a string's limit.
ANY_BYTES = r"(~/[^\s\S]/)"


class Lark:
    """A grammar under construction. Each method returns an expression.

    Its lexer is greedy and never goes back, so of two lexemes that can start at one place, the
    longer must not run on into what follows the shorter.
    """

    def __init__(self, markers: Mapping[str, int]) -> None:
        self.markers = markers  # the tokens that are not text, which a grammar names by id
        self._lines = ["TEXT: /(?s:.*)/"]
        self._names: dict[tuple[str, str], str] = {}
        self._embedded: dict[str, str] = {}  # each grammar's name

    def text(self, start: Iterable[str]) -> str:
        own = {"lark_grammar": "\n".join([f"start: {' | '.join(start)}", *self._lines])}
        embedded = self._embedded.items()
        inner = [json.loads(text)["grammars"][0] | {"name": name} for text, name in embedded]
        return json.dumps({"grammars": [own, *inner]})

    def reserve(self) -> str:
        """The name of a rule that is defined later, and so can refer to itself."""
        self._lines.append("")
        return f"rule{len(self._lines)}"

    def define(self, name: str, choices: Iterable[str]) -> None:
        body = " | ".join(choices)
        self._lines.append(f"{name}: {body}")

    def rule(self, choices: Iterable[str], lazy: bool = False) -> str:
        """A lazy rule ends as soon as it matches, and so wins over free text."""
        return self._named("rule", "[lazy]" if lazy else "", " | ".join(choices))

    def lexeme(self, expression: str) -> str:
        """Texts and patterns as one lexeme. Only there can `&` and `~` combine them."""
        return self._named("LEXEME", "", expression)

    def embed(self, grammar: str) -> str:
        return "@" + self._embedded.setdefault(grammar, f"grammar{len(self._embedded)}")

    def literal(self, text: str, spell: Callable[[str], str] | None = None) -> str:
        """This text, with each marker as its token. `spell` gives the pattern of what is left."""
        return " ".join(self._lexemes(text, spell))

    def leading(self, gap: str, delimiter: str, spell: Callable[[str], str] | None = None) -> str:
        """White space and then a delimiter, whether as its tokens or spelled out."""
        spelled = f"/{spell(delimiter)}/" if spell else quoted(delimiter)
        choices = [self.rule([f"{gap} {spelled}"], lazy=True)]
        first, *others = self._lexemes(delimiter, spell)
        if first.startswith("<["):
            choices.append(" ".join([gap, first, *others]))
        elif others:  # as one lexeme, since the lexer would not go back to where the gap ended
            choices.append(" ".join([self.lexeme(f"{gap} {first}"), *others]))
        return self.rule(choices)

    def text_through(self, delimiter: str) -> str:
        """Free text up to the first tag of a delimiter, and then all of that delimiter."""
        first = first_tag(delimiter)
        return f"{self.leading('TEXT', first)} {self.literal(delimiter.removeprefix(first))}"

    def followed(self, expression: str, text: str) -> str:
        """A lexeme and then a literal, which the lexeme may seem to run on into."""
        first, *others = self._lexemes(text, None)
        if first.startswith("<["):
            return " ".join([self.lexeme(expression), first, *others])
        return " ".join([self.lexeme(f"({expression}) {first}"), *others])

    def _named(self, kind: str, option: str, body: str) -> str:
        if (key := (kind + option, body)) not in self._names:
            self._names[key] = f"{kind}{len(self._lines) + 1}"
            self._lines.append(f"{self._names[key]}{option}: {body}")
        return self._names[key]

    def _lexemes(self, text: str, spell: Callable[[str], str] | None) -> list[str]:
        lexemes, spelled = [], ""

        def rest() -> str:
            return f"/{spell(spelled)}/" if spell and spelled else quoted(spelled)

        for piece in re.split(f"({TAG.pattern})", text):
            if piece in self.markers:
                token = f"<[{self.markers[piece]}]>"
                lexemes += [rest(), token] if spelled else [token]
                spelled = ""
            else:
                spelled += piece
        return [*lexemes, rest()] if spelled or not lexemes else lexemes


def first_tag(delimiter: str) -> str:
    """The tag that a delimiter starts with, or else all of it."""
    return found[0] if (found := TAG.match(delimiter)) else delimiter


def lacking(expression: str) -> str:
    """The texts that have this nowhere, for use within a lexeme."""
    return f"~({ANY_BYTES} {expression} {ANY_BYTES})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def escaped(text: str) -> str:
    """The pattern of a text, which Python and llguidance read alike."""
    text = re.sub(r"[\\/.^$*+?()\[\]{}|&~-]", r"\\\g<0>", text)
    return re.sub(r"[\0-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", text)
