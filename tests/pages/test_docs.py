"""`/docs`, as a user meets it."""

import re
from contextlib import ExitStack

import pytest

from tests import tiny
from tests.backends.conftest import neuron_host
from tests.pages.conftest import expect, local_storage
from tests.serving import serve

pytestmark = pytest.mark.slow
ECHO = "class EndpointHandler:\n def __init__(self, path): ...\n def __call__(self, x): return x"
ALWAYS = {"Timings", "Streaming", "A schema", "A document"}
CHAT = ALWAYS | {"A chat", "Tools"}
OPTIONAL = CHAT | {"Beams", "Memory: tell", "Memory: ask"}
RESPONSE_ID = re.compile(r"resp_\w+")


@pytest.fixture
def start(tmp_path, beside, translator):
    """A server on that backend. A model with room for a tool's prompt stands in for a real one."""
    with ExitStack() as stack:

        def start(backend):
            options = {"backend": backend, "data_dir": tmp_path}
            if backend == "handler":
                (tmp_path / "handler.py").write_text(ECHO)
                return stack.enter_context(serve(tmp_path, trust_remote_code=True, **options))
            if backend == "seq2seq":  # which has the fewest routes of its own
                return stack.enter_context(serve("google-t5/t5-small", **options, **beside))
            if backend == "translator":  # which takes no text without its two languages
                return stack.enter_context(serve(translator("nllb")))
            if backend == "encoder":
                reranker = {"rerank_model_id": beside["rerank_model_id"]}
                return stack.enter_context(serve(beside["embedding_model_id"], **reranker))
            if backend == "neuron":
                options = stack.enter_context(neuron_host(tmp_path))
            longer = {"max_position_embeddings": 1024}
            model = tiny.save("mistral", tmp_path / "model", changes=longer)
            return stack.enter_context(serve(model, **options))

        yield start


@pytest.fixture(scope="module")
def sent():
    """What the page sent for each operation's schema, and so would send to any backend with it."""
    return {}


def click(operation, selector):
    """A real click waits for scrolling and for two still frames, and there are hundreds to make."""
    operation.locator(selector).dispatch_event("click")


def execute_examples(page, operation, folder):
    """Each of an operation's examples, by name, with the response that it got."""
    click(operation, ".opblock-summary-control")
    click(operation, ".try-out__btn")
    method = operation.locator(".opblock-summary-method").inner_text()
    if (
        operation.locator("[data-path$='/state']").count() and method == "PUT"
    ):  # no file can be prefilled
        operation.locator("input[type=file]").set_input_files(folder / "exported")
    choices = operation.locator(".opblock-section-request-body .examples-select select")
    for name in choices.locator("option").all_inner_texts() or [None]:
        if name:
            choices.select_option(label=name)
        with page.expect_response(lambda each: each.request.method == method) as answer:
            click(operation, "button.execute")
        operation.locator(".live-responses-table").wait_for()
        operation.locator(".loading-container").wait_for(state="detached")
        if method == "GET" and answer.value.url.endswith("/state"):
            (folder / "exported").write_bytes(page.request.get(answer.value.url).body())
        yield name, answer.value
    click(operation, ".opblock-summary-control")


@pytest.mark.parametrize(
    ("backend", "wanted", "operations"),
    [
        ("decoder", CHAT | {"Beams"}, 28),
        ("transformers", CHAT | {"Beams"}, 28),
        ("seq2seq", ALWAYS | {"Beams"}, 23),
        ("translator", ALWAYS - {"A schema"} | {"Beams"}, 20),
        ("encoder", set(), 11),
        ("memory", OPTIONAL, 38),
        ("neuron", CHAT, 28),
        ("handler", set(), 12),
    ],
)
def test_every_example_works_as_it_is_prefilled(
    page, start, sent, tmp_path, backend, wanted, operations
):
    client = start(backend)
    paths = client.get("/openapi.json").json()["paths"]
    page.goto(f"{client.url}/docs")
    page.add_style_tag(content="*, ::after { animation: none !important }")
    page.locator(".opblock").first.wait_for()
    expect(page.locator(".opblock")).to_have_count(operations)
    names, bodies, latest = set(), {}, ""
    for operation in page.locator(".opblock").all():
        method = operation.locator(".opblock-summary-method").inner_text()
        path = operation.locator("[data-path]").get_attribute("data-path")
        if (schema := (method, path, str(paths[path][method.lower()]))) in sent:
            for _, target, body in sent[schema]:
                response = client.request(method, RESPONSE_ID.sub(latest, target), content=body)
                assert response.is_success, (target, body, response.text)
                assert '"error":"' not in response.text
                latest = response.json()["id"] if path == "/v1/responses" else latest
        else:
            requests = []
            for name, response in execute_examples(page, operation, tmp_path):
                assert response.ok, (response.url, name, response.text())
                assert '"error":"' not in operation.locator(".live-responses-table").inner_text()
                latest = response.json()["id"] if path == "/v1/responses" else latest
                target = response.url.removeprefix(client.url)
                requests.append((name, target, response.request.post_data_buffer))
            sent[schema] = requests
        names |= {name for name, _, _ in sent[schema]}
        bodies |= {(path, name): body for name, _, body in sent[schema]}
    assert names & OPTIONAL == wanted
    if wanted:  # choosing an example does change the body
        assert b'"split"' in bodies["/generate", "A document"]


def test_a_schema_shows_the_fields_that_it_refers_to(page, small):
    page.goto(f"{small.url}/docs")
    operation = page.locator(".opblock:has([data-path='/generate'])")
    operation.locator(".opblock-summary-control").click()
    body = operation.locator(".opblock-section-request-body")
    body.get_by_text("Schema", exact=True).click()
    field = body.locator(".json-schema-2020-12-property", has_text=re.compile(r"^parameters"))
    field.get_by_text("Expand all").first.click()
    expect(body).to_contain_text("Most tokens to generate")


def test_the_key_lasts_as_long_as_the_tab(page, checkpoint, tmp_path):
    with serve(checkpoint("mistral"), api_key="s3cret") as client:
        page.goto(f"{client.url}/docs")
        page.locator(".auth-wrapper .authorize").click()
        page.locator(".modal-ux input").fill("s3cret")
        page.locator(".modal-ux .authorize").click()
        page.reload()
        operation = page.locator(".opblock:has([data-path='/info'])")
        assert [x.status for _, x in execute_examples(page, operation, tmp_path)] == [200]
        assert "s3cret" not in local_storage(page)
        (other := page.context.new_page()).goto(f"{client.url}/docs")
        expect(other.locator(".auth-wrapper .unlocked").first).to_be_visible()
        page.locator(".auth-wrapper .authorize").click()
        page.get_by_text("Logout").click()
        page.reload()
        assert [x.status for _, x in execute_examples(page, operation, tmp_path)] == [401]


@pytest.mark.parametrize("path", ["docs", "playground"])
def test_keys_that_were_left_in_local_storage_are_removed(page, small, path):
    left = {
        "authorized": '{"key":{"name":"key","schema":{"type":"http"},"value":"s3cret"}}',
        "tokenmill:/playground": '{"fields":{"key":"s3cret","message":"a draft"}}',
    }
    page.goto(f"{small.url}/info")
    page.evaluate("left => Object.assign(localStorage, left) && null", left)
    page.goto(f"{small.url}/{path}")
    assert ("s3cret" in local_storage(page), "a draft" in local_storage(page)) == (False, True)
