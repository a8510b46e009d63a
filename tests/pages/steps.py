"""What a user does in the playground, and where the page answers."""

import json
import re

from tests.pages.conftest import expect

PHONE = {"width": 360, "height": 700}
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(1)>"
EPISODES = "/memories/playground/episodes"


def saying(text, ending=""):
    return {"grammar": {"type": "regex", "value": re.escape(text) + ending}, "max_new_tokens": 200}


def visit(page, client):
    page.goto(f"{client.url}/playground")
    expect(page.locator("#model")).to_contain_text(" · ")


def unlock(page, client, key="one"):
    page.goto(f"{client.url}/playground")
    page.get_by_label("API key").fill(key)
    expect(page.locator("#model")).to_contain_text(" · ")


def fill(page, **fields):
    for name, value in fields.items():
        control = page.locator(f"[name={name}]")
        is_list = control.evaluate("control => control.tagName == 'SELECT'")
        control.select_option(value) if is_list else control.fill(str(value))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def begin(page, text):
    """Send a text, and return the body that the page made of it."""
    page.locator("#work textarea:visible").fill(text)
    with page.expect_request("**/generate*") as request:
        press(page, "Send")
    return json.loads(request.value.post_data)


def say(page, text):
    body = begin(page, text)
    expect(page.get_by_role("status")).to_have_text("Finished.")
    return body


def reply(page):
    return page.locator("article.assistant").last


def error_beside(page, name):
    return page.locator(f"[name={name}] + .error")


def written(page):
    """The last reply's own text, without its reasoning, beams or notes."""
    return reply(page).locator("> .text")


def clipboard(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    return page.evaluate("navigator.clipboard.readText()")


def drop(page, path):
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 150, "y": 200, "data": data})


def erase_memory(page):
    press(page, "Memory")
    press(page, "Erase this memory")
    expect(page.locator("#memory-note")).to_have_text("The memory was erased.")
    press(page, "Chat")
