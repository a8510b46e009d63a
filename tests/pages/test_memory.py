"""The playground's memory view, and its chat on the memory backend."""

import numpy as np
import pytest
import safetensors.numpy

from tests.pages.conftest import expect
from tests.pages.steps import EPISODES, erase_memory, fill, press, say, unlock

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "leave",
    [
        lambda page: fill(page, memory_id="bob"),
        lambda page: fill(page, key="two"),
        erase_memory,
    ],
    ids=["id", "key", "forget"],
)
def test_another_memory_hears_nothing_of_the_last_one(page, remembering, leave):
    unlock(page, remembering)
    say(page, "my cat is <b>Tom</b>.")
    press(page, "New chat")
    say(page, "what is my cat?")
    expect(page.locator(".recalled .text")).to_have_text("my cat is <b>Tom</b>.")
    leave(page)
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("body")).not_to_contain_text("Tom")
    assert len(say(page, "what is my cat?")["inputs"]) == 1
    expect(page.locator("body")).not_to_contain_text("Tom")


def test_a_memory_can_be_searched_exported_and_imported(page, remembering, tmp_path):
    texts = [*(f"note {number}." for number in range(24)), "my cat is Tom."]
    remembering.ok(EPISODES, {"texts": texts})
    unlock(page, remembering)
    press(page, "Memory")
    episodes = page.locator("#episodes li:not(.erased) .text")
    press(page, "More")
    expect(episodes).to_have_text(texts[::-1])
    with page.expect_download() as download:
        press(page, "Export")
    download.value.save_as(saved := tmp_path / "saved.safetensors")
    fill(page, query="cat")
    expect(episodes).to_have_text(texts[-1:])
    press(page, "Erase")
    expect(episodes).to_have_count(0)
    page.locator("#memory-file").set_input_files(
        {"name": "x", "mimeType": "text/plain", "buffer": b"x"}
    )
    expect(page.locator("#memory-error")).to_contain_text("cannot be imported")
    page.locator("#memory-file").set_input_files(saved)
    expect(episodes).to_have_text(texts[:-21:-1])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_hidden_fact_can_be_restored(page, remembering):
    unlock(page, remembering)
    say(page, "My locker code is 4821.")
    say(page, "Please forget my locker code.")
    expect(page.locator("details.withheld .text")).to_have_text("My locker code is 4821.")
    press(page, "Memory")
    expect(page.locator("#episodes .badge")).to_have_text(["Wish", "Hidden"])
    fill(page, listing="hidden")
    expect(page.locator("#episodes li.withheld .text")).to_have_text(["My locker code is 4821."])
    expect(page.locator("#episodes li")).to_have_count(1)
    press(page, "Erase")
    press(page, "Put back")  # as hidden as it was
    press(page, "Restore")
    expect(page.locator("#episodes li.withheld")).to_have_count(0)
    press(page, "Chat")
    press(page, "New chat")
    say(page, "What is my locker code?")
    expect(page.locator(".recalled .text")).to_have_text("My locker code is 4821.")


def test_a_long_memory_has_a_count_and_room_and_keeps_its_place(page, remembering):
    remembering.ok(EPISODES, {"texts": [f"note {number}." for number in range(55)]})
    unlock(page, remembering)
    press(page, "Memory")
    rows, count = page.locator("#episodes li"), page.locator("#memory-count")
    expect(count).to_have_text("55 sentences in “playground” · 20 shown")
    expect(rows.nth(9)).to_be_in_viewport(ratio=1)
    press(page, "More")
    expect(rows).to_have_count(40)
    rows.nth(30).get_by_role("button", name="Erase").press("Enter")
    expect(count).to_have_text("54 sentences in “playground” · 39 shown")
    expect(rows.nth(30)).to_be_focused()
    expect(rows.nth(30)).to_be_in_viewport()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(count).to_have_text("55 sentences in “playground” · 40 shown")
    expect(rows.nth(30)).to_be_focused()


def test_another_memory_opens_from_the_list_with_no_old_search_or_note(page, remembering):
    remembering.ok(EPISODES, {"texts": ["my cat is Tom.", "my tea is green."]})
    remembering.ok("/memories/ada/episodes", {"texts": ["I like rain."]})
    unlock(page, remembering)
    press(page, "Memory")
    memories, episodes = page.locator("#memories button"), page.locator("#episodes .text")
    fill(page, query="cat")
    expect(episodes).to_have_text(["my cat is Tom."])
    expect(memories).to_have_text(["ada1 sentence", "playground2 sentences"])
    press(page, "Erase")
    expect(memories.last).to_have_text("playground1 sentence")
    expect(page.locator("#memory-note")).to_contain_text("Erased")
    memories.first.click()
    expect(episodes).to_have_text(["I like rain."])
    expect(page.locator("[name=memory_id]")).to_have_value("ada")
    expect(page.locator("[name=query]")).to_have_value("")
    expect(page.locator("#memory-note")).to_be_empty()


def mark_outdated(client, folder, earlier, later):
    """Add a correction to an export, since the judge that would find one is slow to load."""
    (path := folder / "exported").write_bytes(client.get("/memories/playground/state").content)
    with safetensors.safe_open(path, "np") as export:
        tensors, metadata = safetensors.numpy.load_file(path), export.metadata()
    tensors["corrections"] = np.array([[earlier, later, 1]], tensors["corrections"].dtype)
    changed = safetensors.numpy.save(tensors, metadata)
    client.put("/memories/playground/state", content=changed).raise_for_status()


def test_an_outdated_fact_shows_its_correction_and_can_be_kept(page, remembering, tmp_path):
    notes = [f"note {number}." for number in range(20)]  # which fill the first page
    remembering.ok(EPISODES, {"texts": ["I live in Leeds.", "I live in Bristol.", *notes]})
    mark_outdated(remembering, tmp_path, 1, 2)
    unlock(page, remembering)
    press(page, "Memory")
    rows = page.locator("#episodes li")
    fill(page, query="Leeds")
    expect(page.locator("#episodes .outdated")).to_contain_text("by “I live in Bristol.”")
    fill(page, query="")
    expect(rows).to_have_count(20)
    fill(page, listing="outdated")
    expect(rows.locator(".text")).to_have_text(["I live in Leeds."])
    press(page, "Still true")
    expect(rows.locator(".badge")).to_have_count(0)
    assert not any(each["replaced_by"] for each in remembering.get(EPISODES).json()["episodes"])
