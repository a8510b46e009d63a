"""SRT and WebVTT: only the words change, and a cue's lines are one text."""

import pytest

from tests.formats.fakes import saying, shouted, shown, through
from tokenmill.errors import DatasetError
from tokenmill.formats.files import Language, spliced
from tokenmill.formats.subtitles import srt_passages, vtt_bytes, vtt_passages


def srt(*cues, pause=0):
    def clock(seconds):
        return f"00:00:{seconds:02},000"

    times = (f"{clock(n * (2 + pause))} --> {clock(n * (2 + pause) + 2)}" for n in range(len(cues)))
    return "".join(f"{n + 1}\n{each}\n{cues[n]}\n\n" for n, each in enumerate(times))


def vtt(*cues):
    return "WEBVTT\n\n" + srt(*cues).replace(",000", ".000")


def document(text):
    return spliced(text, vtt_passages if text.startswith("WEBVTT") else srt_passages)


def translated(text, translate=shouted):
    return through(document(text), translate).decode()


@pytest.mark.parametrize(
    ("cue", "segments"),
    [
        ("Where is\nthe station?", ["Where is the station?"]),
        ("{\\an8}<i>Where is\nthe station?</i>", ["Where is the station?"]),
        ("<i>Where is</i>\n<i>the station?</i>", ["Where is the station?"]),
        ('<b>Go</b> to <font color="red">bed</font>', ["<Go> to <bed>"]),
        ("- Who is it?\n- It is me.", ["Who is it?", "It is me."]),
        ("<i>-Who is it?\n-It is me.</i>", ["Who is it?", "It is me."]),
        ("Who is it? \n– Me.", ["Who is it?", "Me."]),
        ("- Who is it? - Me.", ["Who is it?", "Me."]),
        ("[door opens]\nCome in.", ["[door opens]", "Come in."]),
        ("Come in.\nANNA: Thanks.", ["Come in.", "ANNA: Thanks."]),
        ("♪ Sing a song ♪", ["Sing a song"]),
        ("-5 degrees, and a < b", ["-5 degrees, and a < b"]),
        ("It was\n10:30:15 then", ["It was 10:30:15 then"]),
        ("One\n\nmore", ["One more"]),
        ("<i></i>", []),
    ],
)
def test_a_cues_segments(cue, segments):
    assert [*map(shown, document(srt(cue, "End.")).segments)] == [*segments, "End."]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_only_the_words_of_srt_change(newline):
    text = (
        "\n7\n0:00:01.5 --> 00:00:02,000 X1:40 X2:600\n{\\an8}<i>- @one.\n- @two.</i>\n \n"
        "7\n00:00:09,000 --> 00:00:03,000\n\n\n\n"
        "00:00:04,000-->00:00:05,000\n@three and\n@four more.\n"
        "9\n00:00:06,000 --> 00:00:07,000\n@five."
    ).replace("\n", newline)
    expected = text
    for words in ("one", "two", "three and", "four more", "five"):
        expected = expected.replace(f"@{words}", words.upper())
    assert translated(text.replace("@", "")) == expected


def test_only_the_words_of_webvtt_change():
    text = (
        "WEBVTT - A film\nKind: captions\n\nREGION\nid:top\n\nSTYLE\n::cue { color: red }\n\n"
        "NOTE a remark\nof two lines\n\nopening\n00:01.000 --> 00:02.000 align:start line:0\n"
        "<v.loud Anna Lee>{}\n<v Bob>{}</v>\n\n00:03.000 --> 00:04.000\n \n<c.red>{}</c>\n"
    )
    said = text.replace("{ color: red }", "{{}}").format
    assert translated(said("Tom &amp; I", "a &lt;b&gt;", "Yes.")) == said(
        "TOM &amp; I", "A &lt;B&gt;", "YES."
    )


@pytest.mark.parametrize(
    ("cue", "translation", "lines"),
    [
        ("a\nb", "Wenn du kommst, dann gehen wir los", "Wenn du kommst,\ndann gehen wir los"),
        ("a\nb", "Ja.", "Ja."),
        ("a\nb", "Vraiment - non ?", "Vraiment -\nnon ?"),
        ("a\nb", "你来的话，我们就出发吧", "你来的话，\n我们就出发吧"),
        ("a", "Eins\n\nzwei", "Eins zwei"),
        ("a", "wort " * 9 + "wort", "wort wort wort wort wort\nwort wort wort wort wort"),
    ],
)
def test_a_translation_is_wrapped_anew(cue, translation, lines):
    assert translated(srt(cue), saying(translation)) == srt(lines)


def test_a_sentence_over_several_cues_is_shared_out():
    cues = ("When the rain stops,", "<i>we will go to the park</i>", "and play.")
    assert [*map(shown, document(srt(*cues)).segments)] == [
        "When the rain stops, we will go to the park and play."
    ]
    german = saying("Wenn der Regen aufhört, gehen wir alle in den Park und spielen.")
    assert translated(srt(*cues), german) == srt(
        "Wenn der Regen aufhört,", "<i>gehen wir alle in den Park</i>", "und spielen."
    )
    assert translated(srt(*cues), saying("Na los.")) == srt("Na", "<i>los.</i>", "los.")


@pytest.mark.parametrize(
    "text",
    [
        srt("When it stops,", "we go.", pause=5),
        srt("When it stops,", "- we go."),
        srt("It stops.", "we go."),
        srt("no marks at all", "in these captions"),
    ],
)
def test_other_cues_stay_apart(text):
    assert len(document(text).segments) == 2


def test_text_never_becomes_markup():
    words = "<i>a</i> {\\an8} 0:01 --> b"
    assert translated(vtt("x" * 50), saying(words)) == vtt(
        "&lt;i&gt;a&lt;/i&gt; &#123;\\an8} 0:01 --&gt; b"
    )
    (again,) = document(translated(srt("x" * 50), saying(words))).segments
    assert shown(again).replace("\u2060", "") == words


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("uno dos tres", "uno<00:00.500> dos<00:01.000> tres"),
        ("a b c d e f", "a b<00:00.500> c d<00:01.000> e f"),
        ("uno", "uno<00:00.500><00:01.000>"),
    ],
)
def test_karaoke_times_are_spread_over_the_translation(words, expected):
    assert translated(vtt("one<00:00.500> two<00:01.000> six"), saying(words)) == vtt(expected)


def test_the_header_gets_the_new_language():
    text = "WEBVTT\r\nLanguage: {}\r\n\r\n00:00.000 --> 00:01.000\r\nLanguage: en\r\n"
    assert vtt_bytes(text.format("en"), Language.of("pt-BR")).decode() == text.format("pt-BR")
    bare = text.replace("Language: {}\r\n", "")
    assert vtt_bytes(bare, Language.of("de")).decode() == bare


@pytest.mark.parametrize(
    ("passages", "text", "message"),
    [
        (srt_passages, "Just some prose.", "there is no cue"),
        (srt_passages, "A title\n\n" + srt("a"), "text outside the cues"),
        (srt_passages, srt("a", "b").replace("02,000 --> 00", "02,000 -> 00"), "line 6 should be"),
        (srt_passages, srt("a") + "2\nb\n", "the cue numbered on line 5 has no times"),
        (srt_passages, vtt("a"), "give --format vtt"),
        (vtt_passages, srt("a"), "give --format srt"),
        (vtt_passages, vtt("a", "b").replace("02.000 -->", "02,000 -->"), "line 8 should be"),
    ],
)
def test_a_fault_is_named(passages, text, message):
    with pytest.raises(DatasetError, match=message):
        passages(text)
