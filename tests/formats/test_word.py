"""Word documents: every story is translated, and all that is not prose stays whole."""

import io
import struct
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import docx
import pytest
from docx.oxml.ns import nsdecls, nsmap
from lxml import etree

from tests.formats.fakes import mirrored, saying, shouted, shown, through
from tokenmill.errors import DatasetError
from tokenmill.formats import word
from tokenmill.formats.files import Language

GERMAN = Language.of("de")
TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.{}+xml"
BOLD, ITALIC, RAISED = "<w:b/>", "<w:i/>", '<w:vertAlign w:val="superscript"/>'


def run(text, look=""):
    return holding(f'<w:t xml:space="preserve">{text}</w:t>', look)


def holding(content, look=""):
    return f"<w:r><w:rPr>{look}</w:rPr>{content}</w:r>"


def paragraph(*content):
    return f"<w:p>{''.join(content)}</w:p>"


def step(name):
    return holding(f'<w:fldChar w:fldCharType="{name}"/>')


def field(code, *result):
    instruction = holding(f"<w:instrText>{code}</w:instrText>")
    return "".join([step("begin"), instruction, step("separate"), *result, step("end")])


def control(content, kind=""):
    return f"<w:sdt><w:sdtPr>{kind}</w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


def zipped(members, method=ZIP_DEFLATED):
    with ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def members(body, **others):
    parts = {"document": f"<w:body>{body}</w:body>", **others}
    kinds = {name: TYPE.format(name.replace("document", "document.main")) for name in parts}
    listed = (f'<Override PartName="/word/{n}.xml" ContentType="{k}"/>' for n, k in kinds.items())
    return {"[Content_Types].xml": f"<Types>{''.join(listed)}</Types>"} | {
        f"word/{name}.xml": f"<w:{name} {nsdecls('w', 'wp', 'r', 'm')}>{content}</w:{name}>"
        for name, content in parts.items()
    }


def read(body, target=GERMAN, **others):
    return word.read(zipped(members(body, **others)), target)


def found(data, path, part="document"):
    tree = etree.fromstring(ZipFile(io.BytesIO(data)).read(f"word/{part}.xml"))
    return tree.xpath(path, namespaces=nsmap)


NOTE = holding('<w:footnoteReference w:id="2"/>')
START, END = '<w:bookmarkStart w:id="1" w:name="a"/>', '<w:bookmarkEnd w:id="1"/>'
LINK = f'<w:hyperlink r:id="rId4">{run("our ")}{run("site", BOLD)}</w:hyperlink>'
DELETED = f'<w:del w:id="3">{holding("<w:delText>old</w:delText>")}</w:del>'
BOX = f"<w:pict><w:txbxContent>{paragraph(run('In a box'))}</w:txbxContent></w:pict>"
CASES = {
    "Hello there": [run("Hel"), "<w:proofErr/>", run("lo", "<w:noProof/>"), run(" there")],
    "It is <very good> indeed": [
        *(run("It is "), run("very", BOLD), run(" "), run("good", BOLD), run(" indeed"))
    ],
    "All of it is bold": [run("All of it is bold", BOLD)],
    "See <our <site>> now": [run("See "), LINK, run(" now")],
    "See <this> now": [run("See "), field("HYPERLINK x", run("this", ITALIC)), run(" now")],
    "Page [3] of it": [run("Page "), field("PAGE", run("3")), run(" of it")],
    "Tea^ is ^hot^ now": [run("Tea"), NOTE, run(" is "), START, run("hot"), END, run(" now")],
    "At the edges": [START, holding("<w:tab/>"), run("At the edges"), END, NOTE],
    "A ^<new> day": [run("A "), DELETED, f'<w:ins w:id="4">{run("new")}</w:ins>', run(" day")],
    "Dear <friend>": [run("Dear "), control(run("friend"))],
    "Due [May 1]": [run("Due "), control(run("May 1"), "<w:date/>")],
    "One|two": [holding("<w:t>One</w:t><w:br/><w:t>two</w:t>")],
    "Press [] here": [run("Press "), holding("<w:drawing><wp:inline/></w:drawing>"), run(" here")],
    "Run [ls] now": [run("Run "), run("ls", '<w:rStyle w:val="VerbatimChar"/>'), run(" now")],
    "Use [cd] now": [run("Use "), run("cd", '<w:rStyle w:val="CodeBlockChar1"/>'), run(" now")],
    "Be kind": ['<w:pPr><w:pStyle w:val="CodeofConduct"/></w:pPr>', run("Be kind")],
    "Sign [   ] here": [run("Sign "), run("   ", "<w:u/>"), run(" here")],
    "12 m^ of it": [run("12 m"), run("2", RAISED), run(" of it")],
    "On the 21st day": [run("On the 21"), run("st", RAISED), run(" day")],
    "Pure H<2>O": [run("Pure H"), run("2", RAISED.replace("super", "sub")), run("O")],
    "Seen ^too": [run("Seen "), run("hidden", "<w:vanish/>"), run("too")],
}


@pytest.mark.parametrize("expected", CASES)
def test_a_paragraphs_segment_and_what_survives_any_order(expected):
    data = zipped(members(paragraph(*CASES[expected])))
    document = word.read(data, GERMAN)
    assert [*map(shown, document.segments)] == [expected]
    moved = shown(mirrored(document.segments[0]))
    written = through(document, mirrored)
    assert shown(word.read(written, GERMAN).segments[0]).strip("^") == moved.strip("^")

    def others(data):
        prose = "self::w:r or self::w:t or self::w:proofErr or ancestor-or-self::w:rPr"
        return sorted((each.tag, each.items()) for each in found(data, f"//*[not({prose})]"))

    assert others(written) == others(data)


def test_looks_go_with_their_words():
    body = paragraph(run("It is ", ITALIC), run("hot", BOLD), run(" today", ITALIC), LINK)
    written = through(read(body), mirrored)
    assert found(written, "//w:r[w:rPr/w:b]/w:t/text()") == ["SITE", "HOT"]
    assert found(written, "//w:r[w:rPr/w:i]/w:t/text()") == [" TODAY", "IT IS "]
    assert found(written, "//w:hyperlink//w:t/text()") == ["SITE", "OUR "]
    assert set(found(written, "//w:lang/@w:val")) == {"de-DE"}


def test_a_bookmark_still_starts_before_it_ends():
    written = through(read(paragraph(run("a"), START, run("b"), END, run("c"))), mirrored)
    assert found(written, "//w:bookmarkStart/following-sibling::w:bookmarkEnd")


def test_a_table_of_contents_stays_one_field():
    entry = run("Start") + holding("<w:tab/>") + field("PAGEREF a", run("1"))
    opening = step("begin") + holding("<w:instrText>TOC</w:instrText>") + step("separate")
    body = paragraph(opening, entry) + paragraph(entry, step("end"))
    steps = "//w:fldChar/@w:fldCharType | //w:instrText/text()"
    written = through(read(body), mirrored)
    assert found(written, steps) == found(zipped(members(body)), steps)
    assert found(written, "//w:t/text()") == ["1", "START"] * 2


def test_every_story_is_translated():
    def table(content):
        return f"<w:tbl><w:tr><w:tc>{content}</w:tc></w:tr></w:tbl>"

    body = table(table(paragraph(run("Inner"))) + paragraph(run("Outer")))
    body += control(paragraph(run("Beside "), holding(BOX), run("it")))
    parts = ("header", "footer", "footnotes", "endnotes", "comments")
    written = through(read(body, **{name: paragraph(run(name)) for name in parts}))
    assert found(written, "//w:t/text()") == ["INNER", "OUTER", "BESIDE ", "IN A BOX", "IT"]
    for name in parts:
        assert found(written, "//w:t/text()", name) == [name.upper()]


def test_bound_text_stays_with_a_warning():
    document = read(control(paragraph(run("Title")), "<w:dataBinding/>"))
    assert (document.segments, "properties" in document.warnings[0]) == ([], True)


def test_text_never_becomes_markup():
    written = through(read(paragraph(run("a"))), saying(" </w:t><w:br/>&amp;\x00 "))
    assert found(written, "//w:t[@xml:space='preserve']/text()") == [" </w:t><w:br/>&amp; "]


def test_right_to_left_and_back():
    body = paragraph('<w:pPr><w:jc w:val="center"/></w:pPr>', run("Hello", BOLD))
    arabic = through(read(body, Language.of("arb_Arab")), saying("مرحبا"))
    tags = [etree.QName(each).localname for each in found(arabic, "//w:pPr/* | //w:rPr/*")]
    assert tags == ["bidi", "jc", "b", "bCs", "rtl", "lang"]
    back = through(word.read(arabic, GERMAN), saying("Hallo"))
    assert found(back, "//w:bidi/@w:val | //w:rtl") == ["0"]


def test_strict_open_xml_stays_strict():
    strict = "http://purl.oclc.org/ooxml/wordprocessingml/main"
    parts = {n: c.replace(nsmap["w"], strict) for n, c in members(paragraph(run("Tea"))).items()}
    written = through(word.read(zipped(parts), GERMAN))
    assert found(written, f"//*[namespace-uri()='{strict}']/text()") == ["TEA"]


def test_a_whole_package_keeps_its_other_parts():
    made = docx.Document()
    made.add_heading("A title")
    made.sections[0].header.paragraphs[0].text = "A header"
    made.save(source := io.BytesIO())
    written = io.BytesIO(through(word.read(source.getvalue(), GERMAN), shouted))
    again = docx.Document(written)
    assert (again.paragraphs[0].text, again.paragraphs[0].style.name) == ("A TITLE", "Heading 1")
    before, after = ZipFile(source), ZipFile(written)
    changed = [name for name in before.namelist() if before.read(name) != after.read(name)]
    assert changed == ["word/document.xml", "word/header1.xml"]


def understated():
    """An archive whose last member is far larger than it says."""
    data = bytearray(zipped(members("") | {"word/media/a.bin": bytes(300_000)}))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 10)
    return bytes(data)


OLE = b"\xd0\xcf\x11\xe0"
FAULTS = {
    "old .doc format": OLE + bytes(600),
    "encrypted": OLE + "EncryptedPackage".encode("utf-16-le"),
    "RTF": b"{\\rtf1 Hello}",
    "empty": b"",
    "damaged or cut short: File is not": zipped(members(""))[:-30],
    "damaged or cut short: Bad CRC": understated(),
    "compressed in a way": zipped(members(""), ZIP_BZIP2),
    "no Word document": zipped({"content.xml": "<a/>"}),
    "word/document.xml is not valid XML": zipped(members("<w:p>")),
    "DOCTYPE": zipped(members("") | {"word/document.xml": '<!DOCTYPE a [<!ENTITY b "c">]><a/>'}),
    "it unpacks to more than": zipped(members("") | {"word/media/a.bin": bytes(300_000)}),
    "its text unpacks to more than": zipped(members("<w:p/>" * 20_000)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message, monkeypatch):
    monkeypatch.setattr(word.archive, "MOST_UNPACKED", 200_000)
    monkeypatch.setattr(word.archive, "MOST_TEXT", 100_000)
    with pytest.raises(DatasetError, match=message):
        word.read(FAULTS[message], GERMAN)
