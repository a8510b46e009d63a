"""The playground, as a user meets it."""

import json
import os
import re
import subprocess

import pytest

from tests import adapters, faulty, tiny
from tests.handler.test_handler import start as serve_handler
from tests.pages.conftest import expect
from tests.postgres import free_port
from tests.serving import serve, wait_until
from tests.tools import models
from tests.tools.conftest import Actor

pytestmark = pytest.mark.slow
PHONE = {"width": 360, "height": 700}
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(1)>"


def saying(text, ending=""):
    return {"grammar": {"type": "regex", "value": re.escape(text) + ending}, "max_new_tokens": 200}


def visit(page, client):
    page.goto(f"{client.url}/playground")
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
    page.locator("#composer textarea:visible").fill(text)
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


def test_settings_are_sent_as_shown(page, small, shared, checkpoint):
    visit(page, small)
    press(page, "Plain prompt")
    texts = []
    for seed in (2**64 - 1, 2**64 - 2):
        fill(page, temperature=1, seed=seed, max_new_tokens=12)
        assert say(page, "the rain")["parameters"]["seed"] == seed
        texts.append(reply(page).locator(".text").text_content())
        assert texts[-1] == small.text("the rain", do_sample=True, seed=seed).replace("\n", "")
    assert texts[0] != texts[1]

    visit(page, shared(checkpoint("t5")))
    assert say(page, "the rain")["parameters"]["num_beams"] == 5
    expect(page.locator(".beams li")).to_have_count(5)
    fill(page, top_p=0.5)
    sent = say(page, "the rain")["parameters"]
    assert sent == {"details": True, "do_sample": True, "top_p": 0.5}


def test_each_line_runs_its_own_way(page, checkpoint):
    text = "Python هي لغة برمجة، وهذا مثال:\ndef f(xs):"
    with serve(checkpoint("mistral"), generation_defaults=saying(text, "[ab]")) as client:
        visit(page, client)
        fill(page, num_beams=2)
        say(page, text)
        for block in (".user .text", ".assistant > .text", ".beams li:first-child .text"):
            lines = page.locator(f"{block} > div")
            assert "\n".join(lines.all_text_contents()).startswith(text)
            directions = [x.evaluate("x => getComputedStyle(x).direction") for x in lines.all()]
            assert directions == ["rtl", "ltr"]


def test_what_is_done_while_a_reply_streams_is_kept(page, checkpoint):
    with serve(
        checkpoint("mistral"),
        backend=faulty.STALLING,
        generation_defaults={"logit_bias": {str(tiny.token("a")): 100}},
    ) as client:
        visit(page, client)
        fill(page, max_new_tokens=4)
        say(page, "first")
        fill(page, max_new_tokens=400)
        begin(page, "second")
        expect(reply(page).locator(".text span").first).to_be_attached()
        fill(page, message="third")
        expect(page.locator("article")).to_have_count(4)
        press(page, "Stop")
        expect(reply(page)).to_contain_text("Stopped")
        expect(page.locator("[name=message]")).to_have_value("third")
        expect(page.locator("article")).to_have_count(4)
        assert len(begin(page, "third")["inputs"]) == 5
        press(page, "New chat")
        expect(page.locator("#send")).to_be_enabled()
        client.wait_idle()
        expect(page.locator("article")).to_have_count(0)


@pytest.fixture
def remembering(checkpoint, tmp_path):
    options = {"backend": "memory", "data_dir": tmp_path, "api_key": "a:one,b:two"}
    with serve(checkpoint("mistral"), **options) as client:
        yield client


def unlock(page, client, key="one"):
    page.goto(f"{client.url}/playground")
    page.get_by_label("API key").fill(key)
    expect(page.locator("#model")).to_contain_text(" · ")


@pytest.mark.parametrize(
    "leave",
    [
        lambda page: fill(page, memory_id="bob"),
        lambda page: fill(page, key="two"),
        lambda page: press(page, "Forget"),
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
    expect(page.locator("body")).not_to_contain_text("Tom")
    assert len(say(page, "what is my cat?")["inputs"]) == 1
    expect(page.locator("body")).not_to_contain_text("Tom")


def test_a_new_key_resets_no_setting(page, remembering):
    unlock(page, remembering)
    press(page, "Plain prompt")
    fill(page, update_rule="none", key="two")
    sent = say(page, "tea")
    assert (sent["inputs"], sent["parameters"]["update_rule"]) == ("tea", "none")
    expect(reply(page)).to_contain_text("Not stored")


def test_the_page_follows_a_key_and_a_restart(page, checkpoint):
    options = {"port": free_port(), "api_key": "k"}
    with serve("google-t5/t5-small", **options) as client:
        page.goto(f"{client.url}/playground")
        page.get_by_label("API key").fill("k")
        page.keyboard.press("Enter")
        assert say(page, "tea")["inputs"] == "tea"
        expect(page.get_by_role("alert")).to_have_count(0)
    with serve(checkpoint("mistral"), **options):
        expect(page.locator("#model")).to_contain_text("decoder")
        press(page, "Chat")
        assert "num_beams" not in say(page, "tea")["parameters"]


def test_on_a_phone_replies_and_errors_stay_in_view(page, checkpoint):
    page.set_viewport_size(PHONE)
    with serve(
        checkpoint("mistral"), api_key="k", generation_defaults=saying("tea\n" * 40)
    ) as client:
        page.goto(f"{client.url}/playground")
        page.get_by_label("API key").fill("“k”")
        expect(error_beside(page, "key")).to_contain_text("curly quotes")
        fill(page, key="k")
        say(page, "tea")
        expect(reply(page).locator("p.faint")).to_be_in_viewport()
        fill(page, top_p=7)
        begin(page, "more")
        expect(error_beside(page, "top_p")).to_be_in_viewport()
        expect(page.locator("[name=message]")).to_have_value("more")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_an_error_stands_beside_its_own_field_until_that_is_mended(page, small):
    visit(page, small)
    fill(page, top_p=7)
    begin(page, "tea")
    expect(error_beside(page, "top_p")).to_have_text("Should be less than or equal to 1, got 7")
    fill(page, top_p="", top_k="many")
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Send")
    expect(error_beside(page, "top_k")).to_have_text("Enter a number.")
    fill(page, num_beams=2, max_new_tokens=3)
    expect(page.locator("label:has([name=top_k])")).to_have_css("opacity", "0.45")
    assert "top_k" not in say(page, "tea")["parameters"]


def test_a_chat_outlasts_a_reload_and_a_visit_to_the_docs(page, remembering):
    unlock(page, remembering)
    fill(page, memory_id="ada", system="be brief")
    say(page, "tea")
    page.reload()
    page.get_by_role("link", name="API docs").click()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="playground").click()
    fill(opened.value, key="one")
    expect(reply(opened.value)).to_contain_text("Stored in “ada”")
    sent = say(opened.value, "more")
    assert [each["role"] for each in sent["inputs"]] == ["system", "user", "assistant", "user"]


def test_a_second_tab_does_not_bring_back_what_was_forgotten(page, remembering):
    unlock(page, remembering)
    say(page, "tea")
    unlock(other := page.context.new_page(), remembering)
    expect(other.locator("article")).to_have_count(2)
    press(page, "Forget")
    expect(other.locator("article")).to_have_count(0)


def test_a_memory_id_is_one_that_can_be_erased(page, remembering):
    unlock(page, remembering)
    for name in (".", "..", "a/b"):
        fill(page, memory_id=name, message="tea")
        expect(error_beside(page, "memory_id")).to_have_count(0)
        press(page, "Send")
        expect(error_beside(page, "memory_id")).to_contain_text("or have a slash")
    fill(page, memory_id="ada ")
    assert say(page, "tea")["parameters"]["memory_id"] == "ada"
    press(page, "Forget")
    expect(page.locator("#memory-note")).to_have_text("Forgotten.")
    assert (
        remembering.get("/memories", headers={"authorization": "Bearer one"}).json()["memories"]
        == []
    )


def test_the_memory_panel(page, remembering, tmp_path):
    remembering.headers["authorization"] = "Bearer one"
    texts = [*(f"note {number}." for number in range(24)), "my cat is Tom."]
    remembering.ok("/memories/playground/episodes", {"texts": texts})
    unlock(page, remembering)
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
    page.locator("#file").set_input_files({"name": "x", "mimeType": "text/plain", "buffer": b"x"})
    expect(page.locator("#memory-error")).to_contain_text("cannot be imported")
    page.locator("#file").set_input_files(saved)
    expect(episodes).to_have_text(texts[-1:])
    press(page, "Forget")
    wait_until(lambda: remembering.get("/memories").json()["memories"] == [])


def test_the_panel_restores_what_a_wish_has_hidden(page, remembering):
    unlock(page, remembering)
    say(page, "My locker code is 4821.")
    say(page, "Please forget my locker code.")
    expect(page.locator("details.withheld .text")).to_have_text("My locker code is 4821.")
    expect(page.locator("#episodes li").first).to_contain_text("A wish, never recalled")
    page.get_by_label("Which episodes to list").select_option("hidden")
    expect(page.locator("#episodes li.withheld .text")).to_have_text(["My locker code is 4821."])
    expect(page.locator("#episodes li")).to_have_count(1)
    press(page, "Erase")
    press(page, "Put back")  # as hidden as it was
    press(page, "Restore")
    expect(page.locator("#episodes li.withheld")).to_have_count(0)
    press(page, "New chat")
    say(page, "What is my locker code?")
    expect(page.locator(".recalled .text")).to_have_text("My locker code is 4821.")


def test_model_text_stays_text_and_curl_repeats_it(page, checkpoint):
    with serve(checkpoint("mistral"), generation_defaults=saying(HOSTILE), api_key="k") as client:
        unlock(page, client, "k")
        say(page, "it's $HOME")
        expect(reply(page).locator(".text")).to_have_text(HOSTILE)
        expect(page.locator("#memory")).to_be_hidden()
        press(page, "Copy as curl")
        command, environment = page.locator("#curl").inner_text(), os.environ | {"API_KEY": "k"}
        assert HOSTILE in subprocess.check_output(["sh", "-c", command], env=environment, text=True)


def test_reasoning_and_a_tool_call_with_its_result(page, tmp_path):
    with serve(models.save("hermes", tmp_path), backend="tests.tools.scripted:Scripted") as client:
        model = Actor(client, None)
        call = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
        model.will_say(f"<think>\nlook it up\n</think>\n\n<tool_call>\n{call}\n</tool_call>")
        visit(page, client)
        press(page, "Add an example tool")
        say(page, "weather?")
        expect(page.locator(".reasoning .text")).to_have_text("look it up")
        expect(page.locator(".call pre")).to_have_text(
            re.compile(r'get_weather\({"city": ?"Oslo"}\)')
        )
        expect(page.locator("#asking")).to_have_text("The result of get_weather")
        model.will_say("rain")
        *_, asked, result = say(page, "wet")["inputs"]
        assert (result["role"], result["tool_call_id"]) == ("tool", asked["tool_calls"][0]["id"])
        expect(reply(page).locator(".text")).to_have_text("rain")


def test_an_adapter(page, checkpoint, tmp_path):
    adapters.save(checkpoint("mistral"), tmp_path)
    with serve(checkpoint("mistral"), lora_adapters={"poet": str(tmp_path)}) as client:
        visit(page, client)
        fill(page, adapter_id="poet", max_new_tokens=3)
        assert say(page, "tea")["parameters"]["adapter_id"] == "poet"


def test_a_document_stands_beside_its_translation_with_its_warnings(page, shared):
    visit(page, shared("google-t5/t5-small"))
    press(page, "Document")
    fill(page, prefix="translate English to German: ")
    say(page, "Good morning.\n\nTea is 茶 in Chinese.\n\nDer Hund ist sehr klein.")
    rows = page.locator(".parts li")
    expect(rows.first.locator(".text")).to_have_text(["Good morning.", "Guten Morgen."])
    expect(rows.nth(1).locator(".text").last).to_contain_text("Tee ist 茶")
    expect(rows.last.locator(".warning").first).to_contain_text("back as it was")


def test_a_server_of_encoders_offers_nothing_that_would_fail(page, beside):
    with serve(beside["embedding_model_id"]) as client:
        page.goto(f"{client.url}/playground")
        expect(page.get_by_role("log")).to_have_attribute("data-hint", re.compile("embeds"))
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        expect(page.get_by_role("textbox")).to_have_count(0)


def test_a_handler_gets_its_own_view(page, tmp_path):
    code = "class EndpointHandler:\n def __init__(s, p): ...\n def __call__(s, x): return [x['a']]"
    (tmp_path / "handler.py").write_text(code)
    with serve_handler(tmp_path) as client:
        visit(page, client)
        say(page, '{"a": "tea"}')
        expect(reply(page)).to_have_text('[ "tea" ]')
        begin(page, "{}")
        expect(page.get_by_role("alert")).to_contain_text("KeyError")
