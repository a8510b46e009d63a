from functools import cache

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests import tiny
from tests.serving import user
from tests.tools import models
from tests.tools.quirks import QUIRKS


class Actor:
    """A server with a scripted model of one family."""

    def __init__(self, client, family):
        self.client, self.family, self.model = client, family, client.llm.model

    def will_say(self, text):
        """Script the next replies, with `¦` between pieces that must not share a token."""
        pretrained, ids = self.model.tokenizer.pretrained, []
        for piece in text.split("¦"):
            # After a marker, since this tokenizer gives a space to the start of a text.
            ids += pretrained.encode(f"<s>{piece}", add_special_tokens=False)[1:]
        self.model.backend.script = [*ids, tiny.EOS]

    def body(self, **fields):
        usual = {"messages": user("hello"), "tools": models.TOOLS, "max_tokens": 400}
        return usual | {"temperature": 0} | fields

    def chat(self, **fields):
        """The reply's choice, which a stream of the same request must join to."""
        reply = self.client.ok("/v1/chat/completions", self.body(**fields))
        ChatCompletion.model_validate(reply)
        *chunks, _ = self.client.ok("/v1/chat/completions", self.body(stream=True, **fields))
        deltas = [ChatCompletionChunk.model_validate(each).choices[0].delta for each in chunks]
        (choice,), calls = reply["choices"], []
        for call in (call for delta in deltas for call in delta.tool_calls or ()):
            if call.index == len(calls):
                assert call.id
                calls.append([call.function.name, ""])
            calls[call.index][1] += call.function.arguments
        message = choice["message"]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        assert calls == [[function["name"], function["arguments"]] for function in functions]
        for key in ("content", "reasoning"):
            assert "".join(getattr(d, key, None) or "" for d in deltas) == (message.get(key) or "")
        assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
        return choice | {"warnings": reply.get("warnings", []), "deltas": deltas}

    def prompt(self, **fields):
        return self.client.ok("/chat_tokenize", self.body(**fields))["templated_text"]

    def refusal(self, **fields):
        response = self.client.post("/v1/chat/completions", json=self.body(**fields))
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


@pytest.fixture(scope="session")
def actor(lasting_server, tmp_path_factory):
    families = models.FAMILIES | QUIRKS

    @cache
    def get(name):
        folder = models.save(name, tmp_path_factory.mktemp(name), families)
        client = lasting_server(folder, backend="tests.tools.scripted:Scripted")
        return Actor(client, families[name])

    return get
