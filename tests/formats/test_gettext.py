"""gettext's files: new translations are filled in, and all else stays as it was written."""

import shutil
import subprocess

import polib
import pytest

from tests.formats.fakes import saying, shown, through
from tokenmill.errors import DatasetError
from tokenmill.formats import gettext
from tokenmill.formats.files import Language

TEMPLATE = r"""# A title.
#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: tea 1.0\n"
"PO-Revision-Date: YEAR-MO-DA HO:MI+ZONE\n"
"Last-Translator: FULL NAME <EMAIL@ADDRESS>\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

"""
BODY = r"""#no space here
#. A hint.
#: my file.c:1
msgctxt "verb"
msgid "a cat"
msgstr "{}"

#, c-format
msgid ""
"\nOpen \"%s\" "
"with a cat\n"
msgstr {}

#, fuzzy
#| msgid "a rat"
msgid "the cat"
msgstr "die Ratte"

#. Why it went.
#, fuzzy
#~| msgid "older"
#~ msgid "old cat"
#~ msgstr ""
"""
PLURAL = '#, c-format\nmsgid "{}"\nmsgid_plural "%d cats"\nmsgstr[0] ""\nmsgstr[1] ""\n'


def dogs(segment):
    return [item.replace("cat", "dög") if isinstance(item, str) else item for item in segment]


def read(text, to="de", source="en", **options):
    return gettext.read(text, Language.of(source), Language.of(to), **options)


def translated(text, translate=dogs, **options):
    return through(read(text, **options), translate).decode()


def catalog(*ids):
    return "".join(f'msgid "{each}"\nmsgstr ""\n\n' for each in ids)


def header(**fields):
    lines = "".join(f"{name.replace('_', '-')}: {value}\\n" for name, value in fields.items())
    return f'msgid ""\nmsgstr "{lines}"\n\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_empty_translations_change(newline):
    written = translated((TEMPLATE + BODY.format("", '""')).replace("\n", newline))
    expected = BODY.format("a dög", '""\n"\\n"\n"Open \\"%s\\" with a dög\\n"')
    assert written.endswith(expected.replace("\n", newline))
    assert written.startswith(f'# A title.{newline}msgid ""')


@pytest.mark.parametrize("opening", [TEMPLATE, ""])
def test_the_header_fits_the_translation(opening):
    fields = polib.pofile(translated(opening + catalog("cat"), to="pt-br")).metadata
    assert (fields["Language"], fields["Content-Type"]) == ("pt_BR", "text/plain; charset=UTF-8")
    assert "INTEGER" not in fields["Plural-Forms"]


@pytest.mark.parametrize(
    ("to", "one", "forms"),
    [
        ("de", "One cat", ["One dög", "%d dögs"]),
        ("ja", "%d cat", ["%d dögs"]),
        ("ru", "%d cat", ["%d dög", "%d dögs", "%d dögs"]),
        ("ru", "One cat", ["%d dögs"] * 3),
        ("ar", "One cat", ["%d dögs", "One dög", *["%d dögs"] * 4]),
    ],
)
def test_plural_forms_are_the_targets(to, one, forms):
    (entry,) = polib.pofile(translated(TEMPLATE + PLURAL.format(one), to=to))
    assert [*entry.msgstr_plural.values()] == forms


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext")
@pytest.mark.parametrize("to", ["de", "fr", "ja", "ru", "ar"])
def test_msgfmt_accepts_it(to):
    text = translated(
        f"{TEMPLATE}{PLURAL.format('One cat')}\n{BODY.format('', chr(34) * 2)}", to=to
    )
    command = ["msgfmt", "--check", "--output-file=-", "-"]
    result = subprocess.run(command, input=text.encode(), capture_output=True)
    assert (result.stderr, "dög".encode() in result.stdout) == (b"", True)


def test_a_catalogs_own_rule_and_forms_are_kept():
    rule = "nplurals=2; plural=(n > 1);"
    begun = PLURAL.format("%d cat").replace('[0] ""', '[0] "%d chat"')
    written = polib.pofile(translated(header(Language="fr_CA", Plural_Forms=rule) + begun, to="fr"))
    assert (written.metadata["Language"], written.metadata["Plural-Forms"]) == ("fr_CA", rule)
    assert written[0].msgstr_plural == {0: "%d chat", 1: "%d dögs"}


def test_a_languages_variant_keeps_its_rule():
    rule = "nplurals=4; plural=n==1 ? 3 : n%10==1 ? 0 : n%10<5 ? 1 : 2;"
    begun = header(Language="sr@latin", Plural_Forms=rule) + PLURAL.format("%d cat")
    written = polib.pofile(translated(begun, to="sr")).metadata
    assert (written["Language"], written["Plural-Forms"]) == ("sr@latin", rule)


def test_a_catalog_of_keys_is_translated_from_its_texts():
    text = header(Language="en") + 'msgid "pet.name"\nmsgstr "A cat"\n'
    assert polib.pofile(translated(text))[0].msgstr == "A dög"
    with pytest.raises(DatasetError, match="has English texts, which would be mixed with German"):
        read(text, source="fr")


@pytest.mark.parametrize(
    ("source", "seen", "translation", "written"),
    [
        ("_Open", "Open", "Dort offen", "Dort _offen"),
        ("E_xit", "Exit", "Beenden", "_Beenden"),
        ("Save &As...", "Save As...", "名前を付けて保存...", "名前を付けて保存(&A)..."),
        ("&Show %s", "Show %s", "%s zeigen", "%s &zeigen"),
        ("R&D & more", "R&D & more", "F&E", "F&E"),
        ("Bad file_name", "Bad file_name", "Falsch", "Falsch"),
    ],
)
def test_accelerators(source, seen, translation, written):
    document = read(catalog(source, "_Help", "&Help"))
    assert shown(document.segments[0]) == seen
    assert polib.pofile(through(document, saying(translation)).decode())[0].msgstr == written


def test_what_would_break_a_program_is_fuzzy():
    document = read('#, c-format\nmsgid "%d percent"\nmsgstr ""\n\n' + catalog("ten percent"))
    entries = polib.pofile(through(document, saying("%d %")).decode())
    assert [entry.flags for entry in entries] == [["fuzzy", "c-format"], []]
    assert document.warnings == ["line 2: marked fuzzy, as placeholders changed"]


def test_fuzzy_marks_only_what_is_new():
    text = (
        '#, fuzzy\n#~ msgid "a"\n#~ msgstr ""\n\nmsgid "cat"\nmsgstr ""\n\nmsgid "b"\nmsgstr "c"\n'
    )
    entries = polib.pofile(translated(text, fuzzy=True))
    assert {e.msgid: e.flags for e in entries} == {"a": ["fuzzy"], "cat": ["fuzzy"], "b": []}


def test_text_never_becomes_syntax():
    words = 'a "b" \\n c\nmsgid "d"'
    assert [e.msgstr for e in polib.pofile(translated(catalog("x"), saying(words)))] == [words]


def test_what_is_not_translated_stays_empty():
    document = read(text := catalog("\\033[1mcat", "a cat"))
    assert document.write([None]).decode().endswith(text)
    assert document.warnings == ["line 1: left as it is, for its control characters"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Some prose.", "line 1 is not valid"),
        ('msgid "a"\nmsgstr ""\n\nmsgid "b\nmsgstr ""', "line 4 is not valid"),
        ('msgid "a"\nmsgid "b"\nmsgstr ""', r"syntax error \(line 2\)"),
        ('msgid "a"\n', "cut short"),
        (header(Language="de", Plural_Forms="nplurals=2; plural=n ?;"), "Plural-Forms is not"),
    ],
)
def test_a_fault_is_named(text, message):
    with pytest.raises(DatasetError, match=message):
        read(text)
