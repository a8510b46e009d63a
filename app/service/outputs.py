"""What `LLM` returns and `/generate` sends: TGI's reply, with our additions."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ..chat import ToolCall
from ..contracts import FinishReason
from ..validation import if_given


# A reply may have very many tokens, and these take an eighth of a model's memory.
@dataclass(slots=True)
class PrefillToken:
    """One token of a prompt."""

    id: Annotated[int, Field(description="Its place in the vocabulary.")]
    text: Annotated[str, Field(description="Empty if the token ends within a character.")]
    logprob: Annotated[
        float | None, Field(description="Natural log; null for a prompt's first token.")
    ]


@dataclass(slots=True)
class GeneratedToken(PrefillToken):
    """One generated token."""

    special: Annotated[bool, Field(description="A marker, which `generated_text` leaves out.")]


class Timings(BaseModel):
    """Where one prompt's time went, in milliseconds."""

    queue_ms: float = Field(description="From being queued until the engine took it up.")
    first_token_ms: float = Field(description="From arrival until the first token.")
    total_ms: float = Field(description="From arrival until the last token.")
    token_ms: list[float] = Field(description="For each token, the time since the one before.")
    tokens_per_second: float = Field(description="Generated tokens over `total_ms`.")
    cached_tokens: int = Field(description="Prompt tokens that came from the prefix cache.")


class ChatParts(BaseModel):
    """What a conversation's response can have beside its text."""

    reasoning: str | None = if_given("What the model thought first.")
    tool_calls: list[ToolCall] | None = if_given("The tools that it calls.")


class ScoredSequence(ChatParts):
    """One beam or sample."""

    generated_text: str = Field(description="Its text.")
    score: float = Field(
        description="Log-probability over length (to `length_penalty`, for beams)."
    )
    token_ids: list[int] = Field(description="Its tokens, the ending one included.")
    finish_reason: FinishReason = Field(description="Why it ended.")


# A question asks about the caller, and a request is for anything else. A wish asks that something
# be forgotten. Exports keep a kind by its place here.
EpisodeKind = Literal["fact", "question", "request", "remark", "wish"]


class MemoryDetails(BaseModel):
    """What the memory did for this prompt."""

    memory_id: str | None = Field(description="Null: the initial memory was read.")
    update_rule: str = Field(description="The rule that was applied.")
    written: bool = Field(description="Whether this turn was stored.")
    episodes: list[str] = Field(description="What was recalled into the prompt, best first.")
    outdated: list[str] = Field(description="Those of `episodes` that the prompt calls outdated.")
    hidden: list[str] = Field(description="The facts that this turn's wish to forget has hidden.")


class PartDetails(BaseModel):
    """One sentence or chunk of a text that was split."""

    start: int = Field(description="Where it starts in the text, in Unicode characters.")
    end: int = Field(description="Where it ends.")
    source: str = Field(description="The text between the two.")
    generated_text: str = Field(description="What stands for it in the reply.")
    finish_reason: FinishReason = Field(description="Why that ended.")
    warnings: list[str] = Field(description="Whatever was lost of this part.")


class Ending(BaseModel):
    """How a sequence ended."""

    finish_reason: FinishReason = Field(description="Why it ended.")
    generated_tokens: int = Field(description="The ending token included.")
    seed: int | None = Field(description="Null unless sampling.")


class TokenDetails(Ending):
    """A sequence's tokens, and how it ended."""

    prefill: list[PrefillToken] = Field(description="The prompt, with `decoder_input_details`.")
    tokens: list[GeneratedToken] = Field(description="What was generated.")
    top_tokens: list[list[GeneratedToken]] | None = if_given(
        "With `top_n_tokens`, for each position."
    )


class BestOfSequence(ChatParts, TokenDetails):
    """A sample that lost under `best_of`."""

    generated_text: str = Field(description="Its text.")


class Additions(BaseModel):
    """The details that TGI does not have."""

    warnings: list[str] = Field(description="Whatever was lost or not enforced, as sentences.")
    timings: Timings = Field(description="Where the time went.")
    sequences: list[ScoredSequence] | None = if_given(
        "Best first, with beams or several sequences."
    )
    memory: MemoryDetails | None = if_given("On the memory backend.")
    parts: list[PartDetails] | None = if_given("With `split`, in the text's order.")


class Details(Additions, TokenDetails):
    """The tokens, timings and other sequences behind a reply."""

    best_of_sequences: list[BestOfSequence] | None = if_given("With `best_of`, those that lost.")


class StreamDetails(Additions, Ending):
    """The details on a stream's last frame."""

    input_length: int = Field(description="Tokens in the prompt.")


class Generation(ChatParts):
    """The reply to one prompt."""

    generated_text: str = Field(description="The reply, without special tokens.")
    warnings: list[str] | None = if_given("Whatever was lost or not enforced, if anything was.")
    details: Details | None = if_given("With `details`.")


class StreamFrame(BaseModel):
    """One token of a stream."""

    index: int = Field(description="Counts tokens from 1.")
    token: GeneratedToken = Field(
        description="The texts of those that are not special join to the reply."
    )
    latency_ms: float = Field(description="Since the token before, or since arrival for the first.")
    top_tokens: list[GeneratedToken] | None = if_given("With `top_n_tokens`.")
    generated_text: str | None = Field(description="The whole reply, on the last frame.")
    reasoning: str | None = if_given("What this token adds to the reasoning.")
    tool_calls: list[ToolCall] | None = if_given("The whole calls, on the last frame.")
    warnings: list[str] | None = if_given("On the last frame, if there are any.")
    details: StreamDetails | None = Field(description="On the last frame, with `details`.")
