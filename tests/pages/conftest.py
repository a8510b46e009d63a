"""A real Chromium, on a page that must raise no error and call no other host."""

import json
import os
import shutil

import pytest

from tests import tiny
from tests.tools import models
from tests.tools.conftest import Actor


@pytest.fixture(scope="package")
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
        context.set_default_timeout(60_000)
        context.on("weberror", lambda each: surprises.append(each.error))
        context.on("request", lambda each: each.url.startswith(local) or surprises.append(each.url))
        context.on("dialog", lambda dialog: dialog.accept())
        yield context.new_page()
    assert surprises == []


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """What the shared servers keep on the disk."""
    hermes = models.save("hermes", tmp_path_factory.mktemp("hermes"))
    return {"memories": tmp_path_factory.mktemp("memories"), "hermes": hermes}


@pytest.fixture
def remembering(lasting_server, checkpoint, folders):
    """A memory server with the keys `one` and `two` and no memories. Its client sends `one`."""
    options = {"backend": "memory", "data_dir": folders["memories"], "api_key": "a:one,b:two"}
    defaults = json.dumps({"logit_bias": {tiny.EOS: -100}, "max_new_tokens": 20})
    client = lasting_server(checkpoint("mistral"), generation_defaults=defaults, **options)
    for key in ("two", "one"):
        client.headers["authorization"] = f"Bearer {key}"
        for each in client.get("/memories", params={"limit": 1000}).json()["memories"]:
            client.delete(f"/memories/{each['memory_id']}").raise_for_status()
    return client


@pytest.fixture
def actor(lasting_server, folders):
    """A model that says what the test tells it to."""
    return Actor(lasting_server(folders["hermes"], backend="tests.tools.scripted:Scripted"), None)


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(locator)


def local_storage(page):
    return page.evaluate("JSON.stringify({...localStorage})")
