"""Default parameters: the operator's, the backend's and the checkpoint's, and their merging."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ..contracts import Sampling
from ..errors import InvalidRequestError, StartupError
from ..validation import validated
from .parameters import Parameters

Layer = Mapping[str, Any]  # parameters from one source

# The temperature and the filters, each with the value at which it changes nothing.
NEUTRAL_SAMPLING = {field.name: field.default for field in fields(Sampling) if field.name != "seed"}
_SHARED_WITH_CHECKPOINTS = (
    *NEUTRAL_SAMPLING,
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
        return validated(Parameters, values).given()
    except InvalidRequestError as error:
        raise StartupError(f"{origin}: {error}") from error


def checkpoint_layer(generation: Layer) -> Layer:
    values = {name: generation.get(name) for name in _SHARED_WITH_CHECKPOINTS}
    values["forced_bos_token"] = generation.get("forced_bos_token_id")
    layer = dict(checked_layer(values, "the checkpoint's generation config"))
    if not layer.get("do_sample"):  # transformers ignores these unless the checkpoint samples
        layer = {name: value for name, value in layer.items() if name not in NEUTRAL_SAMPLING}
    return layer


def _samples(layer: Layer) -> bool | None:
    """Whether a layer asks for sampling, or None if it does not say. A filter implies it."""
    if layer.get("temperature") == 0:
        return False
    if any(layer.get(name, neutral) != neutral for name, neutral in NEUTRAL_SAMPLING.items()):
        return True
    return layer.get("do_sample")


def merge(own: Parameters, defaults: Sequence[Layer]) -> Parameters:
    """Fill in `own` from `defaults`, the first of which wins. Settles `do_sample`, `num_beams`."""
    given = own.given()
    if _samples(given) and given.get("num_beams", 1) > 1:
        raise InvalidRequestError.about(
            "{num_beams} above 1 cannot be combined with sampling; drop it, or drop {sampling}",
            sampling=", ".join(f"`{name}`" for name in ("do_sample", *NEUTRAL_SAMPLING)),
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
    """Whether to sample, and how many beams. The first layer that chooses a method decides."""
    beams_allowed = True
    for layer in layers:
        beams = layer.get("num_beams")
        if beams_allowed and beams and beams > 1:
            return False, beams
        beams_allowed = beams_allowed and beams is None
        if (samples := _samples(layer)) is not None:
            return samples, 1
    return False, 1
