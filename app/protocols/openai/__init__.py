"""OpenAI's chats and text completions, with the fields that other servers add to them.

Each of those fields is obeyed, refused or warned about.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ...chat import ChatParameters
from ...errors import InvalidRequestError, NotFoundError
from ...llm import AsyncLLM
from ...service.calls import Call, Dialect
from ...service.defaults import NEUTRAL_SAMPLING
from ...service.inputs import conversation, to_prompts
from ...service.parameters import CommonParameters, GrammarSpec, Parameters
from ...service.replies import Reply, Update
from ...validation import Lenient, validated
from ..base import Caller, Failure, Operation, Protocol
from .schema import (
    ChatBody,
    CompletionBody,
    CompletionReply,
    OpenAIError,
    OpenAIErrorBody,
    Options,
    ResponseFormat,
    StructuredOutputs,
)
from .writer import CompletionWriter

# By field: the value that asks for nothing, and what to say of any other.
Refusals = Mapping[str, tuple[Any, str]]

_ANY_MODEL = ("", "tgi", "dummy", "default", "tokenmill")
_FIELD_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "truncate": "truncate_prompt_tokens",
    "num_beams": "n",
    "num_return_sequences": "n",
    "decoder_input_details": "echo",
}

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


def adapter_named(asked: str | None, llm: AsyncLLM) -> str | None:
    """The adapter that a body's `model` names, or None if it names the model itself."""
    model, adapters = llm.model, llm.settings.lora_adapters
    if asked in adapters:
        return asked
    require_name(asked, model.served_names, model.name, adapters)
    return None


def names_model(asked: str | None, served: Sequence[str], checkpoint: str) -> bool:
    names = (*_ANY_MODEL, *served, checkpoint, checkpoint.rstrip("/").rpartition("/")[2])
    return not asked or asked in names or "://" in asked


def require_name(
    asked: str | None, served: Sequence[str], checkpoint: str, others: Iterable[str] = ()
) -> None:
    if asked and not names_model(asked, served, checkpoint):
        raise NotFoundError.about(
            "{model} must be {served} or absent, got {asked!r}",
            served=", ".join(map(repr, [served[0], *others])),
            asked=asked[:100],
        )


class OpenAIOperation(Operation):
    """An operation with OpenAI's errors."""

    tag, error_type = "openai", OpenAIErrorBody
    statuses = {422: 400, 424: 500}  # noqa: RUF012

    @classmethod
    def error(cls, failure: Failure) -> OpenAIErrorBody:
        status = cls.status(failure.status)
        family = "server" if status >= 500 else "rate_limit" if status == 429 else "invalid_request"
        code = "context_length_exceeded" if failure.prompt_too_long else failure.kind
        return OpenAIErrorBody(
            error=OpenAIError(
                message=failure.message, type=f"{family}_error", param=failure.field, code=code
            )
        )


class _Completing(OpenAIOperation, Protocol):
    """What chats and text completions have in common."""

    reply_type = CompletionReply

    def _begin(self, body: ChatBody | CompletionBody, llm: AsyncLLM, call: Call) -> None:
        self.call, name = call, call.parameters.adapter_id or llm.model.served_names[0]
        self._writer = CompletionWriter(body, call, name, llm.model.tokenizer)
        self.field_names = _FIELD_NAMES | {
            "inputs": "messages" if isinstance(body, ChatBody) else "prompt",
            "top_n_tokens": "top_logprobs" if isinstance(body, ChatBody) else "logprobs",
            "grammar": grammar_of(body)[0],
            "banned_strings": "bad_words" if body.bad_words else "banned_strings",
        }

    def reply(self, replies: Sequence[Reply]) -> CompletionReply:
        return self._writer.whole(replies)

    def events(self, update: Update) -> bytes:
        return b"".join(self._writer.chunks(update))

    def last_events(self) -> bytes:
        return self._writer.ending()


class Chat(_Completing):
    """Answer a conversation, through the model's chat template."""

    name, body_type, needs_chat = "chat", ChatBody, True

    def __init__(self, body: ChatBody, llm: AsyncLLM, caller: Caller) -> None:
        self._begin(body, llm, chat_call(body, adapter_named(body.model, llm)))


class Completions(_Completing):
    """Continue a text; for a seq2seq model, translate or summarize it."""

    name, body_type = "completions", CompletionBody

    def __init__(self, body: CompletionBody, llm: AsyncLLM, caller: Caller) -> None:
        call = _completion_call(body, adapter_named(body.model, llm))
        if call.parameters.decoder_input_details and llm.model.backend.limits.encoder:
            raise InvalidRequestError.about(
                "{echo} with {logprobs} is not supported by a seq2seq model"
            )
        self._begin(body, llm, call)


def as_chat(
    body: Lenient,
    values: dict[str, Any],
    refused: Refusals,
    harmless: Collection[str],
    nested: Iterable[str],
) -> ChatBody:
    """The chat that another protocol's body stands for, with the unknown keys to warn of."""
    extra = {name: value for name, value in (body.model_extra or {}).items() if value is not None}
    for name, (off, advice) in refused.items():
        if extra.pop(name, off) not in (off, "", []):
            raise InvalidRequestError.about(f"{{field}} is not supported; {advice}", name)
    unknown = {name: value for name, value in extra.items() if name not in harmless}
    if chats_own := sorted(unknown.keys() & ChatBody.model_fields.keys()):
        raise InvalidRequestError.about("{field} is not supported on this route", chats_own[0])
    for name in nested:
        if inner := getattr(body, name):
            unknown |= {f"{name}.{key}": value for key, value in inner.model_extra.items()}
    return validated(ChatBody, unknown | values)


def chat_call(body: ChatBody, adapter: str | None = None) -> Call:
    if body.functions:
        raise InvalidRequestError.about("{functions} is not supported; send {tools}")
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError.about("{top_logprobs} needs {logprobs} to be true")
    limit = body.max_completion_tokens or body.max_tokens
    variables = {"reasoning_effort": body.reasoning_effort, "documents": body.documents}
    variables = {name: value for name, value in variables.items() if value}
    values = {name: getattr(body, name) for name in ChatParameters.model_fields} | {
        "adapter_id": adapter,
        "details": body.logprobs,
        "top_n_tokens": body.top_logprobs,
        "chat_template_kwargs": variables | (body.chat_template_kwargs or {}),
    }
    parameters, dialect = _parameters(body, limit, values), _dialect(body, None, True)
    prompts = [conversation(body.messages)]
    return Call(prompts, parameters, bool(body.stream), dialect, user=_user(body))


def _completion_call(body: CompletionBody, adapter: str | None) -> Call:
    _refuse("suffix", body.suffix)
    _refuse("prompt_embeds", body.prompt_embeds)
    scored = body.logprobs is not None
    values = {
        "adapter_id": adapter,
        "details": scored,
        "top_n_tokens": body.logprobs,
        "decoder_input_details": scored and body.echo,
        "return_full_text": bool(body.echo),
        "best_of": body.best_of,
    }
    # Scoring a prompt takes a step anyway, whose token is then dropped.
    limit = 1 if body.echo and body.max_tokens == 0 else body.max_tokens
    dialect = _dialect(body, 16, body.add_special_tokens is not False)
    prompts, _ = to_prompts(body.prompt)
    parameters = _parameters(body, limit, values)
    return Call(prompts, parameters, bool(body.stream), dialect, user=_user(body))


def _user(body: Options) -> str:
    extra = body.model_extra or {}
    named = (extra.get(name) for name in ("user", "safety_identifier"))
    return next((str(each) for each in named if each is not None and each != ""), "")


def _refuse(field: str, given: object) -> None:
    if given:
        raise InvalidRequestError.about("{field} is not supported", field)


def _dialect(body: Options, max_tokens: int | None, add_special_tokens: bool) -> Dialect:
    return Dialect(
        defaults={"separate_reasoning": True, "max_new_tokens": max_tokens},
        logprobs="raw",
        keeps_stop_string=bool(body.include_stop_str_in_output),
        add_special_tokens=add_special_tokens,
        extra_end_tokens=body.stop_token_ids or (),
        greedy_copies=True,
        unstreamable="beams",
        streams_prefill=True,
        warnings=check_unknown_keys(body),
    )


def _parameters(body: Options, limit: int | None, own: dict[str, Any]) -> Parameters:
    if limit == 0:
        unless = ", except with {echo}" * isinstance(body, CompletionBody)
        raise InvalidRequestError.about(f"{{max_tokens}} must be at least 1{unless}, got 0")
    if body.stream_options and not body.stream:
        raise InvalidRequestError.about("{stream_options} needs {stream} to be true")
    values = {name: getattr(body, name) for name in CommonParameters.model_fields} | own
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    values |= {
        "max_new_tokens": limit,
        "min_new_tokens": body.min_tokens,
        "truncate": body.truncate_prompt_tokens,
        "num_return_sequences": body.n if body.n != 1 else None,
        "stop": stops and [stop for stop in stops if stop],
        "seed": body.seed and body.seed % 2**64,
        "top_k": body.top_k and max(body.top_k, 0),
        "top_p": body.top_p if body.top_p != 0 else 1e-9,
        "do_sample": True if body.temperature or (own.get("best_of") or 1) > 1 else None,
        "grammar": grammar_of(body)[1],
        "banned_strings": [*(body.bad_words or ()), *(body.banned_strings or ())] or None,
    }
    if body.use_beam_search:
        if body.stream and (body.n or 1) > 1:
            raise InvalidRequestError.about("{use_beam_search} cannot be streamed")
        values |= dict.fromkeys(NEUTRAL_SAMPLING) | {"do_sample": False, "num_beams": body.n or 1}
    return Parameters.model_construct(**values)


def check_unknown_keys(body: Options) -> list[str]:
    """Refuse the unknown keys that are known to change outputs, and warn of any others."""
    extra = body.model_extra or {}
    for name, off in _REFUSED.items():
        if extra.get(name) not in (None, off, "", [], {}):
            error = InvalidRequestError.about("{field} is not supported on this route", name)
            raise (
                error.advising("send {use_beam_search} with {n}") if name == "num_beams" else error
            )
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
            "{response_format} of type {kind} lacks its `{key}`",
            kind=wanted.type,
            key="json_schema" if wanted.type == "json_schema" else "value",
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
