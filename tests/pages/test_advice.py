"""The playground's errors: in its own terms, and there until they are mended."""

import re

import pytest

from tests.pages.conftest import expect
from tests.pages.steps import (
    begin,
    erase_memory,
    error_beside,
    fill,
    press,
    say,
    unlock,
    visit,
)

pytestmark = pytest.mark.slow


def test_an_error_stands_beside_its_own_field_until_that_is_mended(page, small):
    visit(page, small)
    fill(page, decoding="sampling", top_p=7, message="tea")
    press(page, "Send")
    fill(page, message="more tea", top_k="many")
    expect(error_beside(page, "top_p")).to_have_text("Enter a number above 0, up to 1.")
    fill(page, top_p="")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Send")
    expect(error_beside(page, "top_k")).to_have_text("Enter a whole number of 0 or more.")
    fill(page, decoding="beams", num_beams=2, max_new_tokens=3)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator("[name=top_k]")).to_be_hidden()
    assert "top_k" not in say(page, "tea")["parameters"]


def test_a_memory_id_is_one_that_can_be_erased(page, remembering):
    unlock(page, remembering)
    unfit = dict.fromkeys((".", "..", "a/b"), "or have a slash")
    for name, advice in (unfit | {"a" * 129: "128 characters, and this one has 129"}).items():
        fill(page, memory_id=name, message="tea")
        expect(error_beside(page, "memory_id")).to_have_count(0)
        press(page, "Send")
        expect(error_beside(page, "memory_id")).to_contain_text(advice)
    fill(page, memory_id="ada ")
    assert say(page, "tea")["parameters"]["memory_id"] == "ada"
    erase_memory(page)
    assert remembering.get("/memories").json()["memories"] == []


def test_a_full_context_names_the_button_that_helps(page, small):
    visit(page, small)
    fill(page, max_new_tokens=3)
    alert, long = page.get_by_role("alert"), "tea " * 300
    begin(page, long * 2)
    expect(alert).to_contain_text("The message is too long for the model, which reads 511 tokens")
    say(page, long)
    begin(page, long)
    expect(alert).to_contain_text("Press “New chat”")
    expect(alert).not_to_contain_text(re.compile("[`_]"))
    expect(page.locator("[name=message]")).to_have_value(long)
    press(page, "New chat")
    expect(alert).to_have_count(0)
    say(page, long)


def test_the_beams_have_a_range(page, small):
    visit(page, small)
    most = small.get("/info").json()["max_beams"]
    for beams in (0, most + 1, 1.5):
        fill(page, decoding="beams", num_beams=beams, message="tea")
        press(page, "Send")
        expect(error_beside(page, "num_beams")).to_have_text(
            f"Enter a whole number from 1 to {most}."
        )


def test_the_servers_own_refusal_names_a_control_by_its_label(page, small):
    visit(page, small)
    fill(page, tools='[{"type": "function"}]')
    begin(page, "tea")
    expect(error_beside(page, "tools")).to_contain_text("“Tools”")
    expect(error_beside(page, "tools")).not_to_contain_text("parameters")
