"""The OpenAPI schema, fitted to what the running server can do, with examples that work on it."""

from copy import deepcopy
from typing import Any

from fastapi import FastAPI

from ...handler import Host
from ...protocols import PROTOCOLS
from ...service.info import Info, ServerInfo
from ...text.codes import closest
from ...translation.detection import can_detect
from ..middleware import needs_key

Schema = dict[str, Any]

_INTRODUCTION = (
    "This page lists what this server's model can do. To try it without writing JSON, "
    "open the **[playground](playground)**."
)
_LOADING = "The model is still loading, so this lists what any model can do. Reload it soon."
_CHAT_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "separate_reasoning"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)
_BEAM_FIELDS = (
    *("num_beams", "num_return_sequences", "use_beam_search"),
    *("length_penalty", "early_stopping"),
)
# From making a memory to erasing it, so that their examples work one after another.
_MEMORY_ROUTES = (
    "/memories/{memory_id}/episodes",
    "/memories",
    "/memories/{memory_id}/episodes/{episode}",
    "/memories/{memory_id}/state",
    "/memories/{memory_id}",
)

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


def fit_schema(app: FastAPI, host: Host) -> None:
    whole = app.openapi  # which FastAPI keeps, once it is made
    fitted: dict[bool, Schema] = {}

    def openapi() -> Schema:
        if (loaded := host.lifecycle.loaded) not in fitted:
            fitted[loaded] = schema = deepcopy(whole())
            schema["info"]["description"] = _INTRODUCTION if loaded else _LOADING
            _drop_fastapis_errors(schema)
            _prefill_parameters(schema)
            if host.settings.api_key:
                _ask_for_key(schema)
            if loaded and isinstance(info := host.info, Info):
                _fit_fields(schema["components"]["schemas"], info)
                if host.settings.api_key:  # the schema needs none, so it names no adapter
                    info = info.model_copy(update={"adapters": []})
                _fit_routes(schema["paths"], info)
        return fitted[loaded]

    app.openapi = openapi  # type: ignore[method-assign]


def _drop_fastapis_errors(schema: Schema) -> None:
    """Drop its own 422 body, which we never send."""
    for path in schema["paths"].values():
        for responses in (operation["responses"] for operation in path.values()):
            if responses.get("422", {}).get("description") == "Validation Error":
                del responses["422"]
    for name in ("HTTPValidationError", "ValidationError"):
        schema["components"]["schemas"].pop(name, None)


def _prefill_parameters(schema: Schema) -> None:
    """Swagger reads a parameter's own example, and not those of its schema."""
    for operation in (each for path in schema["paths"].values() for each in path.values()):
        for parameter in operation.get("parameters", ()):
            if examples := parameter["schema"].get("examples"):
                parameter["example"] = examples[0]


def _ask_for_key(schema: Schema) -> None:
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            if not needs_key(method.upper(), path):
                operation["security"] = []


def _fit_routes(paths: Schema, info: Info) -> None:
    memories = {path: paths.pop(path) for path in _MEMORY_ROUTES}
    for path, operations in memories.items() if info.features.memory else ():
        paths[path] = dict(sorted(operations.items(), key=lambda each: each[0] != "post"))
    if not info.features.recall:
        paths.pop("/memories/{memory_id}/episodes/{episode}", None)
    chats = [path for path, kind in PROTOCOLS.items() if kind.needs_chat]
    chats += [path for path in paths if path.startswith("/v1/responses/")]
    for path in () if info.features.chat else [*chats, "/chat_tokenize"]:
        del paths[path]
    translating = [path for path, kind in PROTOCOLS.items() if kind.needs_languages]
    for path in () if info.features.languages else [*translating, "/languages"]:
        del paths[path]
    if not can_detect():
        paths.pop("/detect", None)
    for path in [*paths]:
        generic = path in ("/invocations", "/tokenize", "/detokenize")
        task = PROTOCOLS[path].task if path in PROTOCOLS else "generate" if generic else None
        if task and not info.serves(task):
            del paths[path]
    for path, examples in named_examples(info).items():
        if path in paths:
            paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"] = examples


def _fit_fields(models: Schema, info: Info) -> None:
    """Mark the fields that would be refused. They stay, so that generated clients keep them."""
    features = info.features
    bodies = {"Parameters", *(kind.body_type.__name__ for kind in PROTOCOLS.values())}
    for offered, names in (
        (features.chat, _CHAT_FIELDS),
        (features.memory, ("use_memory", "update_rule", "memory_id")),
        (features.languages, ("src_lang", "tgt_lang")),
        (features.prefill_logprobs, ("decoder_input_details",)),
        (info.max_beams > 1, _BEAM_FIELDS),
        (info.max_best_of > 1, ("best_of",)),
        (info.adapters, ("adapter_id",)),
    ):
        for name in () if offered else names:
            for model in bodies:
                if field := models[model]["properties"].get(name):
                    field["description"] = f"Not on this server. {field['description']}"


def first_request(info: ServerInfo) -> tuple[str, Body]:
    """A route and a body with which to try MODEL_ID."""
    if isinstance(info, Info) and not info.serves("generate"):
        path, kind = next(x for x in PROTOCOLS.items() if x[1].task == info.models[0].task)
        return path, kind.body_type.model_json_schema()["examples"][0]
    return "/generate", _body(sample_prompt(info), 20)


def sample_prompt(info: ServerInfo) -> str:
    if not (isinstance(info, Info) and info.features.seq2seq):
        return "The capital of France is"
    return "Good morning." if info.features.translator else f"{_TRANSLATE}Good morning."


def named_examples(info: Info) -> dict[str, dict[str, Body]]:
    """By route, OpenAPI's `examples` for its body."""
    text = sample_prompt(info)
    plain = {"A prompt": _body(text)}
    streamed = plain | {"Streaming": _body(text) | {"stream": True}}
    completion = {"prompt": text, "max_tokens": 16}
    chat = {"messages": _user("Name a river."), "max_tokens": 32}
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": _CITY}}
    city = {"format": {"type": "json_schema", "schema": _CITY}}
    bodies: dict[str, dict[str, Body]] = {
        "/generate": plain | _generate_examples(info, text),
        "/generate_stream": {"Streaming, with each token's latency": _body(text, details=True)},
        "/": streamed,
        "/predict": streamed,
        "/invocations": streamed | {"As on /v1/completions": completion},
        "/tokenize": {"A text": {"inputs": text}},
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
        "/v1/messages": {
            "A chat": chat | {"system": "Be brief."},
            "Streaming": chat | {"stream": True},
            "A schema": chat | {"messages": _user("Name a city."), "output_config": city},
            "Tools": {
                "messages": _user("What is the weather in Oslo?"),
                "max_tokens": 64,
                "tools": [{"name": "get_weather", "input_schema": _CITY}],
                "tool_choice": {"type": "tool", "name": "get_weather"},
            },
        },
    }
    examples = {
        path: {name: {"value": _with_languages(info, body)} for name, body in named.items()}
        for path, named in bodies.items()
    }
    if info.languages:
        pair = dict(zip(("source", "target"), _sample_pair(info), strict=True))
        examples["/translate"] = {"A text": {"value": {"q": "Good morning.", **pair}}}
    return examples


def _with_languages(info: Info, body: Body) -> Body:
    """A translator of many languages takes no text without them."""
    if not (info.features.translator and info.languages):
        return body
    source, target = _sample_pair(info)
    codes = {"src_lang": source, "tgt_lang": target}
    if "inputs" not in body:
        return body | codes
    return body | {"parameters": body.get("parameters", {}) | codes}


def _sample_pair(info: Info) -> tuple[str, str]:
    sources, targets = info.source_languages, info.languages
    return closest("en", sources) or sources[0], closest("de", targets) or targets[0]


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
    task: Body = {} if features.translator else {"prefix": _TRANSLATE}
    weather = _user("What is the weather in Oslo?")
    remembering: Body = {"memory_id": "ada", "details": True}
    offers = (
        ("A chat", features.chat, _body(_user("Name a river."), 32)),
        ("Timings", True, _body(text, details=True)),
        ("Beams", beams > 1, _body(text, num_beams=beams, num_return_sequences=beams)),
        ("A schema", not features.translator, schema),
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
