"""The grammar of a call's arguments: a JSON object, or keys and values between delimiters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from ..lark import NOTHING, Lark, escaped, lacking, quoted
from ..members import Punctuation
from ..shapes import Shape
from ..strings import ANY_STRING
from ..values import BARE_KEY, Notation, Values, json_grammar, none_of
from .formats import CallFormat, KeyValues
from .tools import Tool

WORD_OR_NUMBER = r"null|true|false|None|True|False|-?[0-9][0-9.eE+\-]*"


class Arguments:
    """The writer of tools' arguments, in one format, into one grammar."""

    def __init__(self, lark: Lark, form: CallFormat) -> None:
        self._lark, self._form, self._values = lark, form, Values(lark, form.notation)

    def of(self, tool: Tool) -> str:
        if not tool.shape:
            return self._lark.embed(json_grammar(tool.schema, self._form.notation, tool.strict))
        if not (form := self._form.key_values):
            return self._values.of(tool.shape)
        (arguments,), lark = tool.shape.objects, self._lark

        def other_keys(_: Sequence[str]) -> list[str]:
            return [lark.lexeme(" & ".join([f"/{BARE_KEY}/", *none_of(list(arguments.declared))]))]

        def value(shape: Shape) -> str:
            return lark.rule(self._bare(shape, form) if form.bare else self._quoted(shape, form))

        marks = Punctuation(lark.literal(form.first), lark.literal(form.separator), NOTHING)
        return self._values.members(arguments, marks, quoted, other_keys, value)

    def _between(self, form: KeyValues, value: str) -> str:
        opening, closing = map(self._lark.literal, (form.value.opening, form.value.closing))
        return f"{opening} {value} {closing}"

    def _bare(self, shape: Shape, form: KeyValues) -> list[str]:
        """A value in a format that writes a string as it is."""
        if not shape.strings:
            return [self._between(form, self._values.of(shape))]
        choices, rivals = [], []
        if others := without_strings(shape):
            choices.append(self._between(form, self._values.of(others)))
        if others and form.string == form.value:  # the lexer could not go back to read them
            rivals = [f"({WORD_OR_NUMBER}){escaped(form.value.closing[0])}"]
            rivals += [r"\["] * bool(shape.arrays) + [r"\{"] * bool(shape.objects)
        string = self._values.raw(shape.strings, form.string.closing, "|".join(rivals))
        return [*choices, f"{self._lark.literal(form.string.opening)} {string}"]

    def _quoted(self, shape: Shape, form: KeyValues) -> list[str]:
        """A value in a format that puts a string in quotes."""
        choices = [self._values.of(shape)]
        if ends := escaped(self._form.after_unescaped_string):
            q = form.quote
            if ANY_STRING in shape.strings:
                choices.append(rf"/{q}({q}*\\(?s:.)|[^{q}\\]|{q}+[^{q}\\{ends}])*{q}+/")
            for each in (each for each in shape.strings if each != ANY_STRING):
                within = f"{each.expression} & " + lacking(rf"/\\|{q}[{ends}]/")
                choices.append(self._lark.lexeme(f"{quoted(q)} ({within}) {quoted(q)}"))
        return [self._between(form, self._lark.rule(choices))]


def without_strings(shape: Shape) -> Shape | None:
    others = replace(shape, strings=[])
    return None if others.is_empty else others


def fits(text: str, shape: Shape, notation: Notation) -> bool:
    """Whether a text is a value of a shape, which must be part of a grammar that has compiled."""
    lark = Lark({})
    grammar = lark.text([Values(lark, notation).of(shape)])
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")
