"""Fills in a request's parameters from the operator's, the backend's and the checkpoint's."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from ..errors import InvalidRequestError, StartupError
from .parameters import Parameters, describe

Layer = Mapping[str, Any]

_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}
_SHARED_WITH_CHECKPOINTS = (
    *_NEUTRAL,
    "do_sample",
    "max_new_tokens",
    "min_new_tokens",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
)


def checked_layer(values: Layer, origin: str) -> Layer:
    try:
        return Parameters.model_validate(values).given()
    except ValidationError as error:
        raise StartupError(f"{origin}: {describe(error.errors())}") from error


def checkpoint_layer(generation: Layer) -> Layer:
    values = {name: generation.get(name) for name in _SHARED_WITH_CHECKPOINTS}
    values["forced_bos_token"] = generation.get("forced_bos_token_id")
    layer = dict(checked_layer(values, "the checkpoint's generation config"))
    if not layer.get("do_sample"):  # transformers ignores these unless the checkpoint samples
        layer = {name: value for name, value in layer.items() if name not in _NEUTRAL}
    return layer


def _samples(layer: Layer) -> bool | None:
    """TGI's rule: any sampling value implies sampling. None if the layer has no opinion."""
    if layer.get("temperature") == 0:
        return False
    if any(layer.get(name, neutral) != neutral for name, neutral in _NEUTRAL.items()):
        return True
    return layer.get("do_sample")


def merge(own: Parameters, defaults: Sequence[Layer]) -> Parameters:
    """`defaults` are in order of precedence. The result has `do_sample` and `num_beams` settled."""
    given = own.given()
    if _samples(given) and given.get("num_beams", 1) > 1:
        raise InvalidRequestError(
            "`num_beams` above 1 cannot be combined with sampling; drop `num_beams`, or drop "
            "`do_sample`, `temperature`, `top_k`, `top_p`, `min_p` and `typical_p`"
        )
    merged: dict[str, Any] = {}
    for layer in reversed(defaults):
        merged |= layer
    if own.grammar:  # valid JSON repeats itself
        merged.pop("no_repeat_ngram_size", None)
    merged |= given
    merged["do_sample"], merged["num_beams"] = _method([given, *defaults])
    if merged["do_sample"] and merged.get("temperature") == 0:  # a default that was overruled
        del merged["temperature"]
    return Parameters.model_construct(**merged)


def _method(layers: Sequence[Layer]) -> tuple[bool, int]:
    """The first layer that chooses between greedy, sampled and beam search decides."""
    beams_allowed = True
    for layer in layers:
        beams = layer.get("num_beams")
        if beams_allowed and beams and beams > 1:
            return False, beams
        beams_allowed = beams_allowed and beams is None
        if (samples := _samples(layer)) is not None:
            return samples, 1
    return False, 1
