"""Prompt encoding: each form of prompt becomes checked token ids or vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from pydantic_core import to_json

from ...chat import ChatOptions, Conversation, Layout, Message, PictureMarkup, render
from ...contracts import Floats, Slots
from ...errors import ContextLengthError, InvalidRequestError
from ...text.tokenizer import Tokenizer, unescaped
from ...text.transcript import Detokenizer
from ...validation import check_ids
from ...workers import LONG_TEXT
from ..calls import Prompt
from ..model import Model
from .pictures import (
    PromptPicture,
    inline_pictures,
    placed,
    vision_of,
    whole_pictures,
    with_pictures,
)

LONGEST_CHAT = 5_000_000  # characters; a template reads all of them, whatever is cut later
MOST_SEARCHED = 20_000  # characters, for those that the tokenizer lacks


@dataclass(frozen=True, slots=True)
class PromptOptions:
    """The parameters that shape what the model reads."""

    frame: tuple[Sequence[int], Sequence[int]]  # the special tokens before a text, and after it
    truncate: int | None = None
    keep_start: bool = False  # when truncating
    chat: ChatOptions = field(default_factory=ChatOptions)
    prefix: str = ""
    cue: str = ""  # after the text, which with the prefix becomes an instruction to a chat model


@dataclass(frozen=True, slots=True)
class PromptText:
    """A prompt's text, with the tokens that go around it."""

    text: str
    before: Sequence[int]
    after: Sequence[int]
    continues: bool  # the reply goes on from it, so its first space is kept
    warnings: Sequence[str] = ()
    layout: Layout = field(default_factory=Layout)
    is_chat: bool = True
    turn_end: str = ""
    pictures: Sequence[PromptPicture] = ()  # in the order of their tokens in the text


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """A prompt as the model reads it."""

    ids: list[int]
    embeddings: Floats | None = None  # in front of the ids
    continues_text: bool = False  # so the reply's first space is kept
    virtual_tokens: int = 0  # positions that a hook added, which usage does not count
    warnings: Sequence[str] = ()
    layout: Layout = field(default_factory=Layout)  # of the response
    slots: Slots | None = None  # that a hook added
    turn_end: str = ""  # a marker that ends the reply, and that the vocabulary has no token for
    pictures: Sequence[PromptPicture] = ()

    def __len__(self) -> int:
        return len(self.ids) + (0 if self.embeddings is None else len(self.embeddings))

    def detokenizer(self, tokenizer: Tokenizer) -> Detokenizer:
        """The decoder for this prompt's output."""
        return Detokenizer.after_prompt(tokenizer, self.ids if self.continues_text else ())


def characters(prompt: Prompt) -> int:
    """A measure of how long the prompt takes to encode."""
    if isinstance(prompt, Conversation):
        extras = sum(len(to_json(each.extra)) for each in prompt.messages if each.extra)
        extras += LONG_TEXT * len(prompt.pictures)
        return extras + sum(len(each.content) + 16 for each in prompt.messages)
    return prompt.size if isinstance(prompt, np.ndarray) else len(prompt)


def own_text(prompt: Prompt, field: str) -> str:
    """The text that `split` and `prefix` act on: a string, or a conversation's last message."""
    if isinstance(prompt, Conversation) and prompt.messages[-1].role == "user":
        return prompt.messages[-1].content
    if not isinstance(prompt, str):
        raise InvalidRequestError.about(
            "{field} needs {inputs} to be text, or a conversation that ends with the user", field
        )
    return prompt


def with_own_text(prompt: Prompt, text: str) -> str | Conversation:
    if not isinstance(prompt, Conversation):
        return text
    return Conversation([*prompt.messages[:-1], replace(prompt.messages[-1], content=text)])


def prompt_text(model: Model, prompt: Prompt, options: PromptOptions) -> PromptText:
    tokenizer, chat, seq2seq = model.tokenizer, options.chat, model.backend.limits.encoder
    if options.prefix:
        prompt = with_own_text(prompt, options.prefix + own_text(prompt, "prefix") + options.cue)
    assert isinstance(prompt, str | Conversation)
    if isinstance(prompt, str) and not (model.backend.text_is_chat or options.cue):
        text, given, warnings = inline_pictures(model, model.languages.as_trained(prompt))
        text, pictures = with_pictures(model, text, given, range(len(given)))
        return PromptText(
            text, *options.frame, not seq2seq, warnings, is_chat=False, pictures=pictures
        )
    size = characters(prompt) + len(to_json(chat.variables))
    if size > max(LONGEST_CHAT, 16 * model.backend.limits.input_tokens):
        raise ContextLengthError.about(
            "{inputs} has {size} characters, which is too many for a conversation; shorten it",
            size=size,
        )
    if isinstance(prompt, str):
        if not tokenizer.pretrained.chat_template:
            text = f"[INST] {tokenizer.escape(prompt) if chat.escape else prompt} [/INST]"
            return PromptText(text, *options.frame, continues=True)
        prompt = Conversation([Message("user", prompt)])
    vision = vision_of(model, len(given)) if (given := prompt.pictures) else model.vision
    markup = PictureMarkup(vision.markup, vision.placeholder) if vision else None
    rendered = render(tokenizer, prompt, chat, markup)
    text, pictures = with_pictures(model, rendered.text, given, rendered.pictures)
    continues = rendered.continues and not seq2seq
    end = "" if chat.answer_has_grammar else model.turn_end
    return PromptText(
        text, (), (), continues, rendered.warnings, rendered.layout, turn_end=end, pictures=pictures
    )


def encode(model: Model, prompt: Prompt, options: PromptOptions) -> EncodedPrompt:
    limits = model.backend.limits
    if not characters(prompt):
        raise InvalidRequestError.about("{inputs} cannot be empty")
    if isinstance(prompt, str | Conversation) or options.prefix:
        encoded = _encode_text(model, prompt_text(model, prompt, options), options)
    elif isinstance(prompt, np.ndarray):
        _check_embeddings(model, prompt)
        kept, warnings = _kept(len(prompt), options.truncate, options)
        encoded = EncodedPrompt([], prompt[kept], warnings=warnings)
    else:
        kept, warnings = _kept(len(prompt), options.truncate, options)
        encoded = EncodedPrompt(prompt[kept], None, not limits.encoder, warnings=warnings)
    if options.chat.tools and not encoded.layout.calls:
        raise InvalidRequestError.about("{tools} need {inputs} to be a conversation")
    if not len(encoded):
        raise InvalidRequestError.about("{inputs} cannot be empty, and this one has no tokens")
    if len(encoded) > limits.input_tokens:
        raise _too_long(model, len(encoded), str(len(encoded)), encoded.pictures)
    check_ids("inputs", encoded.ids, limits.vocabulary)
    return encoded


def _encode_text(model: Model, prompt: PromptText, options: PromptOptions) -> EncodedPrompt:
    tokenizer, before, after = model.tokenizer, prompt.before, prompt.after
    ids = _tokenize(model, prompt, options)
    if options.truncate and len(ids) > options.truncate and not before:
        # A chat template writes the tokenizer's first marker itself.
        opening = tokenizer.frame[0]
        if opening and not options.keep_start and prompt.text.startswith(tokenizer.decode(opening)):
            before = opening
    if options.truncate and options.truncate <= len(before) + len(after):
        before = after = ()  # they would leave no room for the text
    room = options.truncate and options.truncate - len(before) - len(after)
    kept, cut = _kept(len(ids), room, options)
    ids, pictures, token = ids[kept], prompt.pictures, model.vision.token if model.vision else -1
    if cut and pictures:
        ids, pictures = whole_pictures(ids, pictures, token, options.keep_start)
        lost = {each.number for each in prompt.pictures} - {each.number for each in pictures}
        cut += [f"The model did not see picture {number}." for number in sorted(lost)]
    ids = _with_prefix(tokenizer, ids, prompt, options) if cut else ids
    warnings = [*prompt.warnings, *cut, *_unknown_characters(tokenizer, prompt.text, ids, options)]
    ids = [*before, *ids, *after]
    if pictures:
        pictures = placed(ids, pictures, token)
        if token >= model.backend.limits.vocabulary:  # it has no embedding, and needs none
            ids = [0 if each == token else each for each in ids]
    layout, end = prompt.layout, prompt.turn_end
    return EncodedPrompt(ids, None, prompt.continues, 0, warnings, layout, None, end, pictures)


def _with_prefix(
    tokenizer: Tokenizer, kept: list[int], prompt: PromptText, options: PromptOptions
) -> list[int]:
    """What truncation kept, starting with the prefix. In a chat, that cannot be put back."""
    if not (prefix := options.prefix.rstrip()):
        return kept
    ids = tokenizer.encode(prefix, add_special_tokens=False)
    if prompt.is_chat and prefix.lstrip() in tokenizer.decode(kept):
        return kept
    if prompt.is_chat or len(ids) >= len(kept) or (prompt.pictures and not options.keep_start):
        raise ContextLengthError.about("{truncate} would cut {prefix}; raise it, or set {split}")
    return kept if options.keep_start else [*ids, *kept[len(ids) :]]


def _unknown_characters(
    tokenizer: Tokenizer, text: str, ids: list[int], options: PromptOptions
) -> list[str]:
    unknown = tokenizer.pretrained.unk_token_id
    if not (count := ids.count(unknown)) or tokenizer.token_text(unknown) in text:
        return []
    read = text[:MOST_SEARCHED] if options.keep_start else text[-MOST_SEARCHED:]
    rare_first = sorted(
        set(unescaped(read)), key=lambda each: (each.isalnum() and each.isascii(), each)
    )
    lacking = (each for each in rare_first[:200] if unknown in tokenizer.encode(each, False))
    named = " ".join(islice(lacking, 10))
    return [
        f"The tokenizer lacks some characters of the prompt{named and f' ({named})'}, so the "
        f"model read {count} unknown token{'s' * (count > 1)} in their place."
    ]


def _kept(length: int, room: int | None, options: PromptOptions) -> tuple[slice, list[str]]:
    """The part of a prompt that truncation leaves, and a warning if that is not all of it."""
    if room is None or length <= room:
        return slice(None), []
    lost = "end" if options.keep_start else "start"
    warning = (
        f"The prompt was cut to {options.truncate} tokens, so the model did not read its {lost}."
    )
    return slice(room) if options.keep_start else slice(-room, None), [warning]


def _tokenize(model: Model, prompt: PromptText, options: PromptOptions) -> list[int]:
    """The text's ids. As that is slow, a part of the text that should be too long goes first."""
    tokenizer, text = model.tokenizer, prompt.text
    # The margin keeps the token that the cut may have split out of what `truncate` keeps.
    enough = (options.truncate or model.backend.limits.input_tokens) + 64
    size, most = 8 * enough, tokenizer.longest_piece * enough
    while True:
        part = text[:size] if options.keep_start else text[-size:]
        ids = tokenizer.encode(part, add_special_tokens=False)
        if len(text) <= size or (options.truncate and len(ids) >= enough):
            return ids
        if len(ids) >= enough or size >= most:
            estimate = max(enough, len(ids) * len(text) // size)
            amount = (
                "more" if prompt.pictures else f"{len(unescaped(text))} characters, which is more"
            )
            raise _too_long(model, estimate, amount, prompt.pictures)
        size = min(2 * size, most)


def _too_long(
    model: Model, tokens: int, amount: str, pictures: Sequence[PromptPicture]
) -> ContextLengthError:
    most = model.backend.limits.input_tokens
    remedies = "set {truncate}", "run it in parts with {split}"
    if pictures:
        taken = sum(each.fit.vectors for each in pictures)
        remedies = f"send fewer pictures, which take {taken}", "lower MAX_PICTURE_TOKENS"
    error = ContextLengthError.about(
        "{inputs} must have at most {most} tokens (MAX_INPUT_TOKENS), got {amount}",
        most=most,
        amount=amount,
    ).advising("shorten it", *remedies)
    error.overflow = tokens, most
    return error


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
