"""Generation parameters: each is declared, described and range-checked here, for every protocol."""

import re
from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, BaseModel, Field, model_validator

from ..chat import ChatParameters
from ..validation import Items, Strict, option, unsupported

LARGEST = 2**31 - 1
TokenId = Annotated[int, Field(ge=0, le=LARGEST)]
TokenName = Annotated[str, Field(min_length=1, max_length=256)] | TokenId
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Bias = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(fail_fast=True),
]
_MEMORY_ID = r"^[^/\x00-\x1f\x7f]+$"


def _fits_a_path(name: str) -> str:
    if not re.fullmatch(_MEMORY_ID, name):
        raise ValueError("should have no slash and no control character")
    return name


LONGEST_MEMORY_ID = 128
MemoryId = Annotated[
    str,
    Field(min_length=1, max_length=LONGEST_MEMORY_ID, json_schema_extra={"pattern": _MEMORY_ID}),
    AfterValidator(_fits_a_path),
]
Truncation = Literal["longest_first", "only_first", "only_second", "do_not_truncate"]
LanguageCode = Annotated[str, Field(min_length=1, max_length=32)]
Term = Annotated[str, Field(max_length=256, pattern=r"\S")]
Terms = Annotated[dict[Term, Term], Field(fail_fast=True, max_length=10_000)]
BannedTexts = Annotated[Items[StopString], Field(max_length=1024)]
UpdateRule = Literal["associative", "ema", "surprise", "none"]

# What TGI, transformers' pipelines and hand-written handlers take.
OTHER_NAMES = {
    "ignore_eos_token": "ignore_eos",
    "stop_sequences": "stop",
    "stop_sequence": "stop",
    "stop_strings": "stop",
    "eos_token_id": "eos_tokens",
    "forced_bos_token_id": "forced_bos_token",
    "suppress_tokens": "mask_tokens",
}
MEANINGLESS = ("use_cache", "pad_token_id", "batch_size", "padding", "wait_for_model")
_NESTS = ("generate_kwargs", "generate_parameters", "generation_parameters")


class GrammarSpec(Strict):
    """A JSON Schema or a regular expression that the output must fit."""

    type: Literal["json", "json_object", "json_schema", "regex"] = Field(
        description="`json` and `json_object` are the same."
    )
    value: str | dict[str, Any] = Field(
        description="A regular expression, or a JSON Schema as an object or a string. "
        "`json_schema` takes `{schema, name, strict}`."
    )

    @model_validator(mode="before")
    @classmethod
    def _no_bare_strict(cls, given: Any) -> Any:
        if isinstance(given, dict) and "strict" in given:
            raise unsupported("`strict` goes in `value`, beside `schema`, with type json_schema")
        return given

    @property
    def is_strict(self) -> bool:
        """Whether a part that cannot be enforced is an error, rather than a warning."""
        wrapped = self.type == "json_schema" and isinstance(self.value, dict)
        return wrapped and cast(dict[str, Any], self.value).get("strict") is True


class LengthParameters(BaseModel):
    """Where a prompt is cut, and where its output ends."""

    max_new_tokens: int | None = option(
        "Most tokens to generate; clamped to what the context has left.", ge=1, le=LARGEST
    )
    min_new_tokens: int | None = option("No end token before this many.", ge=0, le=LARGEST)
    max_length: int | None = option(
        "Most tokens in prompt and output, as in transformers; `max_new_tokens` wins.",
        ge=2,
        le=LARGEST,
    )
    min_length: int | None = option(
        "No end token before prompt and output have this many.", ge=0, le=LARGEST
    )
    truncate: int | None = option(
        "Cut the prompt to N tokens, keeping its special ones; with `split`, a part's size.",
        ge=1,
        le=LARGEST,
    )
    truncate_side: Literal["left", "right"] | None = option("Which end is cut; `left` by default.")
    truncation: bool | Truncation | None = option(
        "Cut a prompt that is too long, on the tokenizer's side, as a pipeline does."
    )
    stop: Items[StopString] | None = option(
        "End after any of these strings, which stays in the text."
    )
    eos_tokens: Items[TokenName] | None = option(
        "Ids or pieces that end a sequence, in place of the model's.", max_length=256
    )


class CommonParameters(BaseModel):
    """The parameters that every protocol has, under the same names.

    One that is named like a field of `contracts.Sampling`, `Constraints` or `Beams` fills it.
    """

    prefix: str | None = option(
        "Text put before each input, or each part of one; `truncate` never cuts it.",
        max_length=10_000,
    )
    split: Literal["sentences", "chunks", "none"] | None = option(
        "Run a text in parts, and keep its layout; `sentences` by default for a translation."
    )

    ignore_eos: bool | None = option("Carry on past the model's end tokens.")
    forced_bos_token: TokenName | None = option(
        "The first token, such as a target language's code."
    )
    src_lang: LanguageCode | None = option("The source's language: a code such as `en`.")
    tgt_lang: LanguageCode | None = option("The language to translate into, likewise.")
    format: Literal["text", "markdown", "html"] | None = option(
        "What a text to translate is. Its markup goes around the translation of its words."
    )
    glossary: Terms | None = option(
        "Terms of the source, each with the translation that it must get."
    )
    banned_strings: BannedTexts | None = option(
        "Texts that the model never writes, however they are tokenized."
    )

    chat_template_kwargs: dict[str, Any] | None = option(
        "Variables for the chat template, such as `enable_thinking`.", max_length=64
    )
    continue_final_message: bool | None = option("Go on within a chat's last message.")
    add_generation_prompt: bool | None = option("End a chat with the start of a new reply.")

    temperature: float | None = option("Divides the logits; 0 is greedy.", ge=0)
    top_k: int | None = option("Sample among the k likeliest; 0 is off.", ge=0, le=LARGEST)
    top_p: float | None = option("Sample among the likeliest with this mass; 1 is off.", gt=0, le=1)
    min_p: float | None = option(
        "Drop tokens under this share of the likeliest's probability.", ge=0, le=1
    )
    typical_p: float | None = option("Mass kept by typical sampling; 1 is off.", gt=0, le=1)
    seed: int | None = option("Makes sampling repeatable.", ge=0, lt=2**64)

    repetition_penalty: float | None = option(
        "Above 1, weakens tokens of the prompt and output.", gt=0
    )
    frequency_penalty: float | None = option("Subtracted for each use in the output.", ge=-2, le=2)
    presence_penalty: float | None = option(
        "Subtracted once a token is in the output.", ge=-2, le=2
    )
    no_repeat_ngram_size: int | None = option(
        "No n-gram of this size twice; 0 is off.", ge=0, le=1024
    )
    logit_bias: Bias | None = option(
        "Added to the logits, by token id; -100 to 100.", max_length=4096
    )

    length_penalty: float | None = option(
        "A beam's score is divided by length to this power.", ge=-10, le=10
    )
    early_stopping: bool | Literal["never"] | None = option(
        "End once `num_beams` beams have finished."
    )

    use_memory: bool | None = option("Read and write a memory, on the memory backend.")
    update_rule: UpdateRule | None = option("How the memory learns.")
    memory_id: MemoryId | None = option("Which memory: 1 to 128 characters, with no slash.")


class Parameters(Strict, ChatParameters, CommonParameters, LengthParameters):
    """How to generate. Null means absent, and an absent value takes its default."""

    do_sample: bool | None = option("Sample. A temperature or a filter implies it.")
    best_of: int | None = option(
        "When sampling, draw this many, and answer with the likeliest per token.", ge=1
    )
    num_beams: int | None = option("Width of the beam search; 1 is none.", ge=1)
    num_return_sequences: int | None = option("Beams or samples in `details.sequences`.", ge=1)

    mask_tokens: Items[TokenName] | None = option(
        "Ids or pieces that are never generated; other tokens may still spell them.",
        max_length=1 << 19,
    )
    grammar: GrammarSpec | None = option("Constrain the output to JSON or a regular expression.")

    details: bool | None = option("Add tokens, log-probabilities and timings.")
    decoder_input_details: bool | None = option("Score the prompt too; implies `details`.")
    top_n_tokens: int | None = option(
        "Report the N likeliest tokens at each position; implies `details`.", ge=0
    )
    return_full_text: bool | None = option("Put a text prompt in front of the reply.")

    watermark: bool | None = option("TGI's; only false is accepted.")
    adapter_id: str | None = option("The name of one of LORA_ADAPTERS.", max_length=256)

    clean_up_tokenization_spaces: bool | None = option("A pipeline's; true only gives a warning.")

    @model_validator(mode="before")
    @classmethod
    def _from_other_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        pairs: list[tuple[str, Any]] = [
            (key, value) for key, value in given.items() if key not in _NESTS
        ]
        for nest in _NESTS:
            if not isinstance(inner := given.get(nest) or {}, dict):
                raise ValueError(f"`{nest}` should be an object")
            pairs += inner.items()
        own: dict[str, Any] = {}
        for key, value in pairs:
            name = OTHER_NAMES.get(key, key)
            if name in ("stop", "eos_tokens") and type(value) is (str if name == "stop" else int):
                value = [value]
            if key in MEANINGLESS or (value is None and name in own):
                continue
            if own.get(name) not in (None, value):
                raise ValueError(f"`{name}` is given twice, once as `{key}`")
            own[name] = value
        return own

    @property
    def in_parts(self) -> bool:
        """Whether `split` asks for every prompt to run in parts."""
        return self.split not in (None, "none")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}
