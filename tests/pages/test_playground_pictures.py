"""Pictures in the playground's chat."""

import json
import subprocess

import pytest

from tests.pages.conftest import expect, local_storage
from tests.pages.steps import HOSTILE, PHONE, begin, drop, fill, press, reply, say, visit
from tests.pictures.models import data_url, picture, saved, turn

pytestmark = pytest.mark.slow
LIMITS = {"max_pictures": 2, "max_picture_bytes": 5_000_000, "max_picture_pixels": 10_000}
COPY = """async ([bytes, texts]) => {
    const entries = Object.entries(texts).map(([type, text]) => [type, new Blob([text], {type})]);
    entries.push(["image/png", new Blob([new Uint8Array(bytes)], {type: "image/png"})]);
    await navigator.clipboard.write([new ClipboardItem(Object.fromEntries(entries))]);
}"""


@pytest.fixture
def client(page, shared, with_eyes):
    visit(page, client := shared(with_eyes("idefics3"), payload_limit=8_000_000, **LIMITS))
    fill(page, max_new_tokens=12)
    return client


def paste(page, image, texts=None):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate(COPY, [list(saved(image)), texts or {}])
    page.locator("[name=message]").press("ControlOrMeta+v")


def choose(page, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add a picture").press("Enter")
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )


def thumbnails(page):
    return page.locator("#pictures img")


def test_a_pasted_picture_gets_the_reply_that_the_api_gives(page, client):
    texts = []
    fill(page, display="latency")
    for seed in (0, 1):
        press(page, "New chat")
        paste(page, picture(seed))
        expect(thumbnails(page)).to_have_count(1)
        first = say(page, "what is it?")["inputs"]
        texts.append("\n".join(reply(page).locator(".text > div").all_text_contents()))
        assert texts[-1] == client.text([turn(picture(seed), "what is it?")])
    assert texts[0] != texts[1]

    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", picture().width)
    paste(page, picture(), {"text/plain": "cells", "text/html": "<td>cells</td>"})
    expect(page.locator("[name=message]")).to_have_value("cells")
    asked, _, last = say(page, "sure?")["inputs"]
    assert ([asked], last["content"]) == (first, "sure?")


def test_what_does_not_fit_is_refused_and_nothing_is_lost(page, client, tmp_path):
    page.set_viewport_size(PHONE)
    fill(page, message="tea")
    good = saved(picture())
    for data, reason in [
        (b"<svg/>", "not a JPEG, PNG, WebP, GIF or BMP"),
        (good[:20], "damaged"),
        (saved(picture(size=(101, 100))), "101 \N{MULTIPLICATION SIGN} 100 pixels"),
    ]:
        choose(page, {HOSTILE: data})
        expect(page.get_by_role("alert")).to_contain_text(reason)
        expect(page.get_by_role("alert")).to_contain_text(f"“{HOSTILE}” was not added.")
    (path := tmp_path / "dropped").write_bytes(photo := saved(picture(), "JPEG"))
    drop(page, path)
    expect(thumbnails(page)).to_have_count(1)
    choose(page, {HOSTILE: saved(picture(), "WEBP"), "third.png": good})
    expect(page.get_by_role("alert")).to_contain_text(
        "“third.png” was not added. A chat can have 2"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    press(page, f"Remove {HOSTILE}")
    expect(page.locator("[name=message]")).to_have_value("tea")
    [sent] = say(page, "")["inputs"]
    assert sent == json.loads(json.dumps(turn(photo)).replace("image/png", "image/jpeg"))


def test_a_picture_that_the_server_refuses_does_not_poison_the_chat(page, client):
    choose(page, {"thin.png": saved(picture(size=(300, 1)))})
    expect(thumbnails(page)).to_have_count(1)
    begin(page, "tea")
    expect(page.get_by_role("alert")).to_contain_text("refused “thin.png”: one side must be")
    expect(page.locator("[name=message]")).to_have_value("tea")
    expect(thumbnails(page)).to_have_count(1)
    expect(page.locator("article")).to_have_count(0)

    # Stopped before the server's first byte, it stays in the chat without having been checked.
    page.route("**/generate_stream", lambda route: None, times=1)
    begin(page, "tea")
    expect(reply(page)).to_have_text("Looking at the pictures…")
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    begin(page, "more")
    expect(page.get_by_role("alert")).to_contain_text("It has left the chat")
    expect(page.locator(".user")).to_contain_text("“thin.png” was not kept")
    assert "base64" not in str(say(page, "more"))


def test_megabytes_fit_curl_and_cost_the_saved_chat_no_text(page, client, tmp_path):
    (path := tmp_path / "large.png").write_bytes(large := saved(picture()).ljust(4_500_000))
    (larger := tmp_path / "larger.png").write_bytes(large.ljust(5_100_000))
    page.locator("#picture-files").set_input_files([larger, path, path])
    expect(page.get_by_role("alert")).to_contain_text("5.1 MB, and the limit is 5 MB")
    expect(page.get_by_role("alert")).to_contain_text("12 MB to send, and the limit is 8 MB")
    fill(page, message="it's $HOME")
    press(page, "Send")
    expect(page.get_by_role("status")).to_have_text("Finished.")
    assert len(local_storage(page)) < 10_000

    visit(other := page.context.new_page(), client)
    expect(other.locator(".user")).to_contain_text("“large.png” was not kept")
    expect(other.locator(".user .text")).to_have_text("it's $HOME")
    other.close()

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(page, "Copy as curl")
    expect(page.get_by_role("status")).to_have_text("Copied.")
    assert len(page.locator("#curl").inner_text()) < 1000
    page.evaluate("navigator.clipboard.writeText('')")
    page.locator("#curl").select_text()
    page.keyboard.press("ControlOrMeta+c")
    command = page.evaluate("navigator.clipboard.readText()")
    assert data_url(large) in command
    answer = json.loads(subprocess.check_output(["sh"], input=command, text=True))
    assert answer["generated_text"] == client.text([turn(picture(), "it's $HOME")])


def test_a_model_without_eyes_says_so(page, small):
    visit(page, small)
    expect(page.get_by_role("button", name="Add a picture")).to_have_count(0)
    paste(page, picture(), {"text/plain": "tea"})
    expect(page.locator("[name=message]")).to_have_value("tea")
    expect(page.get_by_role("alert")).to_have_text("This model cannot see pictures.")
    expect(thumbnails(page)).to_have_count(0)
