"""Prompt encoding: each form of prompt becomes checked token ids or vectors."""

from dataclasses import dataclass

import numpy as np

from ..contracts import Floats
from ..errors import ContextLengthError, InvalidRequestError
from ..text.chat import Conversation, Message, render
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer, unescaped
from .calls import Prompt
from .checks import check_ids
from .model import Model

LONGEST_CHAT = 5_000_000  # characters; a template reads all of them, whatever is cut later


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt as the model reads it."""

    ids: list[int]
    embeddings: Floats | None = None  # in front of the ids
    continues_text: bool = False  # so the reply's first space is kept
    virtual_tokens: int = 0  # positions that a hook added, which usage does not count

    def __len__(self) -> int:
        return len(self.ids) + (0 if self.embeddings is None else len(self.embeddings))

    def detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        """The decoder for this prompt's output."""
        return Detokenizer.after_prompt(tokenizer, self.ids if self.continues_text else ())


def characters(prompt: Prompt) -> int:
    """A measure of how long the prompt takes to encode."""
    if isinstance(prompt, Conversation):
        return sum(len(message.content) + 16 for message in prompt.messages)
    return prompt.size if isinstance(prompt, np.ndarray) else len(prompt)


def prompt_text(model: Model, prompt: str | Conversation) -> tuple[str, bool]:
    """The text to tokenize, and whether it still needs the tokenizer's special tokens."""
    if isinstance(prompt, str) and not model.backend.text_is_chat:
        return prompt, True
    if characters(prompt) > max(LONGEST_CHAT, 16 * model.backend.limits.input_tokens):
        raise ContextLengthError.about(
            "{inputs} has {got} characters, which is too many for a conversation, even with "
            "{truncate}",
            got=characters(prompt),
        )
    escape = not model.settings.special_tokens_in_messages
    if isinstance(prompt, str):
        if not model.tokenizer.pretrained.chat_template:
            return f"[INST] {model.tokenizer.escape(prompt) if escape else prompt} [/INST]", True
        prompt = Conversation([Message("user", prompt)])
    return render(model.tokenizer, prompt, escape), False


def encode(
    model: Model, prompt: Prompt, truncate: int | None = None, add_special_tokens: bool = True
) -> EncodedPrompt:
    limits = model.backend.limits
    if not characters(prompt):
        raise InvalidRequestError.about("{inputs} cannot be empty")
    if isinstance(prompt, np.ndarray):
        _check_embeddings(model, prompt)
        encoded = EncodedPrompt([], prompt[-(truncate or 0) :])
    else:
        ids, plain = prompt, True
        if not isinstance(ids, list):
            text, plain = prompt_text(model, ids)
            ids = _tokenize(model, text, truncate, plain and add_special_tokens)
        encoded = EncodedPrompt(ids[-(truncate or 0) :], None, plain and not limits.encoder)
    if not len(encoded):
        raise InvalidRequestError.about("{inputs} cannot be empty, and this one has no tokens")
    if len(encoded) > limits.input_tokens:
        raise _too_long(model, str(len(encoded)))
    check_ids("inputs", encoded.ids, limits.vocabulary)
    return encoded


def _tokenize(model: Model, text: str, truncate: int | None, add_special_tokens: bool) -> list[int]:
    """The text's ids. As that is slow, an end of the text that should be too long goes first."""
    wanted, tokenizer = truncate or model.backend.limits.input_tokens, model.tokenizer
    # The margin keeps the token that the cut may have split out of what `truncate` keeps.
    enough = wanted + 64
    size, most = 8 * enough, tokenizer.longest_piece * enough
    while True:
        ids = tokenizer.encode(text[-size:], add_special_tokens)
        if len(text) <= size or (truncate and len(ids) >= enough):
            return ids
        if len(ids) >= enough or size >= most:
            raise _too_long(model, f"{len(unescaped(text))} characters, which is more")
        size = min(2 * size, most)


def _too_long(model: Model, amount: str) -> ContextLengthError:
    return ContextLengthError.about(
        "{inputs} must have at most {most} tokens (MAX_INPUT_TOKENS), got {amount}; "
        "shorten it or set {truncate}",
        most=model.backend.limits.input_tokens,
        amount=amount,
    )


def _check_embeddings(model: Model, embeddings: Floats) -> None:
    width = model.backend.limits.embedding_width
    if not width:
        raise InvalidRequestError.about(
            "{inputs} as embeddings are not supported by the {name} backend",
            name=model.backend_name,
        )
    if embeddings.shape[1] != width:
        raise InvalidRequestError.about(
            "{inputs} as embeddings must be {width} wide, got {got}",
            width=width,
            got=embeddings.shape[1],
        )
    if not np.abs(embeddings).max() < 65504:  # NaN fails this too
        raise InvalidRequestError.about("{inputs} as embeddings must be finite and within ±65504")
