"""What `LLM` returns and `/generate` sends: TGI's reply, with our additions."""

from typing import Any

from pydantic import BaseModel, Field, model_serializer

from ..contracts import FinishReason
from ..validation import option


class Wire(BaseModel):
    """The base of reply models. An optional field that is None is left out, rather than null."""

    @model_serializer(mode="wrap")
    def _without_absent(self, serialize: Any):  # type: ignore[no-untyped-def]  # a type would replace the schema
        fields = type(self).model_fields
        items = serialize(self).items()
        return {
            key: value for key, value in items if value is not None or fields[key].is_required()
        }


class PrefillToken(BaseModel):
    """One token of a prompt."""

    id: int = Field(description="Its place in the vocabulary.")
    text: str = Field(description="Empty if the token ends within a character.")
    logprob: float | None = Field(description="Natural log; null for a prompt's first token.")


class Token(PrefillToken):
    """One generated token."""

    special: bool = Field(description="A marker, which `generated_text` leaves out.")


class Timings(BaseModel):
    """Where one prompt's time went, in milliseconds."""

    queue_ms: float = Field(description="From being queued until the engine took it up.")
    first_token_ms: float = Field(description="From arrival until the first token.")
    total_ms: float = Field(description="From arrival until the last token.")
    token_ms: list[float] = Field(description="For each token, the time since the one before.")
    tokens_per_second: float = Field(description="Generated tokens over `total_ms`.")
    cached_tokens: int = Field(description="Prompt tokens that came from the prefix cache.")


class ScoredSequence(BaseModel):
    """One beam or sample."""

    generated_text: str = Field(description="Its text.")
    score: float = Field(
        description="Log-probability over length (to `length_penalty`, for beams)."
    )
    token_ids: list[int] = Field(description="Its tokens, the ending one included.")
    finish_reason: FinishReason = Field(description="Why it ended.")


class MemoryDetails(BaseModel):
    """What the memory did for this prompt."""

    memory_id: str | None = Field(description="Null: the initial memory was read.")
    update_rule: str = Field(description="The rule that was applied.")
    written: bool = Field(description="Whether this turn was stored.")
    episodes: list[str] = Field(description="What was recalled into the prompt, best first.")


class Ending(Wire):
    """How a sequence ended."""

    finish_reason: FinishReason = Field(description="Why it ended.")
    generated_tokens: int = Field(description="The ending token included.")
    seed: int | None = Field(description="Null unless sampling.")


class TokenDetails(Ending):
    """A sequence's tokens, and how it ended."""

    prefill: list[PrefillToken] = Field(description="The prompt, with `decoder_input_details`.")
    tokens: list[Token] = Field(description="What was generated.")
    top_tokens: list[list[Token]] | None = option("With `top_n_tokens`, for each position.")


class BestOfSequence(TokenDetails):
    """A sample that lost under `best_of`."""

    generated_text: str = Field(description="Its text.")


class Additions(Wire):
    """The details that TGI does not have."""

    timings: Timings = Field(description="Where the time went.")
    sequences: list[ScoredSequence] | None = option("Best first, with beams or several sequences.")
    memory: MemoryDetails | None = option("On the memory backend.")


class Details(Additions, TokenDetails):
    """The tokens, timings and other sequences behind a reply."""

    best_of_sequences: list[BestOfSequence] | None = option("With `best_of`, those that lost.")


class StreamDetails(Additions, Ending):
    """The details on a stream's last frame."""

    input_length: int = Field(description="Tokens in the prompt.")


class Generation(Wire):
    """The reply to one prompt."""

    generated_text: str = Field(description="The reply, without special tokens.")
    details: Details | None = option("With `details`.")


class StreamFrame(Wire):
    """One token of a stream."""

    index: int = Field(description="Counts tokens from 1.")
    token: Token = Field(description="The texts of those that are not special join to the reply.")
    latency_ms: float = Field(description="Since the token before, or since arrival for the first.")
    top_tokens: list[Token] | None = option("With `top_n_tokens`.")
    generated_text: str | None = Field(description="The whole reply, on the last frame.")
    details: StreamDetails | None = Field(description="On the last frame, with `details`.")
