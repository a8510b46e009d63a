"""LibreTranslate's routes, as its clients call them."""

import json
import logging
import socket
import sys
from urllib.error import HTTPError

import pytest
from libretranslatepy import LibreTranslateAPI

from tests.serving import serve
from tokenmill.routes.middleware import KEYLESS_BODY
from tokenmill.translation import detection

MORNING = {"q": "Good morning.", "source": "en", "target": "de"}
FRENCH = "Le colis est arrivé ce matin, merci beaucoup pour le thé."


@pytest.fixture
def t5(shared):
    return shared("google-t5/t5-small", quantize="none")


@pytest.fixture(scope="module")
def locked(translator):
    options = {"api_key": "ada:s3cret,bob:pläin", "client_timeout": 1}
    with serve(translator("nllb"), quantize="none", **options) as client:
        yield client


def multipart(fields):
    return {name: (None, str(value)) for name, value in fields.items()}


FORMS = {
    "json": lambda fields: {"json": fields},
    "unlabelled json": lambda fields: {"content": json.dumps(fields)},
    "urlencoded": lambda fields: {"data": fields},
    "multipart": lambda fields: {"files": multipart(fields)},
    "query": lambda fields: {"params": fields},
}


def refusal(client, status=400, **request):
    response = client.post("/translate", **request)
    assert (response.status_code, [*response.json()]) == (status, ["error"]), response.text
    return response.json()["error"]


def test_a_real_client(t5):
    client = LibreTranslateAPI(t5.url, api_key="a server without keys ignores it")
    assert client.translate("Good morning. Thank you.", "en", "de") == "Guten Morgen. Vielen Dank."
    assert client.translate("Good morning.", "auto", "de") == "Guten Morgen."
    assert client.detect(FRENCH) == [{"confidence": 100, "language": "fr"}]
    assert client.languages()[:2] == [
        {"code": "de", "name": "German", "targets": ["de"]},
        {"code": "en", "name": "English", "targets": ["de", "en", "fr", "ro"]},
    ]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_request(t5, locked, form):
    fields = MORNING | {"q": " Good morning.\n", "format": "", "alternatives": 0}
    response = t5.post("/translate", **FORMS[form](fields))
    assert response.json() == {"translatedText": " Guten Morgen.\n"}
    same = {"q": "thé & 雨 + 1%", "source": "fr", "target": "fr-CA"}
    response = locked.post("/translate", **FORMS[form](same | {"api_key": "pläin"}))
    assert response.json() == {"translatedText": same["q"]}
    for wrong in ({}, {"api_key": "s3cre"}, {"api_key": 1}):
        assert "valid API key" in refusal(locked, 403, **FORMS[form](same | wrong))


@pytest.mark.parametrize("form", ["json", "urlencoded"])
def test_a_list_keeps_its_blanks_and_has_one_language(t5, form):
    fields = MORNING | {"q": ["", "Good morning.", " ", "Thank you."], "source": "auto"}
    reply = t5.post("/translate", **FORMS[form](fields)).json()
    assert reply["translatedText"] == ["", "Guten Morgen.", " ", "Vielen Dank."]
    assert [each["language"] for each in reply["detectedLanguage"]] == ["en"] * 4


def test_what_needs_no_translation_comes_back_as_it_is(t5):
    for fields in (
        {"q": ""},
        {"q": []},
        {"target": "EN"},
        {"source": "auto", "target": "fr", "q": FRENCH},
    ):
        asked = MORNING | fields
        assert t5.ok("/translate", asked)["translatedText"] == asked["q"]


def test_warnings_name_their_text(t5):
    reply = t5.ok("/translate", MORNING | {"q": ["", "Мы пьём чай."]})
    assert reply["warnings"][0].startswith("`q.1`: ")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"q": None}, "`q`: should be"),
        ({"q": ["a", 1]}, "`q.1`: should be"),
        ({"q": [""] * 65}, "at most 64 (MAX_CLIENT_BATCH_SIZE)"),
        ({"source": ""}, "`source` is required"),
        ({"source": "xx", "target": "xx"}, "`target` is 'xx'"),
        ({"target": "es"}, "`target` is 'es', but this model translates only English to German"),
        ({"source": "auto", "q": FRENCH}, "`detectedLanguage` is 'fr', but"),
        ({"format": "pdf"}, "`format`: should be"),
        ({"alternatives": 3}, "`alternatives`: only 0"),
        ({"glossary": "{"}, "`glossary`: should be a JSON object"),
        ({"glosary": {"a": "b"}}, "did you mean `glossary`"),
    ],
)
def test_bad_fields_are_refused_by_name(t5, fields, said):
    assert said in refusal(t5, json=MORNING | fields)


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        ({"json": [MORNING]}, "must be a JSON object"),
        ({"content": b"q=%ff"}, "UTF-8"),
        ({"content": b"q=a&" * 1001}, "cannot be read"),
        ({"files": {"q": ("letter.txt", b"a")}}, "`q` must be text, not a file"),
        ({"content": b"a", "headers": {"content-type": "multipart/form-data"}}, "cannot be read"),
        (
            {
                "content": b'--b\r\nContent-Disposition: form-data; name="q"\r\n\r\nTea',
                "headers": {"content-type": "multipart/form-data; boundary=b"},
            },
            "ends before its last boundary",
        ),
        ({"json": {"q": "a", "glossary": dict.fromkeys(range(10_001), "b")}}, "at most 10000"),
    ],
)
def test_bad_bodies_are_refused(t5, locked, sent, said):
    assert said in refusal(t5, **sent)
    assert "valid API key" in refusal(locked, 403, **sent)


def test_a_key_in_the_fields_has_its_owner_and_is_never_logged(locked, monkeypatch, caplog):
    calls, replies = [], locked.llm.replies
    monkeypatch.setattr(locked.llm, "replies", lambda call: calls.append(call) or replies(call))
    caplog.set_level(logging.DEBUG, "tokenmill")
    client = LibreTranslateAPI(locked.url, api_key="s3cret")
    client.translate("le chat", "fr", "de")
    assert [call.owner for call in calls] == ["ada"]
    assert client.languages() == locked.get("/languages").json()
    assert "s3cret" not in refusal(locked, params={"api_key": "s3cret"})
    assert "/translate" in caplog.text
    assert "s3cret" not in str([vars(each) for each in caplog.records if "httpx" not in each.name])
    with pytest.raises(HTTPError, match="403"):
        LibreTranslateAPI(locked.url, api_key="wrong").detect(FRENCH)
    assert locked.post("/generate", json={"inputs": "a", "api_key": "s3cret"}).status_code == 401


def test_a_large_body_needs_its_key_first(locked):
    key, large = {"api_key": "s3cret"}, MORNING | {"q": " " * KEYLESS_BODY}
    assert "before it" in refusal(locked, 403, json=large | key)
    assert "before it" in refusal(locked, 403, content=iter([json.dumps(large | key).encode()]))
    assert locked.request("GET", "/languages", json=large).status_code == 403
    for early in ({"params": key}, {"headers": {"authorization": "Bearer s3cret"}}):
        assert locked.post("/translate", json=large, **early).status_code == 200


def test_an_unknown_caller_is_not_waited_for(locked):
    with socket.create_connection((locked.base_url.host, locked.base_url.port), 60) as connection:
        connection.sendall(b"POST /translate HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nq=")
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


@pytest.mark.parametrize(
    ("kind", "from_french"), [("nllb", ["de", "en", "fr"]), ("marian", ["fr"])]
)
def test_a_translator_lists_plain_codes_and_takes_them(shared, translator, kind, from_french):
    client = shared(translator(kind), quantize="none")
    listed = {each["code"]: each["targets"] for each in client.get("/languages").json()}
    assert (listed["en"], listed["fr"]) == (["de", "en", "fr"], from_french)
    languages = {"src_lang": "en", "tgt_lang": "de", "max_new_tokens": None}
    expected = client.text("the rain", split="sentences", **languages)
    assert client.ok("/translate", MORNING | {"q": "the rain"})["translatedText"] == expected


def test_a_chat_model_lists_common_languages(small):
    listed = {each["code"]: each for each in small.get("/languages").json()}
    assert listed["zh-Hant"]["name"] == "Traditional Chinese"
    assert {"de", "pt-BR"} <= {*listed["ja"]["targets"]}
    assert "`target` must be the code" in refusal(small, json=MORNING | {"target": "German"})


def test_a_model_that_does_not_translate_has_none_of_the_routes(shared, translator):
    client = shared(translator("t5"), quantize="none")
    assert "no languages" in refusal(client, 404, json=MORNING)
    assert client.get("/languages").json().keys() == {"error"}
    assert not {"/translate", "/detect", "/languages"} & {
        *client.get("/openapi.json").json()["paths"]
    }


def test_auto_names_its_extra(t5, monkeypatch):
    monkeypatch.setitem(sys.modules, "py3langid.langid", None)
    monkeypatch.setattr(detection, "_identifier", detection._identifier.__wrapped__)
    assert "`translate` extra" in refusal(t5, json=MORNING | {"source": "auto"})
