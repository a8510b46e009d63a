"""A new protocol takes one class and its path, and gets all that the others have."""

import json

import pytest
from pydantic import BaseModel

from tests.serving import serve
from tokenmill.protocols import PROTOCOLS
from tokenmill.protocols.base import Protocol, event
from tokenmill.routes import generation
from tokenmill.service.calls import Call
from tokenmill.service.parameters import Parameters
from tokenmill.text.transcript import fold, parts_of


class Question(BaseModel):
    text: str
    live: bool = False


class Said(BaseModel):
    said: str


class Sorry(BaseModel):
    sorry: str


class Ask(Protocol):
    """Continue a text."""

    name, tag = "ask", "asking"
    body_type, reply_type, error_type = Question, Said, Sorry
    statuses, field_names = {422: 400}, {"inputs": "text"}

    def __init__(self, body, llm, caller):
        self.call = Call([body.text], Parameters(max_new_tokens=12), body.live)

    def reply(self, replies):
        return Said(said=replies[0].answers[0].text)

    def events(self, update):
        return event(Said(said=fold(parts_of(update.pieces), "text")))

    @classmethod
    def error(cls, failure):
        return Sorry(sorry=failure.message)


@pytest.fixture(scope="module")
def client(checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PROTOCOLS, "/ask", Ask)
        patch.setattr(generation.router, "routes", [*generation.router.routes])
        generation.add_route("/ask", Ask)  # as importing the routes does for each of PROTOCOLS
        with serve(checkpoint("mistral")) as client:
            yield client


def test_it_answers_whole_and_as_a_stream(client):
    text = client.text("the rain")
    assert client.post("/ask", json={"text": "the rain"}).json() == {"said": text}
    events = client.post("/ask", json={"text": "the rain", "live": True}).text.split("\n\n")
    assert "".join(json.loads(each[5:])["said"] for each in events if each) == text != ""


@pytest.mark.parametrize(
    ("body", "message"), [({"text": ""}, "`text` cannot be empty"), ({}, "`text` is required")]
)
def test_its_errors_have_its_own_shape_status_and_names(client, body, message):
    response = client.post("/ask", json=body)
    assert (response.status_code, response.json()) == (400, {"sorry": message})


def test_the_schema_describes_it(client):
    operation = client.get("/openapi.json").json()["paths"]["/ask"]["post"]
    assert (operation["description"], operation["tags"]) == ("Continue a text.", ["asking"])
    assert "Sorry" in str(operation["responses"]["400"])
