"""Default parameters: the operator's, the backend's and the checkpoint's, and their merging."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from ..contracts import Sampling
from ..errors import InvalidRequestError, StartupError
from ..validation import validated
from .parameters import Parameters

Layer = Mapping[str, Any]  # parameters from one source

# The temperature and the filters, each with the value at which it changes nothing.
NEUTRAL_SAMPLING = {field.name: field.default for field in fields(Sampling) if field.name != "seed"}
# For a checkpoint that states no sampling. At 1, a small model misses facts that its prompt gives.
UNSTATED_TEMPERATURE = 0.2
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
    "min_length",
    "forced_bos_token_id",
    "stop_strings",
)
_UNHEEDED = {
    **dict.fromkeys(("num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "top_h"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "force_words_ids")),
    **dict.fromkeys(
        ("penalty_alpha", "forced_decoder_ids", "watermarking_config", "token_healing")
    ),
}
# Parameters that say the same thing, so that a source that gives one overrides the others too.
_RIVALS = (
    {"max_new_tokens", "max_length"},
    {"min_new_tokens", "min_length"},
    {"forced_bos_token", "tgt_lang"},
    {"continue_final_message", "add_generation_prompt"},
)


def checked_layer(values: Layer, origin: str) -> Layer:
    try:
        return validated(Parameters, values).given()
    except InvalidRequestError as error:
        raise StartupError(f"{origin}: {error}") from error


def checkpoint_layer(generation: Layer) -> Layer:
    # transformers ignores the temperature and the filters unless the checkpoint samples.
    ignored = () if generation.get("do_sample") else NEUTRAL_SAMPLING
    values = {
        name: generation.get(name) for name in _SHARED_WITH_CHECKPOINTS if name not in ignored
    }
    return checked_layer(values, "the checkpoint's generation config")


def sampling_layer(generation: Layer) -> Layer:
    """How a causal model decodes on OpenAI's routes, which sample unless something says not to."""
    if generation.get("do_sample") is False:
        return {"do_sample": False}
    stated: Layer = {}
    # As on vLLM, they hold without `do_sample`. transformers then leaves wrong ones unchecked.
    with suppress(InvalidRequestError):
        stated = validated(
            Parameters, {key: generation.get(key) for key in NEUTRAL_SAMPLING}
        ).given()
    return {"do_sample": True, **(stated or {"temperature": UNSTATED_TEMPERATURE})}


def unheeded(generation: Layer) -> list[str]:
    """The keys of a generation config that would change transformers' output, and not ours."""
    return [name for name, off in _UNHEEDED.items() if (generation.get(name) or off) != off]


def raised_for(generation: Layer, defaults: Layer) -> Layer:
    """A seq2seq backend's defaults, with the output limit raised to the checkpoint's own."""
    # `max_length` counts the token that starts the decoder.
    own = generation.get("max_new_tokens") or (generation.get("max_length") or 1) - 1
    return {**defaults, "max_new_tokens": max(own, defaults.get("max_new_tokens") or own) or None}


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
        merged = overridden(merged, layer)
    if own.grammar or (own.tools and own.tool_choice != "none"):
        # valid JSON repeats itself, and ends when it is whole
        for name in ("no_repeat_ngram_size", "min_new_tokens", "min_length"):
            merged.pop(name, None)
    merged = overridden(merged, given)
    merged["do_sample"], merged["num_beams"] = _method([given, *defaults])
    if merged["do_sample"] and merged.get("temperature") == 0:  # a default that was overruled
        del merged["temperature"]
    return Parameters.model_construct(**merged)


def overridden(lower: Layer, upper: Layer) -> dict[str, Any]:
    beaten = {name for rivals in _RIVALS if rivals & upper.keys() for name in rivals}
    merged = {name: value for name, value in lower.items() if name not in beaten} | dict(upper)
    if (name := "chat_template_kwargs") in lower and name in upper:
        merged[name] = lower[name] | upper[name]
    return merged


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
