"""A segment's way to the model and back, with outputs that the tests write."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tokenmill.formats import text as plain_text
from tokenmill.text.segments import Mark, plain, tidied
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.translation.alignment import Alignment
from tokenmill.translation.cutting import Cutter
from tokenmill.translation.glossary import Glossary
from tokenmill.translation.kept import Alphabet

TERMS = {"cart": "Korb", "shopping cart": "Warenkorb", "IT": "EDV", "東京": "Tokio", "a.js": "B"}


@pytest.fixture(scope="module")
def cutter():
    alphabet = Alphabet(Tokenizer(AutoTokenizer.from_pretrained("google-t5/t5-small")))
    return Cutter(alphabet, Glossary(TERMS), "en", lambda text: len(text) // 4, 128)


def written_back(sentence, output):
    placed = Alignment(sentence.text, sentence.tags, sentence.stand_ins, output).placed()
    return sentence.translation(output, placed)


@pytest.mark.parametrize(
    ("message", "read"),
    [
        ("Copy %s:%d to {a}. It took %dms.", ["Copy X1 to X2.", "It took X1."]),
        ("The XML has %d new errors in %d file", ["The XML has 27 new errors in Y1 file"]),
        ("Run `a. B` on page{n} now.", ["Run X1 on page X2 now."]),
        ("🚀 Go to Wrocław or Нижний Новгород 🎉", ["Go to X1 or X2"]),
        ("It is “x²” in a cafe\u0301.", ["It is “X1” in a cafe\u0301."]),
        (
            "Buy H₂O from Acme™\tFill 20 m²\tAs known² now",
            ["Buy X1 from X2", "Fill 20 X1", "As known X1 now"],
        ),
        ("Vote <b>👍</b> <i>👎</i> or <b>日本</b><i>中文</i>.", ["Vote X1 X2 or X3 X4."]),
        ("Pay with Acme<sup>TM</sup>", ["Pay with X1"]),
        ("<b>500</b><i>users</i><b>Sign</b> up\u200c\xa0\u200c", ["500 users Sign up"]),
        ("Usage:\n  it reads a\n  file\tNext", ["Usage:", "it reads a file", "Next"]),
        ("My Shopping <b>cart</b> is no cartoon.", ["My Warenkorb is no cartoon."]),
        ("Ask IT for it at a.org/cart or a.js", ["Ask EDV for it at X1 or B"]),
        ("私は東京に", ["X1 Tokio X2"]),
        ("No CO<b>2</b> in `%s' or un<b>kind</b> tea", ["No X1 in X2 or unkind tea"]),
        ("<p>Tea</p><p>It is hot  -v  Say more</p>", ["Tea", "It is hot", "Say more"]),
        ("%s: %d https://a.org", []),
    ],
)
def test_what_the_model_reads(cutter, message, read):
    assert [each.text for each in cutter.cut(plain_text.segment(message)).sentences] == read


@pytest.mark.parametrize(
    ("message", "output", "expected", "warned"),
    [
        ("Give {a} to {b}.", "X2 bekommt X1.", "{b} bekommt {a}.", None),
        ("Give %s to %d.", "X2 bekommt X1.", "%s bekommt %d.", "in another's place"),
        ("Give {a} to {b}.", "Gib X1 an X1 oder X3.", "Gib {a} an oder {b}.", "left out '{b}'"),
        ("Fill the cart!", "Füll den Wagen!", "Füll den Wagen Korb!", "left out 'Korb'"),
        ("A cart is a cart.", "Korb ist.", "Korb ist Korb.", "left out 'Korb'"),
        ("The www.a.org page", "Die X1-Seite", "Die www.a.org Seite", None),
        ("The `a` page{n}", "Die X1-Seite X2", "Die `a`-Seite{n}", None),
        ("Pay Dr.\xa0Lee €\xa010", "Dr. Lee € 10 zahlen", "Dr.\xa0Lee €\xa010 zahlen", None),
        ("Save 5\xa0% on 10\xa0GB", "10 GB für 5 %", "10\xa0GB für 5\xa0%", None),
        ("Ask <b>Ada</b>, now", "Frag jetzt\nAda", "Frag jetzt <b>Ada</b>", None),
        (
            "It reads a long\nfile at once",
            "Es liest die, Datei sofort",
            "Es liest die,\nDatei sofort",
            None,
        ),
    ],
)
def test_what_becomes_of_an_output(cutter, message, output, expected, warned):
    (sentence,) = cutter.cut(plain_text.segment(message)).sentences
    segment, warnings = written_back(sentence, output)
    assert plain_text.written(segment) == expected
    assert sentence.is_whole_in(output) == (not warnings) == (not warned)
    assert not warned or warned in warnings[0]


def test_a_term_in_a_sentence_that_came_back_as_it_was_does_not_count(cutter):
    long, short = cutter.cut(["The cart shows your orders. Cart"]).sentences
    assert [each.is_whole_in(each.text) for each in (long, short)] == [False, True]


def test_a_point_stays_on_its_side_of_a_word(cutter):
    first, second = Mark("point", "["), Mark("point", "]")
    (sentence,) = cutter.cut(["Ask ", first, "Ada", second, " for tea."]).sentences
    assert plain_text.written(written_back(sentence, "Bitte um Tee bei Ada.")[0]).endswith(
        " [Ada]."
    )


def _tagged(children):
    return [Mark("open"), *(item for child in children for item in child), Mark("close")]


WORDS = [
    "Tea ",
    "is ",
    "hot",
    ". ",
    ", ",
    " ",
    "%s",
    "{a} ",
    "cart",
    "shopping ",
    "茶",
    "🎉",
    "X1 ",
]
LEAVES = st.sampled_from(WORDS).map(lambda word: [word]) | st.sampled_from(
    ["word", "point", "break"]
).map(lambda kind: [Mark(kind)])
SEGMENTS = st.lists(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4).map(_tagged)))
OUTPUTS = st.lists(st.sampled_from(["Tee ", "X1", "X2 ", "Y1 ", ".", "茶", "Korb "]), min_size=1)


def holders(segment):
    """For each mark but a word, the tag that it is in. A closing mark is in its own."""
    found, opened = {}, [None]
    for mark in (item for item in segment if isinstance(item, Mark) and item.kind != "word"):
        found[mark] = opened.pop() if mark.kind == "close" else opened[-1]
        opened += [mark] * (mark.kind == "open")
    return found


@given(SEGMENTS, st.data())
def test_whatever_the_model_writes_each_mark_is_there_once_and_nested(cutter, pieces, data):
    segment = tidied(Mark(it.kind) if isinstance(it, Mark) else it for p in pieces for it in p)
    cut = cutter.cut(segment)
    outputs = ["".join(data.draw(OUTPUTS)).strip() for _ in cut.sentences]
    whole = cut.joined(
        [written_back(*pair)[0] for pair in zip(cut.sentences, outputs, strict=True)]
    )
    marks = [sorted(id(it) for it in each if isinstance(it, Mark)) for each in (segment, whole)]
    assert marks[0] == marks[1]
    assert holders(whole) == holders(segment)
    for kept in ("%s", "{a}", "🎉"):
        assert plain(whole).count(kept) == plain(segment).count(kept)
