"""What belongs to a tab, and what a reload or a new tab finds."""

import pytest

from tests.pages.conftest import expect
from tests.pages.steps import (
    erase_memory,
    fill,
    press,
    reply,
    say,
    unlock,
    visit,
)

pytestmark = pytest.mark.slow


def test_two_tabs_keep_their_own_memory_ids_drafts_and_chats(page, remembering):
    tabs = {"ada": page, "bob": page.context.new_page()}
    for tab in tabs.values():
        unlock(tab, remembering)
    for name, tab in tabs.items():
        fill(tab, memory_id=name)
        say(tab, f"I am {name}.")
        fill(tab, message=f"{name}'s draft")
    for name, tab in [*tabs.items()] * 2:
        tab.reload()
        expect(tab.locator("article.user")).to_have_text([f"I am {name}."])
        expect(tab.locator("[name=memory_id]")).to_have_value(name)
        expect(tab.locator("[name=message]")).to_have_value(f"{name}'s draft")

    unlock(new := page.context.new_page(), remembering)
    expect(new.locator("[name=message]")).to_have_value("")
    for name in tabs:
        fill(new, memory_id=name)
        expect(new.locator("article.user")).to_have_text([f"I am {name}."])


def test_an_idle_tab_does_not_replace_a_newer_chat(page, small):
    visit(page, small)
    fill(page, max_new_tokens=3)
    say(page, "tea")
    visit(other := page.context.new_page(), small)
    press(other, "New chat")
    say(other, "rain")
    page.reload()
    expect(page.locator("article.user")).to_have_text(["tea"])
    visit(new := page.context.new_page(), small)
    expect(new.locator("article.user")).to_have_text(["rain"])


def test_a_chat_outlasts_a_reload_and_a_visit_to_the_docs(page, remembering):
    unlock(page, remembering)
    fill(page, memory_id="ada", system="be brief")
    say(page, "tea")
    page.reload()
    page.get_by_role("link", name="API docs").click()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="playground").click()
    fill(opened.value, key="one")
    expect(reply(opened.value)).to_contain_text("Stored in “ada”")
    sent = say(opened.value, "more")
    assert [each["role"] for each in sent["inputs"]] == ["system", "user", "assistant", "user"]


def test_a_second_tab_does_not_bring_back_what_was_forgotten(page, remembering):
    unlock(page, remembering)
    say(page, "my secret")
    unlock(other := page.context.new_page(), remembering)
    expect(other.locator("article")).to_have_count(2)
    unlock(away := page.context.new_page(), remembering)
    away.goto(f"{remembering.url}/metrics")
    erase_memory(page)
    expect(other.locator("article")).to_have_count(0)
    visit(away, remembering)
    expect(away.locator("article")).to_have_count(0)
    for tab in (page, other, away):
        assert "my secret" not in tab.evaluate("JSON.stringify([sessionStorage, localStorage])")
