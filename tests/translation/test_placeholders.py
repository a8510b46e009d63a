"""What is found not to be prose, in a plain text."""

import pytest

from tests.formats.fakes import shown
from tokenmill.formats import html, markdown
from tokenmill.formats import text as plain_text
from tokenmill.text.placeholders import is_number, keeps_order, placeholders

KEPT = [
    *("%s", "%-8.3f", "%(name)s", "%1$d", "%lu", "%@", "%1", "%%", "%PATH%", "%<PRIu64>"),
    *("{}", "{0}", "{user.name:>8}", "{{ a | b }}", "${HOME}", "$HOME", "%{count}", "#{x}"),
    *("{% if a %}", "<%= a %>", "{n, plural, one {# cat} other {# cats}}", "$t(key)", ":name"),
    *("https://a.org/b_(c)?d=e#f", "www.a.org", "ada@a.org", "/etc/hosts", "~/a.txt", "C:\\a\\b"),
    *(
        "10.0.0.1:80",
        "main.py",
        "`a. B`",
        "``a ` b``",
        "--dry-run",
        "-v",
        "max_size",
        "os.getcwd()",
    ),
    *("song.mp3", "summer.7z", "Photo.JPG", "data/all.parquet", "2001:db8::1", "::1"),
    *("<file>", '<a href="b c">', "&nbsp;", ":smile:", r"\(user.name)", r"\(f(x))"),
]
PROSE = [
    "It is 50% off, or 20 % of it, or 5%discount.",
    "It costs $25, or $3 million, or 5 /month.",
    "Use it, e.g. at 9 a.m. in the U.S. and/or at home.",
    "If a < b and c > d, it is well-known: stop.",
    "We meet at 10:30:45 in room no.12, at a ratio of 3:1.",
    "Thanks for your message.please ask Mr.JOHN about it.",
    "He said `hello' and `goodbye'.",
]


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("form", ["{}", "Open {}.", "We use {}, and (if so) stop."])
def test_a_placeholder_is_found_whole(kept, form):
    text = form.format(kept)
    assert [text[start:end] for start, end in placeholders(text)] == [kept]


def test_a_name_ends_where_a_script_without_spaces_goes_on():
    text = "设置max_size以限制，在启动之前调用init()函数，打开main.py文件"
    assert [text[a:b] for a, b in placeholders(text)] == ["max_size", "init()", "main.py"]


@pytest.mark.parametrize("module", [plain_text, markdown, html])
@pytest.mark.parametrize(
    "kept", ["{n, plural,\n  one {<b>#</b> cat}\n  other {**#** cats}\n}", "{{ a\n  .b }}"]
)
def test_a_template_is_not_divided_by_its_lines_or_markup(module, kept):
    (passage,) = module.passages(f"Feed {kept} now.")
    assert shown(passage.segment) in (f"Feed {kept} now.", f"Feed [{kept}] now.")


@pytest.mark.parametrize("text", PROSE)
def test_prose_has_none(text):
    assert not list(placeholders(text))


def test_what_keeps_its_order_and_what_is_a_number():
    each = ["%s", "%5d", "{}", "{% endif %}", "</b>", "%(n)d", "%2$s", "{0}", "{count}", "%%"]
    assert list(filter(keeps_order, each)) == each[:5]
    assert list(filter(is_number, each)) == ["%5d", "%(n)d", "{count}"]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("See [the *new* guide](a_(b).md) now", "See <the <new> guide> now"),
        ("Press <0>this</0> or <code>a b</code>", "Press <this> or [<code>a b</code>]"),
        ("Copy *.txt and *.md to [a] or 2 * 3", "Copy *.txt and *.md to [a] or 2 * 3"),
        ("Keep `**a**` as <b>it <i>is</b></i>", "Keep `**a**` as <it <i>is></i>"),
        ("Usage:\n  -a     all\\nEnd<br/>", "Usage:|-a|all|End|"),
        ('Ask <a href="%s">me</a> for %s', "Ask <me> for %s"),
    ],
)
def test_markup_in_a_plain_text_is_marked_where_it_pairs_up(message, expected):
    segment = plain_text.segment(message)
    assert (shown(segment), plain_text.written(segment)) == (expected, message)
