"""A slip of the hand in the playground loses nothing, and the key is not left behind."""

import json

import pytest

from tests.pages.conftest import expect, local_storage
from tests.pages.steps import EPISODES, error_beside, fill, press, reply, say, unlock, visit

pytestmark = pytest.mark.slow


@pytest.fixture
def client(page, remembering):
    remembering.ok(EPISODES, {"texts": [f"note {number}." for number in range(45)]})
    unlock(page, remembering)
    return remembering


def open_memory(page):
    press(page, "Memory")
    expect(page.locator("#episodes li:not(.erased)")).to_have_count(20)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def listed(client):
    return client.get(EPISODES).json()["episodes"]


def twice(page, erase, between):
    erase.scroll_into_view_if_needed()
    box = erase.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for count in between:
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(button(page, "Put back")).to_be_visible()


@pytest.mark.parametrize(
    "slip",
    [
        lambda page, erase: erase.dblclick(),
        lambda page, erase: twice(page, erase, [1, 2]),
        lambda page, erase: twice(page, erase, [1, 1]),
        lambda page, erase: (erase.press("Enter"), page.keyboard.press("Enter")),
    ],
    ids=["double click", "after the answer", "two clicks", "two keys"],
)
def test_erasing_twice_takes_one_fact_which_can_be_put_back(page, client, slip):
    open_memory(page)
    before = listed(client)
    slip(page, button(page, "Erase"))
    expect(button(page, "Put back")).to_be_visible()
    assert listed(client) == before[1:]
    expect(page.get_by_role("alert")).to_have_count(0)
    button(page, "Put back").dblclick()
    expect(page.locator("#memory-note")).to_have_text("Put back.")
    assert listed(client) == before


def test_facts_can_be_put_back_after_other_things_were_done(page, client):
    open_memory(page)
    before = listed(client)
    for count in (1, 2):
        button(page, "Erase").click()
        expect(page.locator(".erased")).to_have_count(count)
    fill(page, memory_id="playgroun")
    expect(page.locator("#episodes li")).to_have_count(0)
    fill(page, memory_id="playground", update_rule="none")
    press(page, "Chat")
    say(page, "tea")
    open_memory(page)
    button(page, "More").dblclick()
    expect(page.locator("#episodes li")).to_have_count(42)
    for count in (1, 0):
        button(page, "Put back").click()
        expect(page.locator(".erased")).to_have_count(count)
    assert listed(client) == before


def test_what_is_forgotten_cannot_be_brought_back(page, client):
    say(page, "tea")
    press(page, "New chat")
    open_memory(page)
    button(page, "Erase").click()
    expect(button(page, "Put back")).to_be_visible()
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message))
    button(page, "Erase this memory").dblclick()
    expect(page.locator("#memory-note")).to_have_text("The memory was erased.")
    for view in ("Memory", "Chat"):
        press(page, view)
        expect(page.get_by_role("button", name="back")).to_have_count(0)
    assert len(asked) == 1


@pytest.mark.usefixtures("client")
def test_typing_in_the_key_field_leaves_the_chat(page):
    say(page, "tea")
    key, turns = page.get_by_label("API key"), page.locator("article")
    key.press("End")
    key.press("Space")
    say(page, "more")
    key.press("x")
    expect(error_beside(page, "key")).to_have_text("The key is wrong.")
    fill(page, message="a draft")
    expect(error_beside(page, "key")).to_be_visible()
    expect(turns).to_have_count(4)
    expect(page.locator("#send")).to_be_disabled()
    for other in ("", "two"):
        fill(page, key=other)
        expect(turns).to_have_count(0)
        fill(page, key="one")
        expect(turns).to_have_count(4)
    open_memory(page)


@pytest.mark.usefixtures("client")
def test_typing_in_the_memory_id_leaves_every_result(page):
    for view in ("Chat", "Plain prompt", "Document"):
        press(page, view)
        say(page, "tea")
    press(page, "Plain prompt")
    fill(page, memory_id="playgroundx")
    expect(page.locator("article")).to_have_count(0)
    fill(page, memory_id="playground")
    for view in ("Chat", "Plain prompt", "Document"):
        press(page, view)
        expect(reply(page)).to_be_visible()


def test_a_chat_that_was_ended_can_be_brought_back(page, small):
    visit(page, small)
    fill(page, max_new_tokens=3)
    say(page, "tea")
    for _ in range(2):
        button(page, "New chat").dblclick()
    say(page, "rain")
    for text in ("tea", "rain"):
        button(page, "Back to the last chat").dblclick()
        expect(page.locator("article.user")).to_have_text([text])


def test_the_key_lasts_as_long_as_the_tab_and_the_chat_longer(page, client):
    say(page, "tea")
    page.reload()
    expect(page.locator("article")).to_have_count(2)
    assert '"key' not in local_storage(page)
    (other := page.context.new_page()).goto(page.url)
    expect(error_beside(other, "key")).to_contain_text("Enter")
    expect(other.locator("body")).not_to_contain_text("tea")
    fill(other, key="one")
    assert len(say(other, "more")["inputs"]) == 3
    expect(page.get_by_label("API key")).to_have_value("one")


def test_a_chat_that_an_earlier_version_saved_is_kept(page, remembering):
    saved = {"fields": {"key": "one"}, "chats": {"/playground": [{"role": "user", "text": "tea"}]}}
    page.goto(f"{remembering.url}/health")
    page.evaluate("x => localStorage.setItem('tokenmill:/playground', x)", json.dumps(saved))
    page.goto(f"{remembering.url}/playground")
    unlock(page, remembering)
    expect(page.locator("article")).to_have_text(["tea"])
    fill(page, key="two")
    expect(page.locator("article")).to_have_count(0)
