"""The playground while its server is gone, loading or out of reach."""

import threading

import pytest

from tests.pages.conftest import expect
from tests.pages.steps import (
    EPISODES,
    begin,
    fill,
    press,
    say,
    unlock,
    visit,
)
from tests.postgres import free_port
from tests.serving import serve
from tokenmill.backends.decoder import DecoderBackend

pytestmark = pytest.mark.slow


class Gated(DecoderBackend):
    """A decoder that loads only when the test lets it."""

    may_load = threading.Event()

    def __init__(self, checkpoint, settings):
        self.may_load.wait()
        super().__init__(checkpoint, settings)


def expect_outage(page, banner):
    expect(page.get_by_role("alert")).to_contain_text([banner])
    expect(page.get_by_role("alert")).to_have_count(1)
    expect(page.locator("article")).to_have_count(2)
    expect(page.locator("article.user")).to_be_visible()
    expect(page.locator("[name=message]")).to_have_value("a draft")
    expect(page.locator("#send")).to_be_disabled()


def test_the_chat_and_the_draft_outlast_a_restart(page, checkpoint):
    model, port = checkpoint("mistral"), free_port()
    with serve(model, port=port) as client:
        visit(page, client)
        fill(page, max_new_tokens=3)
        say(page, "tea")
        fill(page, message="a draft")
    expect_outage(page, "cannot be reached")
    with serve(model, wait=False, port=port, backend=f"{__name__}:Gated"):
        try:
            expect_outage(page, "The model is loading")
            page.reload()
            expect_outage(page, "The model is loading")
        finally:
            Gated.may_load.set()
        expect(page.get_by_role("alert")).to_have_count(0)
        assert len(say(page, "more")["inputs"]) == 3


def test_a_message_that_met_an_outage_leaves_no_error_behind(page, small):
    visit(page, small)
    fill(page, max_new_tokens=3)
    say(page, "tea")

    def go_offline(route):
        page.context.set_offline(True)
        route.abort()

    page.route("**/generate_stream", go_offline, times=1)
    begin(page, "a draft")
    expect_outage(page, "cannot be reached")
    fill(page, system="be brief")
    expect_outage(page, "cannot be reached")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator("#send")).to_be_enabled()


def test_the_memory_view_catches_up_after_an_outage(page, remembering):
    unlock(page, remembering)
    page.context.set_offline(True)
    expect(page.locator("#banner")).to_be_visible()
    press(page, "Memory")
    remembering.ok(EPISODES, {"texts": ["my cat is Tom."]})
    page.context.set_offline(False)
    expect(page.locator("#episodes .text")).to_have_text(["my cat is Tom."])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_the_page_follows_a_key_and_a_restart(page, checkpoint):
    options = {"port": free_port(), "api_key": "k"}
    with serve(checkpoint("t5"), **options) as client:
        page.goto(f"{client.url}/playground")
        page.get_by_label("API key").fill("k")
        press(page, "Plain prompt")
        expect(page.locator("[name=num_beams]")).to_be_visible()
        assert say(page, "tea")["inputs"] == "tea"
        expect(page.get_by_role("alert")).to_have_count(0)
    with serve(checkpoint("mistral"), **options):
        expect(page.locator("#model")).to_contain_text("decoder")
        press(page, "Chat")
        expect(page.locator("[name=num_beams]")).to_be_hidden()
        assert "num_beams" not in say(page, "tea")["parameters"]
