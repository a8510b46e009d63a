"""The playground's chat and its tools, and the views of encoders and handlers."""

import os
import re
import subprocess

import pytest

from tests import faulty, tiny
from tests.handler.test_handler import start as serve_handler
from tests.pages.conftest import expect
from tests.pages.steps import (
    HOSTILE,
    begin,
    fill,
    press,
    reply,
    say,
    saying,
    unlock,
    visit,
    written,
)
from tests.serving import serve

pytestmark = pytest.mark.slow
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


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
        expect(page.locator("article").nth(3).locator(".text")).to_be_attached()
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


def test_model_text_stays_text_and_curl_repeats_it(page, checkpoint):
    with serve(checkpoint("mistral"), generation_defaults=saying(HOSTILE), api_key="k") as client:
        unlock(page, client, "k")
        say(page, "it's $HOME")
        expect(reply(page).locator(".text")).to_have_text(HOSTILE)
        expect(page.locator("#memory")).to_be_hidden()
        press(page, "Copy as curl")
        command, environment = page.locator("#curl").inner_text(), os.environ | {"API_KEY": "k"}
        assert HOSTILE in subprocess.check_output(["sh", "-c", command], env=environment, text=True)


def test_reasoning_and_a_tool_call_with_its_result(page, actor):
    actor.will_say(f"<think>\nlook it up\n</think>\n\n{CALL}")
    visit(page, actor.client)
    press(page, "Add an example tool")
    say(page, "weather?")
    expect(page.locator(".reasoning .text")).to_have_text("look it up")
    expect(page.locator(".call pre")).to_have_text(re.compile(r'get_weather\({"city": ?"Oslo"}\)'))
    expect(page.locator("#asking")).to_have_text("The result of get_weather")
    actor.will_say("rain")
    *_, asked, result = say(page, "wet")["inputs"]
    assert (result["role"], result["tool_call_id"]) == ("tool", asked["tool_calls"][0]["id"])
    expect(written(page)).to_have_text("rain")


def test_exactly_one_call_is_followed_by_an_answer(page, actor):
    visit(page, actor.client)
    press(page, "Add an example tool")
    fill(page, tool_choice="required")
    for _ in range(2):
        actor.will_say(CALL)
        assert say(page, "weather?")["parameters"]["tool_choice"] == "required"
        actor.will_say("rain")
        say(page, "wet")
        expect(written(page)).to_have_text("rain")
        expect(page.locator("#asking")).to_have_text("Message")


@pytest.mark.parametrize("results", [0, 1])
def test_open_calls_can_be_skipped(page, actor, results):
    actor.will_say(f"{CALL}\n{CALL}")
    visit(page, actor.client)
    press(page, "Add an example tool")
    say(page, "weather?")
    if results:
        fill(page, message="wet")
        press(page, "Send")
    press(page, "Skip the call")
    expect(page.locator(".call", has_text="You skipped")).to_have_count(2 - results)
    actor.will_say("very well")
    sent = say(page, "never mind")["inputs"]
    assert sent[-1] == {"role": "user", "content": "never mind"}
    assert sum(len(each.get("tool_calls", ())) for each in sent) == results


def test_a_server_of_encoders_compares_texts(page, beside):
    query, texts = "green tea", ["the rain at night", "green tea", "my cats"]
    with serve(beside["embedding_model_id"], rerank_model_id=beside["rerank_model_id"]) as client:
        visit(page, client)
        expect(page.get_by_role("navigation").get_by_role("button")).to_have_text(["Compare texts"])
        fill(page, subject=query, candidates="\n\n".join(texts))
        press(page, "Send")
        expect(page.locator(".scores li").first).to_have_text("1.000green tea")
        fill(page, measure="rerank")
        press(page, "Send")
        ranked = client.ok("/v1/rerank", {"query": query, "documents": texts})["results"]
        rows = [f"{each['relevance_score']:.3f}{texts[each['index']]}" for each in ranked]
        expect(page.locator(".scores li")).to_have_text(rows)
        fill(page, measure="embed", candidates="tea " * 2000)
        press(page, "Send")
        expect(page.get_by_role("alert")).to_contain_text("the model reads at most")
        expect(page.get_by_role("alert")).not_to_contain_text("`")


def test_a_handler_gets_its_own_view(page, tmp_path):
    code = "class EndpointHandler:\n def __init__(s, p): ...\n def __call__(s, x): return [x['a']]"
    (tmp_path / "handler.py").write_text(code)
    with serve_handler(tmp_path) as client:
        visit(page, client)
        say(page, '{"a": "tea"}')
        expect(reply(page)).to_have_text('[ "tea" ]')
        begin(page, "{}")
        expect(page.get_by_role("alert")).to_contain_text("KeyError")
