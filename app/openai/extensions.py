"""The fields that other servers add to OpenAI's. Each is obeyed, refused or warned about."""

import re
from typing import Any

from ..errors import InvalidRequestError
from ..service.parameters import GrammarSpec
from .schema import Options, ResponseFormat, StructuredOutputs

# These change the output on vLLM, llama.cpp or OpenAI. Each has the value at which it does not.
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("grammar", "guided_grammar", "structural_tag", "guided_whitespace_pattern")),
    **dict.fromkeys(("prompt_logprobs", "allowed_token_ids", "logits_processors", "chat_template")),
    **dict.fromkeys(("lora", "lora_request", "adapter_id")),
    **dict.fromkeys(("audio", "web_search_options", "n_predict")),
    "function_call": "none",
    **dict.fromkeys(("echo", "add_special_tokens", "return_tokens_as_token_ids"), False),
    **dict.fromkeys(
        ("mirostat", "dry_multiplier", "xtc_probability", "top_a", "dynatemp_range"), 0
    ),
    **dict.fromkeys(("repeat_penalty", "tfs_z", "best_of", "num_beams"), 1),
    "modalities": ["text"],
}
# These change nothing in a reply, wherever they are sent.
_HARMLESS = frozenset(
    (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
        *("request_id", "priority", "guided_decoding_backend"),
    )
)


def check_unknown_keys(body: Options) -> list[str]:
    """Refuse the unknown keys that are known to change outputs, and warn of any others."""
    extra = body.model_extra or {}
    for name, off in _REFUSED.items():
        if extra.get(name) not in (None, off, "", [], {}):
            raise InvalidRequestError.about("{field} is not supported on this route", name)
    unknown = [
        name[:64]
        for name, value in extra.items()
        if value is not None and name not in _HARMLESS and name not in _REFUSED
    ]
    return [f"The field {name!r} is unknown, and was ignored." for name in unknown[:5]]


def grammar_of(body: Options) -> tuple[str, GrammarSpec | None]:
    """The one constraint that a body has, under any name, and that name."""
    vllm = body.structured_outputs or StructuredOutputs.model_construct()
    given = {
        "response_format": _from_format(body.response_format),
        "structured_outputs.json": _json(vllm.json_),
        "structured_outputs.json_object": _json({"type": "object"} if vllm.json_object else None),
        "structured_outputs.regex": _regex(vllm.regex),
        "structured_outputs.choice": _choice(vllm.choice),
        "guided_json": _json(body.guided_json),
        "guided_regex": _regex(body.guided_regex),
        "guided_choice": _choice(body.guided_choice),
        "json_schema": _json(body.json_schema),
    }
    (name, spec), *others = [each for each in given.items() if each[1]] or [
        ("response_format", None)
    ]
    if others:
        raise InvalidRequestError.about(
            "{field} cannot be combined with `{other}`", name, other=others[0][0]
        )
    return name, spec


def _from_format(wanted: ResponseFormat | None) -> GrammarSpec | None:
    if wanted is None or wanted.type == "text":
        return None
    # llama.cpp has the schema beside the type.
    places = (wanted.value, wanted.json_schema, (wanted.model_extra or {}).get("schema"))
    value = next((each for each in places if isinstance(each, str | dict)), None)
    if value is None and wanted.type not in ("json_object", "json"):
        raise InvalidRequestError.about(
            "{response_format} of type {kind} lacks its schema", kind=wanted.type
        )
    return GrammarSpec(type=wanted.type, value={"type": "object"} if value is None else value)


def _json(schema: str | dict[str, Any] | None) -> GrammarSpec | None:
    return None if schema is None else GrammarSpec(type="json", value=schema)


def _regex(pattern: str | None) -> GrammarSpec | None:
    return None if pattern is None else GrammarSpec(type="regex", value=pattern)


def _choice(texts: list[str] | None) -> GrammarSpec | None:
    return _regex(
        "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", t) for t in texts) if texts else None
    )
