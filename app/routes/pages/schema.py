"""The OpenAPI schema, fitted to what the running server can do."""

from copy import deepcopy
from typing import Any

from fastapi import FastAPI

from ...api import Host
from ...service.info import Info
from ..middleware.access import needs_key
from .examples import named_examples

Schema = dict[str, Any]

_INTRODUCTION = (
    "This page lists what this server's model can do. To try it without writing JSON, "
    "open the **[playground](playground)**."
)
_LOADING = "The model is still loading, so this lists what any model can do. Reload it soon."
_CHAT_ROUTES = ("/v1/chat/completions", "/v1/responses", "/chat_tokenize")
_CHAT_FIELDS = (
    *("tools", "tool_choice", "parallel_tool_calls", "separate_reasoning"),
    *("chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
)
_BEAM_FIELDS = (
    *("num_beams", "num_return_sequences", "use_beam_search"),
    *("length_penalty", "early_stopping"),
)
_REQUESTS = ("Parameters", "ChatBody", "CompletionBody", "ResponseBody")
# From making a memory to erasing it, so that their examples work one after another.
_MEMORY_ROUTES = (
    "/memories/{memory_id}/episodes",
    "/memories",
    "/memories/{memory_id}/episodes/{episode}",
    "/memories/{memory_id}/state",
    "/memories/{memory_id}",
)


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
    for path in () if info.features.chat else _CHAT_ROUTES:
        del paths[path]
    for path, examples in named_examples(info).items():
        if path in paths:
            paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"] = examples


def _fit_fields(models: Schema, info: Info) -> None:
    """Mark the fields that would be refused. They stay, so that generated clients keep them."""
    features = info.features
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
            for model in _REQUESTS:
                if field := models[model]["properties"].get(name):
                    field["description"] = f"Not on this server. {field['description']}"
