"""The arguments of the Python API, as settings and calls."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import StrictInt

from ..chat import Conversation
from ..errors import InvalidRequestError
from ..service.calls import Call
from ..service.inputs import GenerateBody, to_prompts
from ..service.parameters import LARGEST, Parameters
from ..settings import GivenSettings, Settings, read_settings
from ..validation import Items, Strict, check_json, validated

ModelArgument = str | os.PathLike[str] | Settings | None
Options = TypeVar("Options", bound=Strict)

# These keep a server's clients from crowding each other. A program's own calls just wait.
_UNLIMITED = dict.fromkeys(
    (
        "max_concurrent_requests",
        "max_client_batch_size",
        "max_request_rows",
        "max_reply_tokens",
        "max_document_characters",
        "max_memory_queue",
    ),
    LARGEST,
)


class _Ids(Strict):
    ids: Items[StrictInt]


class _Texts(Strict):
    texts: Items[str]
    query: str


def settings_from(model: ModelArgument, keywords: Mapping[str, Any]) -> Settings:
    """A setting that is None is absent, and any that takes a text takes a path."""
    if isinstance(model, Settings):
        if keywords:
            raise TypeError("give either a `Settings` or keywords, not both")
        return model
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in (("model_id", model), *keywords.items())
        if value is not None or name not in Settings.model_fields
    }
    return read_settings(GivenSettings, _UNLIMITED | given)


def parameters_from(keywords: Mapping[str, Any]) -> Parameters:
    """`details` is on unless it is turned off, so that every reply has its timings."""
    return validated(Parameters, check_json({"details": True, **keywords}))


def call_from(inputs: Any, parameters: Parameters, stream: bool = False) -> tuple[Call, bool]:
    """The call for any form of `inputs`, and whether that was a list of prompts."""
    body = validated(GenerateBody, {"inputs": check_json(_plain(inputs))})
    prompts, several = to_prompts(body.inputs)
    return Call(prompts, parameters, stream), several


def row_call(inputs: Any, parameters: Parameters) -> Call:
    """The call for one row of a dataset."""
    call, several = call_from(inputs, parameters)
    if several:
        raise InvalidRequestError("a row must be one prompt, not a list of prompts")
    return call


def text_from(prompt: Any) -> str | Conversation:
    """The one text or conversation that is to be tokenized."""
    if isinstance(prompt, str | Conversation):
        return check_json(prompt) if isinstance(prompt, str) else prompt
    call, several = call_from(prompt, Parameters())
    if several or not isinstance(call.prompts[0], Conversation):
        raise InvalidRequestError("`tokenize` takes one text or one conversation")
    return call.prompts[0]


def options_from(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    return validated(kind, check_json(keywords))


def texts_from(texts: Any, query: Any = "") -> list[str]:
    """One text or any iterable of them, as a list. A query is checked with them."""
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):  # it would give its keys
        raise InvalidRequestError.about("{texts} must be a text or a list of texts, not a table")
    several = isinstance(texts, Iterable) and not isinstance(texts, str | bytes)
    given = {"texts": [*_plain(texts)] if several else [texts], "query": query}
    return validated(_Texts, check_json(given)).texts


def ids_from(ids: Any) -> list[int]:
    return validated(_Ids, {"ids": _plain(ids)}).ids


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a tensor, an array or a series
        return value.tolist()
    listed = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return list(value) if listed else value
