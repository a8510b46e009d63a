"""The refusal of parameters that are over a limit, clash, or are beyond the backend."""

from ...errors import InvalidRequestError
from ...validation import at_most
from ..calls import Call
from ..model import Model
from ..parameters import Parameters


def check_call(model: Model, call: Call, merged: Parameters) -> None:
    beams = merged.num_beams or 1
    returned, best_of = merged.num_return_sequences or 1, merged.best_of or 1
    _check_support(model, merged)
    _check_adapter(model, merged.adapter_id)
    _check_sizes(model, merged, len(call.prompts), max(beams, returned, best_of))
    if best_of > 1:
        if not merged.do_sample:
            raise InvalidRequestError.about("{best_of} above 1 needs sampling; set {do_sample}")
        at_most("num_return_sequences", returned, best_of, "best_of")
    elif beams > 1 or not (merged.do_sample or call.dialect.greedy_copies):
        at_most("num_return_sequences", returned, beams, "num_beams", "without sampling, {field}")
    if call.stream:
        _check_streamable(call, merged)
    if merged.in_parts:
        check_splittable(merged)


def _check_sizes(model: Model, merged: Parameters, prompts: int, width: int) -> None:
    for field, what, value, setting in (
        ("inputs", "the number of prompts", prompts, "max_client_batch_size"),
        ("num_beams", "{field}", merged.num_beams, "max_beams"),
        ("num_return_sequences", "{field}", merged.num_return_sequences, "max_beams"),
        ("best_of", "{field}", merged.best_of, "max_best_of"),
        ("stop", "the number of {field} strings", len(merged.stop or ()), "max_stop_sequences"),
        ("top_n_tokens", "{field}", merged.top_n_tokens, "max_top_n_tokens"),
        ("inputs", "prompts times beams or sequences", prompts * width, "max_request_rows"),
    ):
        at_most(field, value, getattr(model.settings, setting), setting.upper(), what)
    limits = model.backend.limits
    at_most("num_beams", width, limits.rows, "MAX_BATCH_SIZE", "{field} or the number of sequences")
    at_most("truncate", merged.truncate, limits.input_tokens, "MAX_INPUT_TOKENS")


def _check_streamable(call: Call, merged: Parameters) -> None:
    several = (merged.num_return_sequences or 1) > 1
    samples = several and merged.do_sample and call.dialect.unstreamable == "samples"
    beams = several and merged.num_beams != 1 and call.dialect.unstreamable == "beams"
    prefill = merged.decoder_input_details and not call.dialect.streams_prefill
    for refused, message in (
        (samples, "{num_return_sequences} above 1 cannot be streamed when sampling"),
        (beams, "{num_return_sequences} above 1 cannot be streamed with beam search"),
        ((merged.best_of or 1) > 1, "{best_of} above 1 cannot be streamed"),
        (prefill, "{decoder_input_details} cannot be streamed"),
    ):
        if refused:
            raise InvalidRequestError.about(message)


def unsplittable(merged: Parameters) -> str | None:
    """The first parameter that needs its prompt to run whole."""
    whole = {
        "num_return_sequences": (merged.num_return_sequences or 1) > 1,
        "best_of": (merged.best_of or 1) > 1,
        "decoder_input_details": merged.decoder_input_details,
        "tools": merged.tools,
        "memory_id": merged.memory_id,
    }
    return next((field for field, needs in whole.items() if needs), None)


def check_splittable(merged: Parameters) -> None:
    if field := unsplittable(merged):
        if merged.format or merged.glossary:
            raise InvalidRequestError.about(
                "{field} cannot be combined with {format} or {glossary}", field
            )
        advice = (
            ", which a translation of several sentences has by default; send one sentence at a "
            'time, or set {split} to "none"'
        )
        raise InvalidRequestError.about(
            "{field} cannot be combined with {split}" + ("" if merged.split else advice), field
        )


def _check_adapter(model: Model, asked: str | None) -> None:
    if asked is not None and asked not in (known := model.settings.lora_adapters):
        raise InvalidRequestError.about(
            "{adapter_id} must be one of LORA_ADAPTERS ({known}), got {asked!r}",
            known=", ".join(known) or "there are none",
            asked=asked,
        )


def _check_support(model: Model, merged: Parameters) -> None:
    if merged.watermark:
        raise InvalidRequestError.about("{watermark} is not supported; leave it out")
    limits, forgetful = model.backend.limits, model.backend.memory is None
    for field, refused in (
        ("num_beams", (merged.num_beams or 1) > 1 and limits.beams == 1),
        ("num_return_sequences", (merged.num_return_sequences or 1) > 1 and limits.beams == 1),
        ("best_of", (merged.best_of or 1) > 1 and limits.beams == 1),
        ("decoder_input_details", merged.decoder_input_details and not limits.prompt_logprobs),
        ("use_memory", forgetful and merged.use_memory),
        ("update_rule", forgetful and merged.update_rule not in (None, "none")),
        ("memory_id", forgetful and merged.memory_id is not None),
    ):
        if refused:
            raise InvalidRequestError.about(
                "{field} is not supported by the {name} backend", field, name=model.backend_name
            )
