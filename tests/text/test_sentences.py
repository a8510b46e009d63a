"""Where a document is cut. A token here is a word, or a character of Chinese."""

import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.text import sentences as module
from tokenmill.text.paragraphs import Unwrapped
from tokenmill.text.sentences import chunks, sentences


def count(text):
    return len(re.findall(r"[\u4e00-\u9fff]|[^\s\u4e00-\u9fff]+", text))


def cut(text, language="en", most=100):
    return list(map(Unwrapped(text).read, sentences(text, language, count, most)))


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
    found = chunks(sentences(text, "en", count, 6), lambda span: count(text[slice(*span)]), 6)
    assert [text[a:b] for a, b in found] == [text[:31], "Seven eight nine. Ten."]


@pytest.mark.parametrize("unit", ["他来了。", "Dr. Lee said so. ", "word ", "x"])
def test_the_work_is_linear(unit, monkeypatch):
    read, segment = [], module.sentencex.get_sentence_boundaries
    monkeypatch.setattr(
        module.sentencex, "get_sentence_boundaries", lambda *a: read.append(a[1]) or segment(*a)
    )
    text = unit * (40_000 // len(unit))
    spans = list(sentences(text, "en", lambda part: read.append(part) or len(part) // 4, 100))
    assert "".join(text[a:b] for a, b in spans).replace(" ", "") == text.replace(" ", "")
    assert len(spans) == len(text) // len(unit) or unit in ("word ", "x")
    assert max(map(len, read)) <= 2000
    assert sum(map(len, read)) < 20 * len(text)


@given(st.text('ab A.,!"“\n\r\t-1>|#。他د\u2028\x1c', max_size=120), st.integers(1, 9))
def test_parts_are_in_order_fit_and_hold_every_word(text, most):
    spans = list(sentences(text, "en", count, most))
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    assert edges == sorted(edges)
    assert all(0 < count(text[a:b]) <= most and text[a:b] == text[a:b].strip() for a, b in spans)
    between = [text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
    assert not any(re.search(r"[abA他د]", re.sub(r"[ab]\.\s", "", gap + " ")) for gap in between)
