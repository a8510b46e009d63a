"""HTML: what is found in a page, and how its translation is written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.formats import html
from tokenmill.formats.files import spliced

from .fakes import mirrored, saying, shouted, shown, through


def translated(page, translate=shouted):
    return through(spliced(page, html.passages), translate).decode()


@pytest.mark.parametrize(
    ("page", "segments"),
    [
        (
            "<title>Home</title><h1> Hi </h1>loose<p>One<p>Two",
            ["Home", "Hi", "loose", "One", "Two"],
        ),
        ('<p>See <a href="a>b">the <b>new</b> page</a>.</p>', ["See <the <new> page>."]),
        ("<li><a href=x><img src=y> <b>All of it</b></a></li>", ["All of it"]),
        ("<a href=a>Home</a> | <a href=b>About</a>", ["Home", "About"]),
        ("Run <code>ls <b>-l</b></code> or<br>not", ["Run [ls -l] or|not"]),
        ('Known<sup><a href="#1">1</a></sup> <a id=x></a>fact', ["Known^ ^fact"]),
        ("A <!-- note -->whole one<!-- /ko -->Next", ["A ^whole one", "Next"]),
        ('Go <i class="x material-icons">home</i> now<mat-icon>add</mat-icon>', ["Go ^ now"]),
        ("Buy Acme<sup>&reg;</sup>", ["Buy Acme<®>"]),
        ("Fish &amp; chips&nbsp;&#33;", ["Fish & chips\xa0!"]),
        ("Write &amp;nbsp; at ab.com/?b&amp;c", ["Write [&nbsp;] at [ab.com/?b&c]"]),
        ("Hi {{ a < b }}{% if c %}, you{% endif %}", ["Hi [{{ a < b }}]", ", you"]),
        ("<script>a = '<p>b'</script><style>p {}</style><pre>c</pre><!-- d -->", []),
        ('<div translate="no"><div>a</div>b</div>c', ["c"]),
        ('<p class="x notranslate">a<p>b <i translate=no>c</i> d', ["b [c] d"]),
        ("<b>one <i>two</b> three</i>", ["one", "two", "three"]),
        ("<p>Open <code>ended</p><p>Next <a href='", ["Open", "Next"]),
        ("\ufeff<td>12</td><td>a < b</td>", ["a < b"]),
    ],
)
def test_segments(page, segments):
    assert [shown(each.segment) for each in html.passages(page)] == segments


@pytest.mark.parametrize(
    ("page", "translate", "expected"),
    [
        ("<P Title='a b'>\r\n one\r\n two </P>", shouted, "<P Title='a b'>\r\n ONE\r\n TWO </P>"),
        ("<p><a href=x>a</a>, <i>b</i></p>", mirrored, "<p><i>B</i>, <a href=x>A</a></p>"),
        ("caf&eacute;&nbsp;&copy; &lt;b&gt;", shouted, "CAFÉ&nbsp;&copy; &lt;b&gt;"),
        ("<p>a</p>", saying("</p><!-- &lt;"), "<p>&lt;/p&gt;&lt;!-- &amp;lt;</p>"),
        ("<p>a</p>", saying("{{ b }} {% c %}"), "<p>&#123;{ b }} &#123;% c %}</p>"),
    ],
)
def test_writing(page, translate, expected):
    assert translated(page, translate) == expected


BITS = "a| |<|>|</|<b>|</b>|<p>|<code>|</code>|<a href='|'|<!--|-->|&|&#9|;|{{|}}|{%|<script>|<br>"


@given(st.lists(st.sampled_from(BITS.split("|")), max_size=20).map("".join))
def test_any_string_has_passages_in_order(page):
    places = [at for each in html.passages(page) for at in (each.start, each.end)]
    assert places == sorted(places)
    translated(page, mirrored)
