"""The bodies of OpenAI's routes, with vLLM's and TGI's common extensions."""

from copy import copy
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ...chat import ChatParameters
from ...contracts import Task
from ...service.inputs import Messages, TextInputs
from ...service.outputs import MemoryDetails
from ...service.parameters import LARGEST, BannedTexts, CommonParameters, Parameters, TokenId
from ...validation import Items, Lenient, Strict, if_given, option

MaybeStop = Annotated[str, Field(max_length=256)]  # an empty one counts as absent
FinishReason = Literal["stop", "length", "tool_calls"]
JsonSchema = str | dict[str, Any]
Choices = Annotated[Items[str], Field(min_length=1)]


def _as_for_generate(name: str) -> Any:
    """The range and description of one of `Parameters`."""
    return copy(Parameters.model_fields[name])


class StreamOptions(Lenient):
    """What else a stream carries."""

    include_usage: bool | None = option("End with a chunk that has usage and no choices.")
    continuous_usage_stats: bool | None = option("With `include_usage`: usage on every chunk.")


class ResponseFormat(Lenient):
    """The form that the output must have."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"] = Field(
        description="`json` and `regex` are TGI's, and take `value`."
    )
    json_schema: dict[str, Any] | None = option("`{name, schema, strict}`, for `json_schema`.")
    value: str | dict[str, Any] | None = option("A JSON Schema or a regular expression.")


class StructuredOutputs(Strict):
    """vLLM's way to constrain the output. One of its fields is given."""

    json_: JsonSchema | None = option("A JSON Schema.", alias="json")
    json_object: bool | None = option("Any JSON object.")
    regex: str | None = option("A regular expression.")
    choice: Choices | None = option("One of these texts.")
    disable_fallback: bool | None = option("Ignored: there is one engine for grammars.")
    disable_any_whitespace: bool | None = option("Ignored: white space is always fixed.")
    disable_additional_properties: bool | None = option("Ignored: that is the default.")


class Options(Lenient, CommonParameters):
    """What chats and text completions have in common, where OpenAI's ranges differ from ours."""

    model: str | None = option("An adapter's name, or the model's; `tgi` and `default` do too.")
    max_tokens: int | None = option(
        "Default: 16, in a chat the context, and for a seq2seq model its own.", ge=0, le=LARGEST
    )
    temperature: float | None = option("Divides the logits; 0 is greedy.", ge=0, le=2)
    top_p: float | None = option("Sample among the likeliest with this mass.", ge=0, le=1)
    top_k: int | None = option("Sample among the k likeliest; 0 or -1 is off.", ge=-1, le=LARGEST)
    n: int | None = option("Choices for each prompt; with `use_beam_search`, beams.", ge=1)
    stop: MaybeStop | Items[MaybeStop] | None = option("End before any of these strings.")
    seed: int | None = option("Makes sampling repeatable.", ge=-(2**63), lt=2**64)
    stream: bool | None = option("Answer with server-sent events.")
    stream_options: StreamOptions | None = option("Only with `stream`.")
    response_format: ResponseFormat | None = option("Constrain the output.")
    structured_outputs: StructuredOutputs | None = option("The same, as vLLM names it.")
    guided_json: JsonSchema | None = option("vLLM's older name for `structured_outputs.json`.")
    guided_regex: str | None = option("Likewise for `structured_outputs.regex`.")
    guided_choice: Choices | None = option("Likewise for `structured_outputs.choice`.")
    json_schema: dict[str, Any] | None = option("llama.cpp's name for `structured_outputs.json`.")
    bad_words: BannedTexts | None = option("vLLM's name for `banned_strings`.")
    use_beam_search: bool | None = option("Search with `n` beams, and ignore sampling values.")
    stop_token_ids: Items[TokenId] | None = option("More end tokens.", max_length=256)
    include_stop_str_in_output: bool | None = option("Keep the stop string in the text.")
    skip_special_tokens: bool | None = option("False shows markers, except the one that ends.")
    min_tokens: int | None = _as_for_generate("min_new_tokens")
    truncate_prompt_tokens: int | None = _as_for_generate("truncate")

    @property
    def from_old_client(self) -> bool:
        """Whether TGI's `text_generation` sent it. That names the model "tgi", and sends nulls."""
        return self.model == "tgi" and {"logit_bias", "n", "tools"} <= self.model_fields_set


class ChatBody(Options, ChatParameters):
    """A request for a chat completion."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}]
        }
    )

    messages: Messages = Field(description="The conversation.")
    max_completion_tokens: int | None = _as_for_generate("max_new_tokens")
    logprobs: bool | None = option("Report log-probabilities, from before penalties and filters.")
    top_logprobs: int | None = option("With `logprobs`: the N likeliest tokens too.", ge=0)
    reasoning_effort: str | None = option(
        "For the chat template, or else its `enable_thinking`.", max_length=32
    )
    documents: Items[dict[str, Any]] | None = option("A variable for the chat template.")
    functions: list[Any] | None = option("Refused unless empty; send `tools`.")


class CompletionBody(Options):
    """A request for a text completion."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 8}]}
    )

    prompt: TextInputs = Field(description="Text or token ids, or a list of either.")
    logprobs: int | None = option("Report log-probabilities, with the N likeliest tokens.", ge=0)
    echo: bool | None = option("Put the prompt in front; `max_tokens` may then be 0.")
    best_of: int | None = _as_for_generate("best_of")
    add_special_tokens: bool | None = option("Let the tokenizer add its markers; true by default.")
    suffix: str | None = option("Refused unless empty.")
    prompt_embeds: Any = option("Refused: it is a pickle. `/generate` takes embeddings.")


class PromptTokensDetails(BaseModel):
    """More about the prompts' tokens."""

    cached_tokens: int = Field(description="Those that came from the prefix cache.")


class Usage(BaseModel):
    """Counts of tokens."""

    prompt_tokens: int = Field(description="In all prompts.")
    completion_tokens: int = Field(description="In all choices.")
    total_tokens: int = Field(description="The sum of the two.")
    prompt_tokens_details: PromptTokensDetails = Field(description="How many were cached.")


@dataclass(slots=True)
class TopLogprob:
    """One of the likeliest tokens at a position."""

    token: Annotated[str, Field(description="Its text.")]
    logprob: Annotated[float, Field(description="Natural log.")]
    bytes: Annotated[tuple[int, ...], Field(description="UTF-8, maybe of part of a character.")]


@dataclass(slots=True)
class TokenLogprob(TopLogprob):
    """A generated token."""

    top_logprobs: Annotated[list[TopLogprob], Field(description="The likeliest at this position.")]


class ChatLogprobs(BaseModel):
    """A chat choice's log-probabilities."""

    content: list[TokenLogprob] = Field(description="For each token of the content.")
    refusal: None = Field(description="Always null.")


class TextLogprobs(BaseModel):
    """A text choice's log-probabilities."""

    tokens: list[str] = Field(description="Each token's text.")
    token_logprobs: list[float | None] = Field(description="Null for a prompt's first token.")
    top_logprobs: list[dict[str, float] | None] = Field(description="The likeliest, by text.")
    text_offset: list[int] = Field(description="Where each token starts, in characters.")


class FunctionDelta(BaseModel):
    """A call's function, or in a stream the next part of it."""

    name: str | None = if_given("In a stream, on each call's first chunk.")
    arguments: str = Field(description="A JSON object that fits its schema, unless it was cut.")


class ToolCallDelta(BaseModel):
    """A tool call, or in a stream the next part of it."""

    index: int | None = if_given("In a stream: which of the message's calls this is.")
    id: str | None = if_given("In a stream, on each call's first chunk.")
    type: Literal["function"] | None = if_given("In a stream, on each call's first chunk.")
    function: FunctionDelta = Field(description="What is called.")


class ChatCompletionMessage(BaseModel):
    """The assistant's message, or in a stream the next part of it."""

    role: Literal["assistant"] | None = if_given("In a stream, on each choice's first chunk.")
    content: str | None = Field(description="The text; null if there are only other parts.")
    reasoning: str | None = if_given("What the model thought first.")
    reasoning_content: str | None = if_given("The same, under the name that older clients read.")
    tool_calls: list[ToolCallDelta] | None = if_given("The tools that the model calls.")
    refusal: None = Field(description="Always null.")


class TgiDelta(ChatCompletionMessage):
    """A part of a message, in the shape that TGI's own client insists on."""

    tool_calls: None = Field(description="Only for TGI's `text_generation` client.")


class Choice(BaseModel):
    """One generated sequence."""

    index: int = Field(description="Counts `n` for each prompt.")
    text: str | None = if_given("Of a text completion.")
    message: ChatCompletionMessage | None = if_given("Of a chat.")
    delta: TgiDelta | ChatCompletionMessage | None = if_given("Of a streamed chat.")
    logprobs: ChatLogprobs | TextLogprobs | None = Field(description="If asked for.")
    finish_reason: FinishReason | None = Field(description="Null until the end.")


class CompletionReply(BaseModel):
    """A reply, or one chunk of a stream."""

    id: str = Field(description="The same in every chunk.")
    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"] = Field(
        description="What this is."
    )
    created: int = Field(description="Unix time.")
    model: str = Field(description="The served model.")
    system_fingerprint: str = Field(description="The server's version.")
    choices: list[Choice] = Field(description="Prompt by prompt.")
    usage: Usage | None = if_given("In a stream, only with `include_usage`.")
    memory: MemoryDetails | None = if_given("On the memory backend; in a stream, at the end.")
    warnings: list[str] | None = if_given("What was lost or not enforced; in a stream, at the end.")


class ModelCard(BaseModel):
    """A served model."""

    id: str = Field(description="The served model.")
    object: Literal["model"] = Field(description="What this is.")
    created: int = Field(description="Always 0.")
    owned_by: str = Field(description="Always `tokenmill`.")
    root: str = Field(description="The checkpoint.")
    parent: str | None = Field(description="For a LoRA adapter, the model that it adapts.")
    max_model_len: int = Field(description="The context, or an encoder's longest text.")
    task: Task = Field(description="What it does.")
    type: Literal["model"] = Field("model", description="For Anthropic's clients, as `object`.")
    display_name: str = Field(description="For Anthropic's clients, as `id`.")
    created_at: str = Field(
        "1970-01-01T00:00:00Z", description="For Anthropic's clients, as `created`."
    )


class ModelList(BaseModel):
    """The served models."""

    object: Literal["list"] = Field(description="What this is.")
    data: list[ModelCard] = Field(description="Each model under each name, and any adapters.")


class OpenAIError(BaseModel):
    """What went wrong."""

    message: str = Field(description="What went wrong, naming the field and its limit.")
    type: str = Field(description="`invalid_request_error`, `server_error` and the like.")
    param: str | None = Field(description="The field at fault.")
    code: str | None = Field(description="Such as `context_length_exceeded`.")


class OpenAIErrorBody(BaseModel):
    """An error, as OpenAI sends it."""

    error: OpenAIError = Field(description="The error.")
