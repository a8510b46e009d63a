"""A real Chromium, on a page that must raise no error and call no other host."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    local, surprises = ("http://127.0.0.1", "blob:http://127.0.0.1", "data:"), []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("request", lambda each: each.url.startswith(local) or surprises.append(each.url))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
    assert surprises == []


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(locator)


def local_storage(page):
    return page.evaluate("JSON.stringify({...localStorage})")
