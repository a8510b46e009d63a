"""The arguments of the Python API, as settings and calls."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InvalidRequestError
from ..service.calls import Call
from ..service.inputs import GenerateBody, to_prompts
from ..service.parameters import LARGEST, Parameters
from ..service.replies import DIALECT
from ..settings import GivenSettings, Settings, read_settings
from ..validation import check_json, validated

ModelArgument = str | os.PathLike[str] | Settings | None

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


def settings_from(model: ModelArgument, keywords: Mapping[str, Any]) -> Settings:
    if not isinstance(model, Settings):
        return read_settings(
            GivenSettings, {**_UNLIMITED, "model_id": model and os.fspath(model), **keywords}
        )
    if keywords:
        raise TypeError("give either a `Settings` or keywords, not both")
    return model


def parameters_from(keywords: Mapping[str, Any]) -> Parameters:
    """`details` is on unless it is turned off, so that every reply has its timings."""
    return validated(Parameters, check_json({"details": True, **keywords}))


def call_from(inputs: Any, parameters: Parameters, stream: bool = False) -> tuple[Call, bool]:
    """The call for any form of `inputs`, and whether that was a list of prompts."""
    if hasattr(inputs, "tolist"):  # a tensor, an array or a series
        inputs = inputs.tolist()
    elif isinstance(inputs, Sequence) and not isinstance(inputs, str | bytes):
        inputs = list(inputs)
    prompts, several = to_prompts(validated(GenerateBody, {"inputs": check_json(inputs)}).inputs)
    return Call(prompts, parameters, stream, DIALECT), several


def check_rows(rows: object) -> None:
    if isinstance(rows, str | Mapping):
        raise InvalidRequestError(f"`map` takes an iterable of prompts, got {type(rows).__name__}")
