"""OpenAI's request bodies as the service's calls."""

from typing import Any

from ..api import AsyncLLM
from ..errors import InvalidRequestError, NotFoundError
from ..service.calls import Call, Dialect
from ..service.defaults import NEUTRAL_SAMPLING
from ..service.inputs import conversation, to_prompts
from ..service.parameters import CommonParameters, Parameters
from ..service.tools import ChatParameters
from .extensions import check_unknown_keys, grammar_of
from .schema import ChatBody, CompletionBody, Options

_ANY_MODEL = ("", "tgi", "dummy", "default", "tokenmill")
_FIELD_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "truncate": "truncate_prompt_tokens",
    "num_beams": "n",
    "num_return_sequences": "n",
    "decoder_input_details": "echo",
}


def adapter_named(asked: str | None, llm: AsyncLLM) -> str | None:
    """The adapter that a body's `model` names, or None if it names the model itself."""
    adapters, served, checkpoint = llm.info.adapters, llm.model.served_names, llm.model.name
    if asked in adapters:
        return asked
    names = (*_ANY_MODEL, *served, checkpoint, checkpoint.rstrip("/").rpartition("/")[2])
    if asked and asked not in names and "://" not in asked:
        raise NotFoundError.about(
            "{model} must be {served} or absent, got {asked!r}",
            served=", ".join(map(repr, [served[0], *adapters])),
            asked=asked[:100],
        )
    return None


def field_names(body: ChatBody | CompletionBody) -> dict[str, str]:
    """This body's names for the fields that errors speak of."""
    chat = isinstance(body, ChatBody)
    return _FIELD_NAMES | {
        "inputs": "messages" if chat else "prompt",
        "top_n_tokens": "top_logprobs" if chat else "logprobs",
        "grammar": grammar_of(body)[0],
        "banned_strings": "bad_words" if body.bad_words else "banned_strings",
    }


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
    return Call([conversation(body.messages)], parameters, bool(body.stream), dialect)


def completion_call(body: CompletionBody, adapter: str | None = None) -> Call:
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
    return Call(prompts, _parameters(body, limit, values), bool(body.stream), dialect)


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
        raise InvalidRequestError.about(
            "{max_tokens} must be at least 1, except with {echo}, got 0"
        )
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
