"""Markdown: what is found in a document, and that its translation has the same structure."""

from collections import Counter

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tokenmill.formats import markdown
from tokenmill.formats.files import spliced

from .fakes import mirrored, saying, shouted, shown, through


def translated(text, translate=shouted):
    return through(spliced(text, markdown.passages), translate).decode()


def replacing(*strings):
    def translate(segment):
        new = iter(strings)
        return [next(new) if isinstance(item, str) else item for item in segment]

    return translate


@pytest.mark.parametrize(
    ("text", "segments"),
    [
        ("# One #\nTwo\n===\n- [x] Three\n> 1. Four", ["One", "Two", "Three", "Four"]),
        ("---\ntitle: a\n---\n```\nb\n```\n\n    c\n\n[d]: e 'f'\n\n$$\ng\n$$", []),
        ("A *b* **c** ~~d~~ [e](f) ![g](h) <i>j</i>", ["A <b> <c> <d> <e> <g> <j>"]),
        ("Use `a`, <kbd>b</kbd>, $c^2$ or <http://d>", ["Use [a], [b], [$c^2$] or [http://d]"]),
        (
            "See http://a.b/__c__.d, e_f or {{ *g* }}",
            ["See [http://a.b/__c__.d], [e_f] or [{{ *g* }}]"],
        ),
        ("From $50 to $60 \\* 2 &amp; more", ["From $50 to $60 * 2 & more"]),
        ("One  \ntwo\\\nthree<br>four", ["One|two|three|four"]),
        ("One[^1] two\n\n[^1]: Note\n    - three", ["One^ two", "Note", "three"]),
        ("See [this][defined.elsewhere] or a[0][1]", ["See <this> or a[0][1]"]),
        ("**A Vec<T> of [`b`](c)**", ["A Vec[<T>] of [b]"]),
        ("[![Build](a)](b) | [Docs]({{ site.url }}/c)", ["Build", "Docs"]),
        ("| A | b \\| c |\n|---|---|\n| 1 | `d` e |", ["A", "b | c", "[d] e"]),
        ("## Title {#id}\nA {% if b %}c{% endif %}", ["Title", "A", "c"]),
        (
            '!!! note "Title"\n    Body\n\n> [!TIP]\n> Tip\n\n:::info\nText\n:::',
            ["Title", "Body", "Tip", "Text"],
        ),
        ("**A {% if b %}c{% endif %}** d <pre>e</pre> f", ["A", "c", "d [e] f"]),
        ("import A from './a';\n\nimport duties are high", ["import duties are high"]),
        ('export const a = {\n  b: "Tea",\n}\n\nexport more tea\n', ["export more tea"]),
        ("<details>\n<summary>More</summary>\n\nBody\n\n</details>", ["More", "Body"]),
        ('<div translate="no">\n\nKept\n\n</div>\n\nNot', ["Not"]),
    ],
)
def test_segments(text, segments):
    assert [shown(each.segment) for each in markdown.passages(text)] == segments


@pytest.mark.parametrize(
    ("text", "translate", "expected"),
    [
        ("\ufeff> - a\r\n>   b  \r\n>   c\r\n", shouted, "\ufeff> - A\r\n>   B  \r\n>   C\r\n"),
        ("[a], [a][], ![a]\n\n[a]: b", shouted, "[A][a], [A][a], ![A][a]\n\n[a]: b"),
        ("## [new]\n\n[new]: b", shouted, "## [NEW][new]\n\n[new]: b"),
        ("2 * 3 [or] ~5 < $6 & a", shouted, "2 * 3 [OR] ~5 < $6 & A"),
        ("\\$5&nbsp;a \\[b\\]", shouted, "\\$5&nbsp;A \\[B\\]"),
        ("a _b_ c", replacing("甲", "乙", "丙"), "甲*乙*丙"),
        ("**a:** b *c*", replacing("甲：", "乙", "丙"), "<strong>甲：</strong>乙*丙*"),
        ("`a` and `b` c", replacing("", "c"), "`a` `b` c"),
        ("a [b](c) d", replacing("A!", "B]", " D"), "A\\![B\\]](c) D"),
        ("a", saying("*b* <i> &lt; {{ c }}"), "\\*b\\* &lt;i> &amp;lt; {&#123; c }}"),
        ("a", saying("1. b"), "1\\. b"),
        ("# a", saying("1. b\nc #"), "# 1\\. b c \\#"),
        ("## a {#b}", saying("1. c"), "## 1. c {#b}"),
        ("- a\n  b", saying("c\n\n- d"), "- c\n  \\- d"),
        ("1. a\nb", saying("c\n2. d"), "1. c\n2\\. d"),
        ("- a", saying("[x] b"), "- \\[x] b"),
        ("|a|\n|-|", saying("b|c\\"), "|b\\|c&#92;|\n|-|"),
        ("<p>\na\n</p>", saying("b\n\n*c* <"), "<p>\nb\n*c* &lt;\n</p>"),
    ],
)
def test_writing(text, translate, expected):
    assert translated(text, translate) == expected


DOCUMENT = """\
# A *title* with `code`

Some **bold, _nested_** text, a [link](/a "b"), a [short] one and ![a picture](c.png).
It runs on\\
after <b>a break</b>.

> - An item with ~~less~~
>   and more

| Head | `a \\| b` cell |
|------|---------------|
| [short][] text | *Last* |

Underlined
----------

[short]: /d
"""
SIGNS = [*"*_`[]()<>!#|\\&~-=:$ \n.漢", "**", "](a)", "<b>", "&lt;", "\n\n", "1. ", "```", "    "]
NOISE = st.lists(st.sampled_from(SIGNS), max_size=4).map("".join)


def structure(text):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    page = regex.sub(r' alt="[^"]*"| /(?=>)', "", page).replace("del>", "s>")
    return Counter(regex.findall(r"<code>.*?</code>|<[^>]*>", page))


@settings(deadline=None, derandomize=True)
@given(NOISE, NOISE)
def test_text_never_becomes_markup(before, after):
    def translate(segment):
        return [f"{before}ñ{after}" if isinstance(it, str) else it for it in mirrored(segment)]

    result = translated(DOCUMENT, translate)
    assert structure(result) == structure(DOCUMENT)
    assert result.count("ñ") == translated(DOCUMENT, replacing(*"ñ" * 20)).count("ñ")


@settings(deadline=None)
@given(st.lists(st.sampled_from([*SIGNS, *"a\r\t\f\0", "> ", "[^a]: "]), max_size=20).map("".join))
def test_any_string_has_passages_in_order(text):
    places = [at for each in markdown.passages(text) for at in (each.start, each.end)]
    assert places == sorted(places)
    translated(text, mirrored)
