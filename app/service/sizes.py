"""The size of a call's reply, which is estimated and bounded before any work is done."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import InvalidRequestError
from .calls import Call
from .prompts import EncodedPrompt
from .resolve import Resolved

BYTES_A_TOKEN = 64  # of an echoed prompt, which take about the memory that one listed token does


def within_reply_limit(
    call: Call, resolved: Resolved, prompts: Sequence[EncodedPrompt], most: int, context: int
) -> Resolved:
    """Refuse a call whose reply could pass `most` tokens, or lower a limit that it did not set.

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
    if resolved.default_limit and affordable >= max(1, resolved.constraints.min_new_tokens):
        return replace(resolved, max_new_tokens=affordable)
    raise InvalidRequestError.about(
        "the reply could have {size} tokens, counting alternatives and repeated prompts, and may "
        "have {most} (MAX_REPLY_TOKENS); send fewer or shorter {inputs}, or lower "
        "{max_new_tokens}, {num_return_sequences} or {top_n_tokens}",
        size=copies * repeated + per_step * steps,
        most=most,
    )


def check_reply_size(size: int, most: int) -> None:
    """End a call in parts, whose reply's size is known only as it grows."""
    if size > most:
        raise InvalidRequestError.about(
            "the reply passed {most} tokens (MAX_REPLY_TOKENS); send {inputs} in pieces", most=most
        )
