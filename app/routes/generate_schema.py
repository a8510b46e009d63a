"""The bodies of TGI's routes, with our additions."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_serializer

from ..contracts import FinishReason
from ..service.parameters import Parameters, Strict, option
from .inputs import Inputs


class GenerateBody(Strict):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}
            ]
        }
    )

    inputs: Inputs = Field(
        description="Text, token ids or a conversation; a list of one of those; or embeddings."
    )
    parameters: Parameters | None = option("How to generate.")
    stream: bool | None = option("Answer with events, on `/`, `/predict` and `/invocations`.")


class Wire(BaseModel):
    """A reply. A field whose default is None is left out, rather than null, when it is None."""

    @model_serializer(mode="wrap")
    def _without_absent(self, serialize: Any):  # type: ignore[no-untyped-def]  # a type would replace the schema
        fields = type(self).model_fields
        items = serialize(self).items()
        return {
            key: value for key, value in items if value is not None or fields[key].is_required()
        }


class PrefillToken(BaseModel):
    id: int = Field(description="Its place in the vocabulary.")
    text: str = Field(description="Empty if the token ends within a character.")
    logprob: float | None = Field(description="Natural log; null for a prompt's first token.")


class Token(PrefillToken):
    special: bool = Field(description="A marker, which `generated_text` leaves out.")


class Timings(BaseModel):
    queue_ms: float = Field(description="From being queued until the engine took it up.")
    first_token_ms: float = Field(description="From arrival until the first token.")
    total_ms: float = Field(description="From arrival until the last token.")
    token_ms: list[float] = Field(description="For each token, the time since the one before.")
    tokens_per_second: float = Field(description="Generated tokens over `total_ms`.")
    cached_tokens: int = Field(description="Prompt tokens that came from the prefix cache.")


class ScoredSequence(BaseModel):
    generated_text: str = Field(description="Its text.")
    score: float = Field(
        description="Log-probability over length (to `length_penalty`, for beams)."
    )
    token_ids: list[int] = Field(description="Its tokens, the ending one included.")
    finish_reason: FinishReason = Field(description="Why it ended.")


class MemoryDetails(BaseModel):
    memory_id: str | None = Field(description="Null: the initial memory was read.")
    update_rule: str = Field(description="The rule that was applied.")
    written: bool = Field(description="Whether this turn was stored.")
    episodes: list[str] = Field(description="What was recalled into the prompt, best first.")


class Ending(Wire):
    finish_reason: FinishReason = Field(description="Why it ended.")
    generated_tokens: int = Field(description="The ending token included.")
    seed: int | None = Field(description="Null unless sampling.")


class TokenDetails(Ending):
    prefill: list[PrefillToken] = Field(description="The prompt, with `decoder_input_details`.")
    tokens: list[Token] = Field(description="What was generated.")
    top_tokens: list[list[Token]] | None = option("With `top_n_tokens`, for each position.")


class BestOfSequence(TokenDetails):
    generated_text: str = Field(description="Its text.")


class Additions(Wire):
    timings: Timings = Field(description="Where the time went.")
    sequences: list[ScoredSequence] | None = option("Best first, with beams or several sequences.")
    memory: MemoryDetails | None = option("On the memory backend.")


class Details(Additions, TokenDetails):
    best_of_sequences: list[BestOfSequence] | None = option("With `best_of`, those that lost.")


class StreamDetails(Additions, Ending):
    input_length: int = Field(description="Tokens in the prompt.")


class Generation(Wire):
    generated_text: str = Field(description="The reply, without special tokens.")
    details: Details | None = option("With `details`.")


class StreamFrame(Wire):
    index: int = Field(description="Counts tokens from 1.")
    token: Token = Field(description="The texts of those that are not special join to the reply.")
    latency_ms: float = Field(description="Since the token before, or since arrival for the first.")
    top_tokens: list[Token] | None = option("With `top_n_tokens`.")
    generated_text: str | None = Field(description="The whole reply, on the last frame.")
    details: StreamDetails | None = Field(description="On the last frame, with `details`.")
