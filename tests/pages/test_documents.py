"""The playground's document view."""

import re

import pytest

from tests.pages.conftest import expect
from tests.pages.steps import HOSTILE, clipboard, drop, fill, press, say, visit, written

pytestmark = pytest.mark.slow
LETTER = "Good morning.\n\nThe house is small. Tea is 茶 in Chinese.\n\nThank you."


@pytest.fixture
def t5(page, shared):
    visit(page, client := shared("google-t5/t5-small"))
    return client


def open_file(page, name, content):
    with page.expect_file_chooser() as chooser:
        press(page, "Open a file")
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})


def downloaded(page):
    with page.expect_download() as download:
        press(page, "Download")
    return download.value.suggested_filename, download.value.path().read_bytes().decode()


def test_a_pasted_letter_comes_back_in_german_with_its_paragraphs(page, t5):
    expect(page.locator("[name=tgt_lang] option")).to_have_text(["French", "German", "Romanian"])
    expect(page.locator("[name=tgt_lang]")).to_have_value("de")
    say(page, LETTER)
    german = t5.text(LETTER, src_lang="en", tgt_lang="de", max_new_tokens=None)
    assert re.fullmatch(r"Guten Morgen.\n\nDas Haus ist klein. Tee ist 茶.*\n\n.*[Dd]ank.*", german)
    written(page).select_text()
    page.keyboard.press("ControlOrMeta+c")
    assert clipboard(page).strip() == german
    page.evaluate("navigator.clipboard.writeText('')")
    press(page, "Copy")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    assert clipboard(page) == german
    assert downloaded(page) == ("document.de.txt", german)
    page.get_by_text("4 parts, each beside its source").click()
    row = page.locator(".parts li").first
    expect(row.locator(".text")).to_have_text(["Good morning.", "Guten Morgen."])


@pytest.mark.usefixtures("t5")
def test_copying_works_where_the_browser_withholds_its_clipboard(page):
    say(page, "Good morning.")
    page.evaluate("void Object.defineProperty(navigator, 'clipboard', {configurable: true})")
    press(page, "Copy")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    page.evaluate("delete navigator.clipboard")
    assert clipboard(page) == "Guten Morgen."


@pytest.mark.usefixtures("t5")
def test_a_warning_in_the_last_of_many_sentences_is_counted(page):
    fill(page, decoding="greedy", max_new_tokens=8)
    say(
        page, "Good morning.\n\n" * 179 + "The small dog sleeps in the garden behind the old house."
    )
    output = page.get_by_role("log")
    assert output.bounding_box()["height"] > page.viewport_size["height"] / 2
    written(page).locator("> div").last.scroll_into_view_if_needed()
    expect(page.locator(".doubts")).not_to_be_in_viewport()
    press(page, "1 warning")
    expect(page.locator(".doubts .warning")).to_be_in_viewport()
    expect(page.locator(".doubts li")).to_contain_text(re.compile(r"Part 180.*dog.*was cut"))

    written(page).locator("> div").last.scroll_into_view_if_needed()
    say(page, "Thank you.\n\n" * 30)
    expect(output).to_have_js_property("scrollTop", 0)
    expect(page.locator("#warnings")).to_be_hidden()


@pytest.mark.usefixtures("t5")
def test_a_file_comes_back_in_its_own_format(page, tmp_path):
    open_file(page, "note.md", "# The house\r\n\r\nThe house is **small**.\r\n".encode("utf-16"))
    expect(page.locator("[name=format]")).to_have_value("markdown")
    press(page, "Send")
    expect(written(page).locator("strong")).to_have_text("klein")
    assert downloaded(page) == ("note.de.md", "# Das Haus\r\n\r\nDas Haus ist **klein**.\r\n")

    (path := tmp_path / "page.htm").write_text(f"<p>Thank you.</p>{HOSTILE}")
    drop(page, path)
    expect(page.locator("[name=format]")).to_have_value("html")
    fill(page, tgt_lang="fr")
    press(page, "Send")
    expect(written(page)).to_contain_text(f"</p>{HOSTILE}")
    name, html = downloaded(page)
    assert (name, "merci" in html.lower()) == ("page.fr.htm", True)


def test_a_file_that_cannot_be_opened_leaves_the_text(page, t5):
    fill(page, document="a draft")
    most = t5.get("/info").json()["max_document_characters"]
    for name, content, advice in [
        ("a.docx", b"PK", "“tokenmill translate” takes .docx files"),
        ("a.txt", "café".encode("latin-1"), "Save it as UTF-8"),
        ("b.txt", b"a" * (most + 1), f"{most:,} characters at most"),
    ]:
        open_file(page, name, content)
        expect(page.get_by_role("alert")).to_contain_text(advice)
        expect(page.locator("[name=document]")).to_have_value("a draft")


@pytest.mark.usefixtures("t5")
def test_the_instruction_that_shows_is_sent(page):
    fill(page, task="instruct")
    expect(page.locator("[name=prefix]")).to_have_value("summarize: ")
    sent = say(page, "The house is small.")["parameters"]
    assert sent == {"details": True, "split": "chunks", "prefix": "summarize: "}
    fill(page, prefix="translate English to German:")
    say(page, "The house is small.")
    expect(written(page)).to_have_text("Das Haus ist klein.")


def test_a_translator_of_many_languages_gets_the_two_that_show(page, shared, translator):
    visit(page, shared(translator("nllb")))
    fill(page, tgt_lang="fr", max_new_tokens=3)
    for view in ("Document", "Plain prompt"):
        press(page, view)
        sent = say(page, "the tea.")["parameters"]
        assert (sent["src_lang"], sent["tgt_lang"]) == ("en", "fr")
    fill(page, src_lang="fr")
    expect(page.locator("[name=tgt_lang]")).to_have_value("en")


def test_a_chat_model_translates_a_document_and_not_its_chat(page, actor):
    actor.will_say("Tee.")
    visit(page, actor.client)
    press(page, "Document")
    assert say(page, "Tea.\n\nTea.")["parameters"]["tgt_lang"] == "de"
    assert downloaded(page)[1] == "Tee.\n\nTee."
    press(page, "Chat")
    assert "tgt_lang" not in say(page, "Tea.")["parameters"]
