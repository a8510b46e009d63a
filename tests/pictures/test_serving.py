"""Pictures through each protocol's own client, beside other callers, and in the caches."""

import base64
import json
import shutil
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import anthropic
import openai
import pytest
from PIL import Image

from tests import gguf_files
from tests.pictures.models import IMAGE, data_url, picture, saved, turn
from tests.pictures.test_files import png_of
from tests.serving import body, serve, together, user, wait_until
from tokenmill import LLM
from tokenmill.backends import tower
from tokenmill.errors import PictureError
from tokenmill.models.vision.siglip import Siglip

RED, GREEN = picture(1), picture(2)
ASKED = "what is it"
GREEDY = {"temperature": 0}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {}}}


def chat(client, messages, **options):
    options = {"max_tokens": 8, "logprobs": True} | GREEDY | options
    return client.ok("/v1/chat/completions", {"messages": messages} | options)


def said(client, messages, **options):
    return chat(client, messages, **options)["choices"][0]["message"]["content"]


def scores(client, messages, **options):
    return [each["logprob"] for each in client.tokens(messages, **GREEDY | options)]


def prompt(client, messages, **options):
    return client.ok("/chat_tokenize", {"messages": messages} | options)["templated_text"]


def image_block(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def refusal(client, messages):
    response = client.post("/generate", json=body(messages))
    assert response.status_code == 400, response.text
    return response.json()["error"]


@contextmanager
def tiles_read(before=lambda between_layers: None):
    """A list that grows by each tile that SigLIP is given."""
    tiles, read = [], Siglip.__call__

    def counted(self, tile, between_layers):
        tiles.append(tile)
        before(between_layers)
        return read(self, tile, between_layers)

    with patch.object(Siglip, "__call__", counted):
        yield tiles


def test_every_protocol_shows_the_model_the_same_picture(seeing):
    expected = said(seeing, [turn(RED, ASKED)])
    assert expected != said(seeing, [turn(GREEN, ASKED)])
    assert seeing.text([turn(RED, ASKED)], max_new_tokens=8) == expected
    theirs = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="k")
    model = theirs.models.list().data[0].id
    chunks = theirs.chat.completions.create(
        model=model, messages=[turn(RED, ASKED)], max_tokens=8, stream=True, **GREEDY
    )
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected

    parts = [{"type": "input_image", "image_url": data_url(RED), "detail": "auto"}]
    parts.append({"type": "input_text", "text": ASKED})
    options = {"model": model, "max_output_tokens": 8} | GREEDY
    first = theirs.responses.create(input=[{"role": "user", "content": parts}], **options)
    assert first.output_text == expected
    listed = theirs.responses.input_items.list(first.id).data[0].content
    assert [each.model_dump(exclude_none=True) for each in listed] == parts
    second = theirs.responses.create(input="and tea", previous_response_id=first.id, **options)
    replied = {"role": "assistant", "content": expected}
    assert second.output_text == said(seeing, [turn(RED, ASKED), replied, turn("and tea")])

    source = {"type": "base64", "media_type": "image/png"}
    source["data"] = base64.b64encode(saved(RED)).decode()
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": ASKED}]
    asked = {"model": model, "messages": [{"role": "user", "content": blocks}]}
    claude = anthropic.Anthropic(base_url=seeing.url, api_key="k")
    reply = claude.messages.create(**asked, max_tokens=8, extra_body=GREEDY)
    assert reply.content[0].text == expected
    tokens = chat(seeing, [turn(RED, ASKED)])["usage"]["prompt_tokens"]
    assert claude.messages.count_tokens(**asked).input_tokens == tokens


def test_a_plain_text_takes_pictures_as_tgi_does(seeing, small):
    for client, url in ((small, "data:image/png;base64,AA"), (seeing, "http://127.0.0.1:1/a.png")):
        assert "read as text" in client.generate(f"![]({url})")["warnings"][0]
    text = f"[user]![]({data_url(RED)}) {ASKED}</s>[assistant]"
    inline = seeing.details(text, decoder_input_details=True)
    assert [each["id"] for each in inline["prefill"]].count(IMAGE) == 40
    marked_down = text.replace("![](data:image/png", "![ tea](data:application/octet-stream")
    assert scores(seeing, marked_down) == scores(seeing, text.replace(") what", ") tea what"))
    assert "`split`" in seeing.refusal(text, split="sentences")
    assert "would cut `prefix`" in seeing.refusal(text, prefix="the rain", truncate=50)
    assert "The model did not see picture 1." in seeing.generate(text, truncate=50)["warnings"]
    assert scores(seeing, text) != scores(seeing, text.replace(data_url(RED), data_url(GREEN)))


def test_a_program_gives_images_and_paths(with_eyes, tmp_path):
    RED.save(path := tmp_path / "red.png")
    with LLM(with_eyes("idefics3"), threads=1) as llm, Image.open(path) as opened:

        def text(*content):
            messages = [{"role": "user", "content": [*content]}]
            return llm.generate(messages, max_new_tokens=8).generated_text

        expected = text(*turn(RED, ASKED)["content"])
        for given in (RED, path, opened):
            assert text(given, ASKED) == text({"type": "image", "image": given}, ASKED) == expected
        assert text({"type": "image_url", "image_url": {"url": path}}, ASKED) == expected
        changed = RED.copy()
        assert text(changed, ASKED) == expected
        changed.paste(GREEN)
        GREEN.save(path)
        assert text(changed, ASKED) == text(path, ASKED) == text(GREEN, ASKED) != expected
        with pytest.raises(PictureError, match=r"pathlib\.Path"):
            text({"type": "image", "path": str(path)}, ASKED)
        rows = [[{"role": "user", "content": [each, ASKED]}] for each in (Path("none"), RED)]
        missing, found = llm.map(rows, max_new_tokens=8, return_errors=True)
        assert (type(missing), found.generated_text) == (PictureError, expected)


def test_no_address_is_fetched_and_no_file_opened(seeing, tmp_path):
    RED.save(path := tmp_path / "red.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/red.png"
        for url in (address, str(path), path.as_uri(), ""):
            for route, field, part in (
                ("/generate", "inputs", {"type": "image", "path": url}),
                ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": url}),
                ("/v1/responses", "input", {"type": "input_image", "image_url": url}),
                ("/v1/messages", "messages", image_block(url)),
            ):
                limit = {"max_tokens": 1} if route == "/v1/messages" else {}
                response = seeing.post(route, json={field: user([part])} | limit)
                assert (response.status_code, "`data:` URL" in response.text) == (400, True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_limits_come_before_any_decoding(shared, with_eyes):
    client = shared(with_eyes("idefics3"), max_pictures=3, max_input_tokens=160)
    with patch("tokenmill.pictures._as_rgb", side_effect=AssertionError):
        assert "3 pictures (MAX_PICTURES), got 4" in refusal(client, [turn(*[RED] * 4)])
        large = [turn(RED, png_of(32_000, 32_000))]
        assert "picture 2: it must have at most 65000000 pixels" in refusal(client, large)
        assert "fewer pictures, which take 120" in client.refusal([turn(*[RED] * 3)])
        assert "`split`" in client.refusal([turn(RED, ASKED)], split="sentences")
    cut = [turn(RED, saved(GREEN)[:-400])]
    assert "picture 2: it is damaged" in refusal(client, cut)
    assert client.post("/generate_stream", json=body(cut)).status_code == 400
    assert "'video_url' is not supported; send text or image_url" in client.refusal(
        user([{"type": "video_url", "video_url": {"url": data_url(RED)}}])
    )
    info = client.get("/info").json()
    assert (info["features"]["pictures"], info["max_pictures"]) == (True, 3)


def test_a_model_without_eyes_says_why(small, checkpoint, with_eyes, tmp_path):
    asked = [turn(RED, ASKED)]
    assert "takes text alone" in refusal(small, asked)
    assert not small.get("/info").json()["features"]["pictures"]
    blocks = [image_block(data_url(RED))]
    error = small.post("/v1/messages", json={"messages": user(blocks), "max_tokens": 1}).json()
    assert error["error"]["message"].startswith("Could not process image")
    gguf_files.write(checkpoint("llama"), file := tmp_path / "m.gguf")
    bare = shutil.copytree(with_eyes("mistral3"), tmp_path / "bare")
    (bare / "preprocessor_config.json").unlink()
    for model, settings, message in (
        (file, {}, "a GGUF model takes text alone"),
        (with_eyes("gemma3"), {"max_pictures": 0}, "MAX_PICTURES is 0"),
        (with_eyes("gemma3"), {"backend": "transformers"}, "this backend takes no pictures"),
        (checkpoint("gemma3-with-vision"), {}, "tokenizer has no token for pictures"),
        (bare, {}, "no usable preprocessor_config.json"),
    ):
        with LLM(model, threads=1, **settings) as llm, pytest.raises(PictureError, match=message):
            llm.generate(asked)
    with patch.object(tower, "find_spec", lambda _: None), serve(with_eyes("gemma3")) as client:
        assert "`pictures` extra" in refusal(client, asked)


def test_a_picture_is_encoded_once_for_each_owner_and_shares_no_cell(with_eyes):
    options = {"api_key": "a:one,b:two"}
    with tiles_read() as tiles, serve(with_eyes("idefics3"), **options) as client:
        client.headers["authorization"] = "Bearer one"
        chat(client, user(ASKED))
        assert client.llm.model.backend.tower._loaded is None

        def cached(*contents):
            usage = chat(client, [turn("the red", *contents)])["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        together(*[lambda: cached(RED, ASKED)] * 3)
        assert len(tiles) == 10
        tokenized = client.ok("/chat_tokenize", {"messages": [turn("the red", RED)]})
        ids = [each["id"] for each in tokenized["tokenize_response"]]
        assert cached(RED, "and tea") > len(ids) - ids[::-1].index(IMAGE)
        assert len(tiles) == 10
        (nearly := RED.copy()).putpixel((51, 36), (0, 0, 0))
        assert cached(nearly, ASKED) == ids.index(IMAGE)
        client.headers["authorization"] = "Bearer two"
        assert (cached(RED, ASKED), len(tiles)) == (0, 30)


@pytest.mark.parametrize("variant", ["idefics3", "gemma3", "qwen3_5"])
def test_a_pictures_kv_is_found_again_in_ram_and_on_disk(with_eyes, variant, tmp_path):
    def ask(client, image, question):
        reply = chat(client, [turn("the kettle is on " * 9, image, question)])
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens"] - cached

    with serve(with_eyes(variant), prefix_cache_tokens=0) as client:
        cases = [(RED, ASKED), (RED, "tea"), (RED, "rain"), (GREEN, ASKED)]
        alone = [ask(client, *each)[0] for each in cases]
    results = []
    for some in (cases[:2], cases[2:]):
        with serve(with_eyes(variant), prefix_cache_dir=tmp_path) as client:
            results += [ask(client, *each) for each in some]
    assert [logprobs for logprobs, _ in results] == alone
    assert [computed < 25 for _, computed in results] == [False, True, True, False]


def test_others_go_on_while_the_tower_runs_and_a_hang_up_stops_it(seeing):
    chat(seeing, [turn(RED, ASKED)])
    stopped = threading.Event()

    def stall(between_layers):
        try:
            wait_until(between_layers)
        finally:
            stopped.set()

    request = json.dumps(body([turn(picture(9), ASKED)])).encode()
    head = f"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(request)}\r\n\r\n"
    with tiles_read(stall) as tiles:
        with socket.create_connection(("127.0.0.1", seeing.base_url.port)) as caller:
            caller.sendall(head.encode() + request)
            wait_until(lambda: tiles)
            assert len(seeing.frames("the kettle", min_new_tokens=12)) == 12
            assert said(seeing, [turn(RED, "and tea")])
            assert not stopped.is_set()
        seeing.wait_idle()
        assert stopped.wait(60)
    assert len(tiles) == 1


def test_tools_return_pictures_and_grammars_hold(seeing):
    def history(*results):
        calls = [{"id": n, "function": {"name": "weather", "arguments": "{}"}} for n in "ab"]
        returned = [turn(image, role="tool") | {"tool_call_id": n} for n, image in results]
        return [turn(ASKED), {"role": "assistant", "tool_calls": calls}, *returned]

    small = picture(3, (40, 10))
    in_order = scores(seeing, history(("a", RED), ("b", small)))
    assert scores(seeing, history(("b", small), ("a", RED))) == in_order
    assert scores(seeing, history(("a", small), ("b", RED))) != in_order
    tools = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}
    reply = chat(seeing, [turn(RED, ASKED)], **tools, max_tokens=99, parallel_tool_calls=False)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"
    grammar = {"type": "regex", "value": "red|green"}
    assert seeing.text([turn(RED, GREEN, ASKED)], grammar=grammar, num_beams=2) in ("red", "green")

    image = image_block(data_url(RED))
    used = [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]
    result = [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]
    turns = [*user(ASKED), {"role": "assistant", "content": used}]

    def counted(content):
        asked = {"messages": [*turns, *user([result[0] | {"content": content}])]}
        return seeing.ok("/v1/messages/count_tokens", asked)["input_tokens"]

    assert counted([image]) > counted([]) + 40


def test_a_users_text_cannot_stand_for_a_picture(seeing):
    details = seeing.details([turn("<image>", RED, "<image>")], decoder_input_details=True)
    assert [each["id"] for each in details["prefill"]].count(IMAGE) == 40


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{% for p in m.content %}{{ p.text }}{{ '<image>' if p.type == 'image' }}{% endfor %}",
    ],
    ids=["prints anything", "takes text alone", "takes parts alone"],
)
def test_any_template_is_given_what_it_reads(with_eyes, tmp_path, content):
    folder = shutil.copytree(with_eyes("idefics3"), tmp_path / "model")
    template = f"{{% for m in messages %}}[{{{{ m.role }}}}]{content};{{% endfor %}}"
    (folder / "chat_template.jinja").write_text(template)
    with serve(folder, max_picture_tokens=1) as client:
        assert prompt(client, user("tea")) == "[user]tea;"
        border = "<fake_token_around_image>"
        shown = f"[system]a;[user]b{border}<global-img>{'<image>' * 4}{border}c;"
        assert prompt(client, [turn("a", role="system"), turn("b", RED, "c")]) == shown


def test_low_detail_takes_fewer_tokens(with_eyes, tmp_path):
    folder = shutil.copytree(with_eyes("qwen3_vl"), tmp_path / "model")
    sizes = {"size": {"shortest_edge": 256, "longest_edge": 10**7}, "patch_size": 4}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    with serve(folder) as client:
        for detail, tokens in (("low", 256), ("high", 1024)):
            url = {"url": data_url(picture(0, (900, 900))), "detail": detail}
            text = prompt(client, user([{"type": "image_url", "image_url": url}]))
            assert text.count("<image>") == tokens


@pytest.mark.parametrize("variant", ["idefics3", "gemma3"])
def test_truncation_keeps_a_picture_whole_or_drops_it(with_eyes, variant):
    with LLM(with_eyes(variant), threads=1) as llm:

        def read(first, second, **options):
            options |= {"decoder_input_details": True, "max_new_tokens": 1}
            details = llm.generate([turn("the", first, "and", second, ASKED)], **options).details
            return [each.id for each in details.prefill], details.tokens[0].logprob

        each = (whole := read(RED, GREEN)[0]).count(IMAGE) // 2
        for side, other in (("left", (picture(7), GREEN)), ("right", (RED, picture(7)))):
            counts = set()
            for length in range(2, len(whole)):
                ids, score = read(RED, GREEN, truncate=length, truncate_side=side)
                assert len(ids) <= length
                counts.add(count := ids.count(IMAGE))
                if count == each and length % 5 == 0:
                    assert read(*other, truncate=length, truncate_side=side)[1] == score
            assert counts == {0, each, 2 * each}


def test_a_memory_keeps_the_words_beside_a_picture(with_eyes, tmp_path):
    with serve(with_eyes("qwen3_5"), backend="memory", data_dir=tmp_path) as client:
        for rule in ("associative", "ema"):
            options = {"memory_id": rule, "update_rule": rule}
            client.text([turn(RED, "my name is kettle")], **options)
            details = client.details([turn(GREEN, "what is my name")], **options)
            assert details["memory"]["episodes"] == ["my name is kettle"]
        client.text(f"![]({data_url(RED)}) my name is tea", memory_id="plain")
        episodes = client.get("/memories/plain/episodes").json()["episodes"]
        assert [each["text"] for each in episodes] == ["my name is tea"]


def test_a_draft_model_changes_nothing(with_eyes):
    folder = with_eyes("qwen3_vl")
    with serve(folder, speculate=0) as plain, serve(folder, draft_model_id=str(folder)) as drafted:
        assert scores(drafted, [turn(RED, ASKED)]) == scores(plain, [turn(RED, ASKED)])
