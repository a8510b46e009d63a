"""The playground's settings: what they show is what is in effect."""

import re

import pytest

from tests import adapters, tiny
from tests.pages.conftest import expect
from tests.pages.steps import (
    EPISODES,
    fill,
    press,
    reply,
    say,
    unlock,
    visit,
)
from tests.serving import serve

pytestmark = pytest.mark.slow


def test_settings_are_sent_as_shown(page, small, shared, checkpoint):
    visit(page, small)
    press(page, "Plain prompt")
    fill(page, decoding="sampling")
    texts = []
    for seed in (2**64 - 1, 2**64 - 2):
        fill(page, temperature=1, seed=seed, max_new_tokens=12)
        assert say(page, "the rain")["parameters"]["seed"] == seed
        texts.append(reply(page).locator(".text").text_content())
        assert texts[-1] == small.text("the rain", do_sample=True, seed=seed).replace("\n", "")
    assert texts[0] != texts[1]

    visit(page, shared(checkpoint("t5")))
    press(page, "Plain prompt")
    expect(page.locator("[name=num_beams]")).to_have_attribute("placeholder", "5")
    assert say(page, "the rain")["parameters"] == {"details": True}
    fill(page, decoding="beams")
    assert say(page, "the rain")["parameters"]["num_beams"] == 5
    expect(page.locator(".beams li")).to_have_count(5)
    fill(page, decoding="sampling", top_p=0.5)
    sent = say(page, "the rain")["parameters"]
    assert sent == {"details": True, "do_sample": True, "top_p": 0.5}


def test_a_new_key_resets_no_setting(page, remembering):
    unlock(page, remembering)
    press(page, "Plain prompt")
    fill(page, update_rule="none", key="two")
    sent = say(page, "tea")
    assert (sent["inputs"], sent["parameters"]["update_rule"]) == ("tea", "none")
    expect(reply(page)).to_contain_text("Not stored")


def test_an_adapter(page, checkpoint, tmp_path):
    adapters.save(checkpoint("mistral"), tmp_path)
    with serve(checkpoint("mistral"), lora_adapters={"poet": str(tmp_path)}) as client:
        visit(page, client)
        fill(page, adapter_id="poet", max_new_tokens=3)
        assert say(page, "tea")["parameters"]["adapter_id"] == "poet"


@pytest.fixture
def endless(checkpoint, tmp_path):
    """A memory server whose replies reach their limits."""
    options = {"data_dir": tmp_path, "generation_defaults": {"logit_bias": {str(tiny.EOS): -100}}}
    with serve(checkpoint("mistral"), backend="memory", **options) as client:
        yield client


def ask_the_memory(page, client):
    """The parameters that the page sent for a question that a stored fact answers."""
    client.ok(EPISODES, {"texts": ["my cat is Tom."]})
    press(page, "New chat")
    sent = say(page, "what is my cat?")["parameters"]
    expect(page.locator(".recalled .text")).to_have_text("my cat is Tom.")
    return sent


def test_an_answer_from_the_memory_is_greedy_and_whole_as_the_page_says(page, endless):
    visit(page, endless)
    note, footer = page.locator("#defaults-note"), reply(page).locator("> p.faint")
    expect(page.locator("[name=max_new_tokens]")).to_have_attribute("placeholder", "256")
    say(page, "tea")
    expect(footer).to_contain_text(re.compile("^256 tokens.*Cut at the token limit.*Seed"))

    expect(note).to_contain_text("from the memory is decoded greedily")
    sent = ask_the_memory(page, endless)
    assert {*sent} == {"details", "memory_id", "update_rule", "max_new_tokens"}
    expect(footer).to_contain_text("256 tokens")
    expect(footer).not_to_contain_text("Seed")

    fill(page, temperature=0.9)
    expect(note).not_to_contain_text("from the memory")
    ask_the_memory(page, endless)
    expect(footer).to_contain_text("Seed")
    press(page, "Plain prompt")
    expect(page.locator("[name=max_new_tokens]")).to_have_attribute("placeholder", "20")


def test_the_page_promises_nothing_that_the_operator_has_overruled(page, checkpoint, tmp_path):
    defaults = {"temperature": 0.5, "max_new_tokens": 7}
    options = {"backend": "memory", "data_dir": tmp_path, "generation_defaults": defaults}
    with serve(checkpoint("mistral"), **options) as client:
        visit(page, client)
        ask_the_memory(page, client)
        expect(reply(page).locator("> p.faint")).to_contain_text(re.compile("^7 tokens.*Seed"))
        expect(page.locator("#defaults-note")).not_to_contain_text("from the memory")
        press(page, "Document")
        for name, value in defaults.items():
            expect(page.locator(f"[name={name}]")).to_have_attribute("placeholder", str(value))
