"""The engine's `Request` for one encoded prompt, and the bounds on its size and its reply's."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from ...chat import stop_stages
from ...contracts import Beams, Constraints, Grammar, Limits, Request, Sampling
from ...errors import ContextLengthError, InvalidRequestError
from ...text.stops import StopStrings
from ..calls import Call
from ..model import Model, token_list
from .prompts import EncodedPrompt
from .resolve import Resolved

MOST_CANDIDATES = 1 << 18  # beams times the candidates of each, read back at every step

BYTES_A_TOKEN = 64  # of an echoed prompt, which take about the memory that one listed token does


def build_request(
    model: Model, resolved: Resolved, prompt: EncodedPrompt, grammar: Grammar | None
) -> Request:
    """Build one prompt's request, or raise why the prompt and its output cannot fit."""
    start, search = resolved.decoder_start, resolved.search
    ids, source = (prompt.ids, []) if start is None else ([start], prompt.ids)
    length = len(prompt) if start is None else 1
    max_new_tokens = _max_new_tokens(model, resolved, length, len(source))
    if isinstance(search, Sampling) and resolved.random_seed:
        # 53 bits survive clients that read numbers as doubles.
        search = replace(search, seed=secrets.randbits(53))
    detokenizer, layout = prompt.detokenizer(model.tokenizer), prompt.layout
    stops = [*resolved.stop, *turn_ends(resolved, prompt)]
    request = Request(
        ids,
        max_new_tokens,
        prompt.embeddings,
        source,
        search=search,
        sequences=resolved.sequences,
        constraints=_constraints(model, resolved, length, max_new_tokens),
        end_tokens=resolved.end_tokens,
        stops=StopStrings(stops, detokenizer, stop_stages(layout, stops)) if stops else None,
        grammar=grammar,
        logprobs=resolved.logprobs,
        top_n_tokens=resolved.top_n_tokens,
        prompt_logprobs=resolved.prompt_logprobs,
        variant=resolved.merged.adapter_id,
        slots=prompt.slots,
        message_ends=_message_ends(model, prompt),
    )
    _check_size(request, model.backend.limits)
    return request


def turn_ends(resolved: Resolved, prompt: EncodedPrompt) -> list[str]:
    """The texts that act as end tokens."""
    return [prompt.turn_end] if prompt.turn_end and resolved.end_tokens else []


def _message_ends(model: Model, prompt: EncodedPrompt) -> list[int]:
    """The positions after the prompt's end tokens, for a model that can resume only at some."""
    costs, first = model.backend.limits.costs, len(prompt) - len(prompt.ids) + 1
    if not (costs.state or costs.window):
        return []
    ends = {*model.end_tokens, model.tokenizer.pretrained.eos_token_id}
    return [place for place, token in enumerate(prompt.ids, first) if token in ends]


def _max_new_tokens(model: Model, resolved: Resolved, length: int, source: int) -> int:
    limits = model.backend.limits
    if (room := limits.context - length) < 1:
        raise ContextLengthError.about(
            "{inputs} takes {length} of the {context} positions (MAX_TOTAL_TOKENS), "
            "which leaves no room for output",
            length=length,
            context=limits.context,
        )
    if resolved.max_length is not None:
        if resolved.max_length <= length:
            raise ContextLengthError.about(
                "{inputs} has {length} tokens, and so {max_length} ({most}) leaves no room for "
                "output; use {max_new_tokens}",
                length=length,
                most=resolved.max_length,
            )
        room = min(room, resolved.max_length - length)
    if resolved.limit_yields:
        free = limits.cells - _prompt_cells(limits, length + source, resolved.width)
        in_windows = _room_in_windows(limits, length, resolved.width)
        room = min(room, max(1, min(free // resolved.width, in_windows)))
    return min(resolved.max_new_tokens, room)


def _constraints(model: Model, resolved: Resolved, length: int, max_new_tokens: int) -> Constraints:
    shared = resolved.constraints
    forced = dict(shared.forced_tokens)
    for last in token_list(model.checkpoint.generation.get("forced_eos_token_id"))[:1]:
        if last in resolved.end_tokens and last not in shared.mask_tokens and not resolved.grammar:
            forced[max_new_tokens - 1] = last
    least = max(shared.min_new_tokens, resolved.min_length - length)
    return replace(shared, min_new_tokens=least, forced_tokens=forced)


def _prompt_cells(limits: Limits, tokens: int, rows: int) -> int:
    return tokens if limits.shared_prompt else rows * tokens


def _room_in_windows(limits: Limits, prompt: int, rows: int) -> int:
    """The most output for each row, before their windows together outgrow the pool."""
    window, cells = limits.costs.window, limits.window_cells
    if not cells or rows * window <= cells:
        return limits.context
    # As the rows grow, the prompt's tokens leave the window.
    return max((cells - prompt) // rows, (cells - window) // (rows - 1))


def _check_size(request: Request, limits: Limits) -> None:
    if 0 < limits.states < 2 * request.width:
        raise InvalidRequestError.about(
            "this server has memory for the recurrent states of {most} sequences at once, got "
            "{rows}; ask for fewer sequences or beams",
            most=limits.states // 2,
            rows=request.width,
        )
    room = _room_in_windows(limits, request.prompt_length, request.width)
    if request.max_new_tokens > room:
        raise ContextLengthError.about(
            "the attention windows of {rows} sequences have room for {room} new tokens each; "
            "ask for fewer sequences or beams",
            rows=request.width,
            room=room,
        )
    prompt = _prompt_cells(limits, len(request.source) + request.prompt_length, request.width)
    if (needed := prompt + request.width * request.max_new_tokens) > limits.cells:
        raise ContextLengthError.about(
            "the prompt and {rows} x {tokens} new tokens need {needed} KV cells, and there are "
            "{cells} (MAX_BATCH_TOTAL_TOKENS)",
            "inputs",
            rows=request.width,
            tokens=request.max_new_tokens,
            needed=needed,
            cells=limits.cells,
        ).advising("shorten {inputs}", "lower {max_new_tokens}", *_narrower(request))
    if request.width * request.candidates > MOST_CANDIDATES:
        raise InvalidRequestError.about(
            "{beams} beams with {ends} end tokens are too many; lower {num_beams}, or send fewer "
            "{eos_tokens}",
            beams=request.width,
            ends=len(request.end_tokens),
        )


def _narrower(request: Request) -> list[str]:
    """The advice that would leave a request fewer rows."""
    if isinstance(request.search, Beams):
        return ["lower {num_beams}"]
    return ["ask for fewer sequences"] * (request.width > 1)


def within_reply_limit(
    call: Call, resolved: Resolved, prompts: Sequence[EncodedPrompt], most: int, context: int
) -> Resolved:
    """Refuse a call whose reply could pass `most` tokens, or lower a limit that yields.

    Every token of every sequence counts, with its alternatives, and so does each copy of a prompt.
    """
    copies, each = resolved.sequences, 1 + resolved.top_n_tokens
    repeated = each * sum(map(len, prompts)) if resolved.prompt_logprobs else 0
    if resolved.echoes:
        texts = [prompt for prompt in call.prompts if isinstance(prompt, str)]
        repeated += sum(len(text.encode()) for text in texts) // BYTES_A_TOKEN
        repeated += sum(len(prompt) for prompt in call.prompts if isinstance(prompt, list)) // 4
    per_step = len(prompts) * copies * each
    affordable = (most - copies * repeated) // per_step
    steps = min(resolved.max_new_tokens, resolved.max_length or context, context)
    if steps <= affordable:
        return resolved
    if resolved.limit_yields and affordable >= max(1, resolved.constraints.min_new_tokens):
        return replace(resolved, max_new_tokens=affordable)
    raise InvalidRequestError.about(
        "the reply could have {size} tokens, counting alternatives and repeated prompts, and may "
        "have {most} (MAX_REPLY_TOKENS)",
        "inputs",
        size=copies * repeated + per_step * steps,
        most=most,
    ).advising(
        "send fewer or shorter {inputs}",
        "lower {max_new_tokens}",
        *["lower {num_return_sequences}"] * (copies > 1),
        *["lower {top_n_tokens}"] * (each > 1),
    )


def check_reply_size(size: int, most: int) -> None:
    """End a call in parts, whose reply's size is known only as it grows."""
    if size > most:
        raise InvalidRequestError.about(
            "the reply passed {most} tokens (MAX_REPLY_TOKENS); send {inputs} in pieces", most=most
        )
