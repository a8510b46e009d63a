import pytest

from tests.serving import body

OPEN = ["/", "/health", "/live", "/ping", "/metrics", "/docs", "/openapi.json", "/playground"]
OPEN += ["/languages"]


@pytest.fixture
def locked(shared, checkpoint):
    return shared(
        checkpoint("mistral"), api_key="ada:s3cret,plain", cors_allow_origin="https://a.test"
    )


def test_keys_guard_every_route_but_the_open_ones(shared, checkpoint, tmp_path):
    locked = shared(checkpoint("mistral"), api_key="k", backend="memory", data_dir=tmp_path)
    files = ["/docs/swagger-ui.css", "/playground/main.js"]
    assert {locked.get(path).status_code for path in [*OPEN, *files]} == {200}
    guarded = [
        (method, path)
        for path, operations in locked.get("/openapi.json").json()["paths"].items()
        for method in operations
        if path not in OPEN or (method, path) == ("post", "/")
    ]
    assert len(guarded) > 15
    statuses = {route: locked.request(*route).status_code for route in guarded}
    others = {route: status for route, status in statuses.items() if status != 401}
    assert others == {("post", "/translate"): 403, ("post", "/detect"): 403}  # LibreTranslate's


def test_the_schema_asks_for_a_key_where_the_server_does(locked):
    schema = locked.get("/openapi.json").json()
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            asked = bool(operation.get("security", schema["security"]))
            assert asked == (locked.request(method, path).status_code in (401, 403)), (method, path)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer s3cret", 200),
        ("bearer plain", 200),
        ("Bearer S3CRET", 401),
        ("Bearer ada", 401),
        ("Basic plain", 401),
        (b"Bearer \xff", 401),
    ],
)
def test_which_keys_open(locked, header, status):
    assert locked.get("/info", headers={"authorization": header}).status_code == status


def test_cors_is_off_unless_configured(small, locked):
    def allowed(client, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return client.options("/generate", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(locked, "https://a.test") == "https://a.test"
    assert allowed(locked, "https://b.test") is allowed(small, "https://a.test") is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://b.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "b.test:80", "origin": "http://b.test:80"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
    ],
)
def test_without_keys_other_sites_are_refused(small, headers, status):
    assert small.post("/generate", json=body("a"), headers=headers).status_code == status


def test_a_chat_template_cannot_leave_its_sandbox(small, monkeypatch):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}{{ messages[0].content }}"
    monkeypatch.setattr(small.llm.model.tokenizer.pretrained, "chat_template", template)
    assert "unsafe" in small.refusal([{"role": "user", "content": "a"}])
