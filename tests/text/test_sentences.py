"""Where a document is cut. A token here is a word, or a character of Chinese."""

import cProfile
import pstats
import re
import textwrap
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.text import sentences as module
from tokenmill.text.paragraphs import Prose
from tokenmill.text.sentences import chunks, sentences


def count(text):
    return len(re.findall(r"[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+", text))


def cut(text, language="en", most=100):
    prose = Prose(text)
    return list(map(prose.read, sentences(prose, language, count, most)))


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        (
            "en",
            "Dr. Smith met J. R. Jones at 5 p.m. in the U.S. capital. |It cost $3.50, e.g. tea.",
        ),
        ("en", "Mail a.b@c.org now. |Is it fig. 2? |Yes!"),
        ("en", '"Go home. |It is late. |Run!" she said. |He ran.'),
        ("en", "ذهب د. أحمد إلى السوق. |هل اشترى شيئا؟ |نعم، اشترى خبزا! |ثم عاد."),
        ("en", "他来了。|你好吗？|我很好！|价格是3.5元。"),
        ("zho_Hans", "他说：“走吧。|天黑了。”|我们走了。"),
        ("en", "यह है। |वह है।"),
        ("de", "Am 3. Mai kam Prof. Müller, z. B. mit dem Zug. |Ende."),
        ("deu_Latn", "Am 3. Mai kam er. |Ende."),
        ("spa_Latn", "La Sra. Díaz llegó. |¿Quién es?"),
    ],
)
def test_sentences_of_many_languages(language, marked):
    assert cut(marked.replace("|", ""), language) == [part.strip() for part in marked.split("|")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_code_and_numbers_stay_outside_the_parts(newline):
    text = """\ufeff# A title
Short heading

  1. First item. More of it
  2) second item
\t- [x] done
> Quoted words.
```python
x = "code. More code."
```
---
| Name | Its use |
|---|---|
| Tea | 3.50 |
Left\tRight
https://example.org/a
apples
pears
"""
    assert cut(text.replace("\n", newline)) == [
        *("A title", "Short heading", "First item.", "More of it", "second item", "done"),
        *("Quoted words.", "Name", "Its use", "Tea", "Left", "Right", "apples", "pears"),
    ]


CODE = "Remove the old files.\n\nrun it again"


@pytest.mark.parametrize(
    "block",
    [
        f"````sh\n```\n{CODE}\n```\n````",
        f"```\n{CODE}\n`````",
        f'```sh title="~/bin/tidy"\n{CODE}\n```',
        f"~~~ sh `a`\n{CODE}\n~~~",
        textwrap.indent(f"```\n{CODE}\n```", "> ", lambda _: True),
        "1. " + textwrap.indent(f"```\n{CODE}\n```", "   ").lstrip(),
        "- - " + textwrap.indent(f"```\n{CODE}\n```", "    ").lstrip(),
        "> ```\n> pip install tea",
        "    pip install tea\n\n    Tea = brew(3)",
        "\tSELECT name FROM teas",
        f"<pre>\n{CODE}\n</pre>",
        f"<!--\n{CODE}\n-->",
        '<div align="center">\n<img src="tea.png">\n</div>',
        '[shop]: https://example.org/tea "The shop"',
        "~~~",
        "```",
    ],
)
def test_code_is_copied_in_every_spelling_and_the_prose_after_it_is_not(block):
    assert cut(f"Open the door.\n\n{block}\n\nThe shop is shut.\n") == [
        "Open the door.",
        "The shop is shut.",
    ]


@pytest.mark.parametrize(
    ("text", "prose"),
    [
        ("---\ntitle: Green tea\n\ndraft: false\n---\nTea.", ["Tea."]),
        ("\ufeff+++\r\ntitle = 'Green tea'\r\n+++\r\nTea.", ["Tea."]),
        ("---\nRain falls.\n\n---\nTea.", ["Rain falls.", "Tea."]),
        ("Tea.\n\n~~~\n\nRain falls.\n\n~~~\n\nSnow.", ["Tea.", "Rain falls.", "Snow."]),
        (
            "Dear Ada,\n\n    It rains.\n\n\tYours sincerely,",
            ["Dear Ada,", "It rains.", "Yours sincerely,"],
        ),
        ("他说：\n\n    天黑了", ["他说：", "天黑了"]),
        ("- Tea\n\n    and more of it", ["Tea", "and more of it"]),
        ("## Green tea ##\nRain\n====\n", ["Green tea", "Rain"]),
        ("Name | Use\n--- | ---\nTea \\| milk | Drink", ["Name", "Use", "Tea \\| milk", "Drink"]),
        ("<div>\nIt rains.\n</div>", ["It rains."]),
        ("Type ```a``` now.\n\nTea.", ["Type ```a``` now.", "Tea."]),
    ],
)
def test_prose_is_found_among_markdowns_blocks(text, prose):
    assert cut(text) == prose


def test_a_quotation_is_not_searched_for_lazy_lines():
    def calls(count):
        with cProfile.Profile() as profile:
            assert len(Prose("> # Tea\nRain\n" * count).paragraphs) == 2 * count
        return pstats.Stats(profile).total_calls

    assert calls(400) < 5 * calls(100)


def test_cuts_are_sought_in_a_window_alone(monkeypatch):
    """The pattern for a grapheme looks back over every flag before it."""
    seen, grapheme = [], module._CUTS[-1]
    spy = SimpleNamespace(
        finditer=lambda text, *a: seen.append(text) or grapheme.finditer(text, *a)
    )
    monkeypatch.setattr(module, "_CUTS", [spy])
    flag = "\U0001f1e9\U0001f1ea"
    text = "Hi" + flag * 5000 + "x"
    first, *_, last = sentences(Prose(text), "en", len, 101)
    assert (text[slice(*first)], text[slice(*last)][:2]) == ("Hi" + flag * 49, flag)
    assert max(map(len, seen)) < 1000


@pytest.mark.parametrize("indent", ["", "    ", "> "])
@pytest.mark.parametrize("width", [62, 72, 80])
def test_lines_that_a_page_broke_are_one_paragraph(width, indent):
    said = [
        "The delegation from New South Wales arrived in Buenos Aires on Monday with Dr. Ortiz.",
        "It was met by the Minister of Foreign Affairs, who had come from Santa Cruz.",
        "Nobody spoke.",
    ]
    page = textwrap.fill(" ".join(said), width, initial_indent=indent, subsequent_indent=indent)
    assert cut(f"Visit\n{page}") == ["Visit", *said]


def test_a_wrapped_list_item_needs_no_full_stop():
    item = (
        "Keeping the notices that a work shows to those who open it in the Public Reading Room of "
    )
    item += "the National Library, and those that it prints on each of its pages; or"
    assert cut(textwrap.fill(item, 64, initial_indent="b) ", subsequent_indent="   ")) == [item]


@pytest.mark.parametrize(
    "marked",
    [
        "one two, three; |four five, six seven",
        "one two, three four, |five six seven",
        "one two three four five |six seven",
        "一二，三，|四五六七",
        "一二三四五|六七",
    ],
)
def test_a_long_sentence_is_cut_at_its_best_joint(marked):
    assert cut(marked.replace("|", ""), most=5) == [part.strip() for part in marked.split("|")]


def test_chunks_hold_as_many_sentences_as_fit():
    text = "One two. Three four.\n\nFive six. Seven eight nine. Ten."
    found = chunks(
        sentences(Prose(text), "en", count, 6), lambda span: count(text[slice(*span)]), 6
    )
    assert [text[a:b] for a, b in found] == [text[:31], "Seven eight nine. Ten."]


@pytest.mark.parametrize("unit", ["他来了。", "Dr. Lee said so. ", "word ", "x"])
def test_the_work_is_linear(unit, monkeypatch):
    read, segment = [], module.sentencex.get_sentence_boundaries
    monkeypatch.setattr(
        module.sentencex, "get_sentence_boundaries", lambda *a: read.append(a[1]) or segment(*a)
    )
    text = unit * (40_000 // len(unit))
    spans = list(
        sentences(Prose(text), "en", lambda part: read.append(part) or len(part) // 4, 100)
    )
    assert "".join(text[a:b] for a, b in spans).replace(" ", "") == text.replace(" ", "")
    assert len(spans) == len(text) // len(unit) or unit in ("word ", "x")
    assert max(map(len, read)) <= 2000
    assert sum(map(len, read)) < 20 * len(text)


@given(st.text('ab A.,!"“\n\r\t-1>|#。他د\u2028\x1c', max_size=120), st.integers(1, 9))
def test_parts_are_in_order_fit_and_hold_every_word(text, most):
    spans = list(sentences(Prose(text), "en", count, most))
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    assert edges == sorted(edges)
    assert all(0 < count(text[a:b]) <= most and text[a:b] == text[a:b].strip() for a, b in spans)
    between = [text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
    assert not any(re.search(r"[abA他د]", re.sub(r"[ab]\.\s", "", gap + " ")) for gap in between)
