"""`tokenmill translate`: what it refuses before the model loads, and what it leaves on disk."""

import asyncio
import io
import sys
from types import SimpleNamespace

import docx
import pytest

from tests.docs.test_pages import run_commands
from tests.formats.fakes import shouted
from tokenmill import cli, launcher
from tokenmill.cli.translate import outcomes, reading
from tokenmill.errors import GenerationError

CUE = "1\n00:00:01,000 --> 00:00:02,000\n{}\n\n"


@pytest.fixture
def translate(tmp_path, monkeypatch, caplog):
    """Writes a file and runs the command in its folder. Returns the status."""
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)
    caplog.set_level("INFO", "tokenmill")
    monkeypatch.chdir(tmp_path)

    def run(source, content, target, *flags):
        if content is not None:
            (tmp_path / source).write_bytes(content.encode() if type(content) is str else content)
        return cli.run(["translate", source, target, "--to", "de", *flags])

    return run


@pytest.fixture
def model(monkeypatch):
    """A model that shouts, and records its calls."""

    class Model:
        def __init__(self):
            self.loaded, self.calls, self.running, self.most_running = False, [], 0, 0

        async def __aenter__(self):
            self.loaded = True
            return self

        async def __aexit__(self, *_):
            pass

        async def check(self, parameters):
            self.parameters = parameters

        async def replies(self, call):
            self.calls.append(text := call.prompts[0])
            self.running += 1
            await asyncio.sleep(0)
            self.most_running, self.running = max(self.most_running, self.running), self.running - 1
            if "fails" in text:
                raise GenerationError("it failed")
            if "interrupts" in text:
                raise KeyboardInterrupt
            warnings = ["it is odd"] * ("odd" in text)
            return [SimpleNamespace(segment=shouted(call.segments[0]), warnings=warnings)]

    fake = Model()
    monkeypatch.setattr(outcomes, "AsyncLLM", lambda _: fake)
    return fake


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_real_model_translates_a_word_file(translate, tmp_path, caplog, capsys):
    made = docx.Document()
    paragraph = made.add_paragraph("The house is ")
    paragraph.add_run("small").bold = True
    paragraph.add_run(".")
    made.save(source := io.BytesIO())
    flags = ("--from", "en", "--model-id", "google-t5/t5-small", "--device", "cpu")
    assert translate("in.docx", source.getvalue(), "out.docx", *flags, "--threads", "1") == 0
    runs = docx.Document(tmp_path / "out.docx").paragraphs[0].runs
    assert [(r.text, r.bold) for r in runs] == [
        ("Das Haus ist ", None),
        ("klein", True),
        (".", None),
    ]
    assert "1/1" in capsys.readouterr().err


@pytest.mark.slow
def test_the_manuals_example(tmp_path):
    run_commands("docs/translate-files.md", tmp_path)
    assert (tmp_path / "film.de.srt").read_text().endswith("Das Haus\nist <i>klein</i>.\n")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.TXT", "{}\r\n\r\n42\r\n"),
        ("a.md", "# {}\n\n```\ncode\n```\n"),
        ("a.htm", "<p class=a>{}</p><script>code</script>"),
        ("a.srt", "\ufeff" + CUE),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n{}\n"),
    ],
)
def test_the_suffix_names_the_format(translate, model, tmp_path, name, form):
    assert translate(name, form.format("Hot tea"), "out") == 0
    assert (tmp_path / "out").read_bytes().decode() == form.format("HOT TEA")


def test_distinct_segments_run_once_and_together(translate, model, tmp_path):
    cues = ["A <b>b</b> c.", "A <i>b</i> c.", *(f"Cup {n}." for n in range(50))]
    assert translate("a.dat", "".join(map(CUE.format, cues)), "out", "--format", "srt") == 0
    assert (len(model.calls), model.most_running) == (51, 32)
    expected = CUE.format("A <b>B</b> C.") + CUE.format("A <i>B</i> C.")
    assert (tmp_path / "out").read_text().startswith(expected)


PAGE = '<!DOCTYPE html><html lang="{}"><head>{}</head><body><p>{}</p></body></html>'
CATALOG = 'msgid ""\nmsgstr "Content-Type: text/plain; charset={}\\n"\n\nmsgid "чай"\nmsgstr ""\n'


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a.txt", "café".encode("utf-16"), [], "\ufeffCAFÉ"),
        ("a.txt", "чай".encode("cp1251"), ["--encoding", "cp1251"], "ЧАЙ"),
        ("a.po", CATALOG.format("KOI8-R").encode("koi8-r"), [], 'msgstr "ЧАЙ"\n'),
        ("a.html", "<meta charset=latin1><p>Un œuf".encode(), [], "utf-8><p>UN ŒUF"),
        ("a.html", "<meta charset=koi8-r><p>Да".encode("koi8-r"), [], "utf-8><p>ДА"),
        ("a.html", "<meta charset=iso-8859-15><p>a 5 €".encode("iso8859-15"), [], "<p>A 5 €"),
        ("a.txt", "a ~{ab~} b", [], "A ~{AB~} B"),
        ("a.po", CATALOG.format("KOI8-R").encode(), [], 'msgstr "ЧАЙ"\n'),
        ("a.po", CATALOG.format("KOI8-R").encode("utf-8-sig"), [], 'msgstr "ЧАЙ"\n'),
        (
            "a.html",
            PAGE.format("fr", "<meta charset=ISO-8859-1>", "œuf").encode("cp1252"),
            [],
            PAGE.format("de", "<meta charset=utf-8>", "ŒUF"),
        ),
        (
            "a.html",
            PAGE.format("fr", "", "&oelig;uf").encode(),
            [],
            PAGE.format("de", '<meta charset="utf-8"/>', "ŒUF"),
        ),
    ],
)
def test_the_output_is_utf8_and_says_so(translate, model, tmp_path, name, content, flags, expected):
    assert translate(name, content, "out", *flags) == 0
    assert (tmp_path / "out").read_bytes().decode().endswith(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.json", '{"tea": "Tee"}'),
        ("g.csv", "\ufefftea;Tee\r\n;\r\n"),
        ("g.tsv", "tea\tTee\n"),
        ("g.csv", "English,Deutsch\ntea,Tee\n"),
        ("g.txt", "en\tde\ntea\tTee\n"),
        ("g.csv", "Source, Target\ntea, Tee\n"),
        ("g.csv", "Our terms\nNote,German,French\n,Tee,tea\nnew,,cup\n"),
    ],
)
def test_flags_become_parameters(translate, model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    flags = ("--from", "auto", "--glossary", name, "--parameters", '{"num_beams": 2}')
    assert translate("a.txt", "Nous buvons du thé dans le jardin.", "out", *flags) == 0
    given = {"src_lang": "fr", "tgt_lang": "de", "glossary": {"tea": "Tee"}, "num_beams": 2}
    assert model.parameters.given() == given


@pytest.mark.parametrize(
    ("source", "content", "rest", "message"),
    [
        ("a.txt", None, ["out"], "cannot read a.txt: No such file"),
        ("a.txt", "Tea", ["./a.txt", "--overwrite"], "the same file"),
        ("a.txt", "Tea", ["."], "OUT must be a file"),
        ("a.txt", "Tea", ["no/out"], "cannot write no/out: No such file"),
        ("a.txt", "Tea" * 400, ["out"], "is larger than"),
        ("a.dat", "Tea", ["out"], "give --format"),
        ("a.doc", "Tea", ["out"], "save a.doc as .docx"),
        ("a.srt", "Tea", ["b.vtt"], "not converted to .vtt"),
        ("a.srt", "Tea", ["b.srt"], "a.srt: there is no cue"),
        ("a.txt", b"a\n\xe9", ["out", "--encoding", "utf-8"], "line 2 of a.txt is not in utf-8"),
        ("a.txt", "Tea", ["out", "--encoding", "rot13"], "rot13 is unknown"),
        ("a.txt", b"PK\3\4\0\0\0\0", ["out"], "not text"),
        ("a.docx", "Tea", ["out", "--encoding", "utf-8"], "--encoding is not for Word"),
        ("a.txt", "Tea", ["out", "--fuzzy"], "--fuzzy is only for"),
        ("a.txt", "Tea", ["out", "--parameters", "{"], "--parameters is not valid JSON"),
        ("a.txt", "Tea", ["out", "--parameters", '{"tgt_lang": "fr"}'], "give --to instead"),
        ("a.json", "Tea", ["out", "--glossary", "a.json"], "a.json is not valid JSON"),
        ("a.json", "[1]", ["out", "--glossary", "a.json"], "--glossary: "),
        ("a.csv", "a,b\nc,\n", ["out", "--glossary", "a.csv"], "line 2 of a.csv should be"),
        ("a.csv", "a,b\na,c\n", ["out", "--glossary", "a.csv"], "translates 'a' again"),
        ("a.csv", bytes(range(256)), ["out", "--glossary", "a.csv"], "as CSV in UTF-8"),
        ("a.csv", "en,de\n", ["out", "--glossary", "a.csv"], "has no term"),
    ],
)
def test_refused_before_the_model_loads(
    translate, model, tmp_path, caplog, monkeypatch, source, content, rest, message
):
    monkeypatch.setattr(reading, "MOST_TEXT", 1000)
    assert translate(source, content, *rest) == 1
    assert message in caplog.text
    assert (model.loaded, names(tmp_path)) == (False, [source] * (content is not None))


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_link_to_the_input_is_the_input(translate, model, tmp_path, link):
    (tmp_path / "a.txt").write_text("Tea")
    getattr(tmp_path / "b.txt", link)(tmp_path / "a.txt")
    assert translate("a.txt", None, "b.txt", "--overwrite") == 1
    assert (tmp_path / "a.txt").read_text() == "Tea"


def test_a_missing_library_names_the_extra(translate, monkeypatch, caplog):
    for module in ("subtitles", "subtitles.cues"):
        monkeypatch.delitem(sys.modules, f"tokenmill.formats.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "srt", None)
    assert translate("a.srt", CUE.format("Tea"), "out") == 1
    assert "pip install '.[translate]'" in caplog.text


@pytest.mark.parametrize(
    ("text", "flags", "status", "left"),
    [
        ("Tea", [], 1, "earlier"),
        ("Tea", ["--overwrite"], 0, "TEA"),
        ("It fails.", ["--overwrite"], 1, "earlier"),
        ("Tea\n\nIt interrupts.", ["--overwrite"], 130, "earlier"),
    ],
)
def test_an_earlier_output_is_replaced_whole_or_not(
    translate, model, tmp_path, text, flags, status, left
):
    (tmp_path / "out").write_text("earlier")
    assert translate("a.txt", text, "out", *flags) == status
    assert ((tmp_path / "out").read_text(), names(tmp_path)) == (left, ["a.txt", "out"])


def test_warnings_and_failures_have_their_places(translate, model, tmp_path, caplog):
    assert translate("a.txt", "Tea\n\nAn odd one.\n\nIt fails.\n", "out") == 1
    assert (tmp_path / "out").read_text() == "TEA\n\nAN ODD ONE.\n\nIt fails.\n"
    assert {"a.txt, line 3: it is odd", "a.txt, line 5: it failed"} <= set(caplog.messages)
