"""The playground and the docs UI, in a real Chromium."""

import os
import re
import shutil
import subprocess

import pytest

from tests.serving import serve, wait_until

pytestmark = pytest.mark.slow
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    program = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        page, surprises = playwright.chromium.launch(executable_path=program).new_page(), []
        page.on("pageerror", surprises.append)
        page.on(
            "request",
            lambda r: r.url.startswith(("http://127.0.0.1", "data:")) or surprises.append(r.url),
        )
        yield page
        assert surprises == []


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def generate(page, text):
    page.get_by_label("Prompt").first.fill(text)
    page.keyboard.press("Control+Enter")


def test_model_text_stays_text_and_curl_repeats_it(page, checkpoint):
    defaults = {"grammar": {"type": "regex", "value": re.escape(HOSTILE)}}
    with serve(checkpoint("mistral"), generation_defaults=defaults, api_key="k") as client:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(f"{client.url}/playground")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("k")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_contain_text("decoder")
        generate(page, "it's $HOME")
        expect(page.get_by_role("status")).to_have_text("Finished.")
        expect(page.locator("#output")).to_have_text(HOSTILE)
        assert page.locator("#output :not(span)").count() == 0
        assert page.locator("#memory").is_hidden()
        page.get_by_role("button", name="Copy as curl").click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        command = page.locator("#curl").inner_text()
        environment = os.environ | {"API_KEY": "k"}
        assert HOSTILE in subprocess.check_output(["sh", "-c", command], env=environment, text=True)


def test_stop_ends_the_request(page, real):
    page.goto(f"{real.url}/playground")
    page.get_by_label("Mode").select_option("text")
    page.get_by_label("New tokens").fill("8000")
    generate(page, "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,")
    expect(page.locator("#output")).to_contain_text("12")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    real.wait_idle()


def test_seq2seq_shows_its_beams(page, shared, checkpoint):
    page.goto(f"{shared(checkpoint('t5')).url}/playground")
    expect(page.locator("#model")).to_contain_text("seq2seq")
    generate(page, "the rain")
    expect(page.locator("#beams li")).to_have_count(5)


def test_memory_recalls_and_forgets(page, checkpoint, tmp_path):
    with serve(checkpoint("mistral"), backend="memory", data_dir=tmp_path) as client:
        client.generate("my cat is <b>Tom</b>.", memory_id="playground")
        page.goto(f"{client.url}/playground")
        expect(page.locator("#memory")).to_be_visible()
        generate(page, "what is my cat?")
        expect(page.locator("#episodes")).to_have_text("my cat is <b>Tom</b>.")
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Forget").click()
        expect(page.locator("#episodes")).to_have_text("Forgotten.")
        wait_until(lambda: client.get("/memories").json()["memories"] == [])


def test_try_it_out(page, small):
    page.goto(f"{small.url}/docs")
    page.locator('[data-path="/generate"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("generated_text")
