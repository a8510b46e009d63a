"""The named examples of `/docs`. Each is offered only where it works as it stands."""

from typing import Any

from ...service.info import Info, ServerInfo

Body = dict[str, Any]

_TRANSLATE = "translate English to German: "
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
}
_ONE_CALL: Body = {
    "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": _CITY}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


def sample_prompt(info: ServerInfo) -> str:
    if not (isinstance(info, Info) and info.features.seq2seq):
        return "The capital of France is"
    return "Good morning." if info.languages else f"{_TRANSLATE}Good morning."


def named_examples(info: Info) -> dict[str, dict[str, Body]]:
    """By route, OpenAPI's `examples` for its body."""
    text = sample_prompt(info)
    plain = {"A prompt": _body(text)}
    streamed = plain | {"Streaming": _body(text) | {"stream": True}}
    completion = {"prompt": text, "max_tokens": 16}
    chat = {"messages": _user("Name a river."), "max_tokens": 32}
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": _CITY}}
    bodies = {
        "/generate": plain | _generate_examples(info, text),
        "/generate_stream": {"Streaming, with each token's latency": _body(text, details=True)},
        "/": streamed,
        "/predict": streamed,
        "/invocations": streamed | {"As on /v1/completions": completion},
        "/v1/completions": {"A prompt": completion, "Streaming": completion | {"stream": True}},
        "/v1/chat/completions": {
            "A chat": chat,
            "Streaming": chat | {"stream": True},
            "A schema": chat | {"messages": _user("Name a city."), "response_format": schema},
            "Tools": {
                "messages": _user("What is the weather in Oslo?"),
                "max_tokens": 64,
                **_ONE_CALL,
            },
        },
    }
    return {
        path: {name: {"value": _with_languages(info, body)} for name, body in named.items()}
        for path, named in bodies.items()
    }


def _with_languages(info: Info, body: Body) -> Body:
    """A translator of many languages takes no text without them."""
    if not info.languages:
        return body

    def code(start: str) -> str:
        return next((each for each in info.languages if each.startswith(start)), info.languages[0])

    codes = {"src_lang": code("en"), "tgt_lang": code("de")}
    return body | ({"parameters": body["parameters"] | codes} if "inputs" in body else codes)


def _generate_examples(info: Info, text: str) -> dict[str, Body]:
    features, beams = info.features, min(4, info.max_beams)

    def said(words: str) -> Any:
        return _user(words) if features.chat else words

    if features.seq2seq:  # some have no braces, and so cannot write an object
        review = "sst2 sentence: The film was a delight."
        schema = _body(
            review, grammar={"type": "json", "value": {"enum": ["positive", "negative"]}}
        )
    else:
        schema = _body(said("Name a city."), 32, grammar={"type": "json", "value": _CITY})
    letter = "Dear Ada,\n\nThe parcel came today. Thank you for the tea."
    task: Body = {} if info.languages else {"prefix": _TRANSLATE}
    weather = _user("What is the weather in Oslo?")
    remembering: Body = {"memory_id": "ada", "details": True}
    offers = (
        ("A chat", features.chat, _body(_user("Name a river."), 32)),
        ("Timings", True, _body(text, details=True)),
        ("Beams", beams > 1, _body(text, num_beams=beams, num_return_sequences=beams)),
        ("A schema", True, schema),
        ("Tools", features.chat, _body(weather, 64, **_ONE_CALL)),
        ("A document", True, _body(said(letter), 32, split="sentences", **task)),
        ("Memory: tell", features.memory, _body(said("My cat is called Tom."), **remembering)),
        ("Memory: ask", features.memory, _body(said("What is my cat called?"), **remembering)),
        ("An adapter", info.adapters, _body(text, adapter_id=next(iter(info.adapters), None))),
    )
    return {name: body for name, offered, body in offers if offered}


def _body(inputs: Any, tokens: int = 16, **parameters: Any) -> Body:
    return {"inputs": inputs, "parameters": {"max_new_tokens": tokens, **parameters}}


def _user(text: str) -> list[Body]:
    return [{"role": "user", "content": text}]
