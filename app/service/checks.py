"""Refuses, by name, parameters that this server's limits or its backend rule out."""

from collections.abc import Iterable

from ..errors import InvalidRequestError
from .calls import Call
from .model import Model
from .parameters import Parameters


def at_most(field: str, value: int | None, limit: int, setting: str) -> None:
    if value is not None and value > limit:
        raise InvalidRequestError(f"{field} must be at most {limit} ({setting}), got {value}")


def check_ids(field: str, ids: Iterable[int], vocabulary: int) -> None:
    for token in ids:
        if not 0 <= token < vocabulary:
            raise InvalidRequestError(
                f"`{field}`: token id {token} is outside the vocabulary, 0 to {vocabulary - 1}"
            )


def sequence_count(parameters: Parameters) -> int:
    return max(parameters.num_return_sequences or 1, parameters.best_of or 1)


def check_call(model: Model, call: Call, merged: Parameters) -> None:
    _check_support(model, merged)
    settings, beams, sequences = model.settings, merged.num_beams or 1, sequence_count(merged)
    width, prompts = max(beams, sequences), len(call.prompts)
    for field, value, setting in (
        ("the number of prompts", prompts, "max_client_batch_size"),
        ("`num_beams`", beams, "max_beams"),
        ("`num_return_sequences`", merged.num_return_sequences, "max_beams"),
        ("`best_of`", merged.best_of, "max_best_of"),
        ("the number of `stop` strings", len(merged.stop or ()), "max_stop_sequences"),
        ("`top_n_tokens`", merged.top_n_tokens, "max_top_n_tokens"),
        ("prompts times beams or sequences", prompts * width, "max_request_rows"),
    ):
        at_most(field, value, getattr(settings, setting), setting.upper())
    limits = model.backend.limits
    at_most("`num_beams` or the number of sequences", width, limits.rows, "MAX_BATCH_SIZE")
    at_most("`truncate`", merged.truncate, limits.input_tokens, "MAX_INPUT_TOKENS")
    if (merged.best_of or 1) > 1:
        if not merged.do_sample:
            raise InvalidRequestError("`best_of` above 1 needs sampling; set `do_sample`")
        if call.stream:
            raise InvalidRequestError("`best_of` above 1 cannot be streamed")
        at_most(
            "`num_return_sequences`", merged.num_return_sequences, merged.best_of or 1, "best_of"
        )
    elif beams > 1 or not (merged.do_sample or call.dialect.greedy_copies):
        at_most("without sampling, `num_return_sequences`", sequences, beams, "num_beams")
    if call.stream and merged.decoder_input_details:
        raise InvalidRequestError("`decoder_input_details` cannot be streamed")


def _check_support(model: Model, merged: Parameters) -> None:
    limits, forgetful = model.backend.limits, model.backend.memory is None
    for field, refused in (
        ("watermark", merged.watermark),
        ("adapter_id", merged.adapter_id is not None),
        ("num_beams", (merged.num_beams or 1) > 1 and limits.beams == 1),
        ("num_return_sequences", (merged.num_return_sequences or 1) > 1 and limits.beams == 1),
        ("best_of", (merged.best_of or 1) > 1 and limits.beams == 1),
        ("decoder_input_details", merged.decoder_input_details and not limits.prompt_logprobs),
        ("use_memory", forgetful and merged.use_memory),
        ("update_rule", forgetful and merged.update_rule not in (None, "none")),
        ("memory_id", forgetful and merged.memory_id is not None),
    ):
        if refused:
            raise InvalidRequestError(
                f"`{field}` is not supported by the {model.backend_name} backend"
            )
