"""The bodies of `/v1/messages`. Within a block or a tool, hints such as `cache_control` pass."""

from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from ...chat import ToolName
from ...service.inputs import MOST_MESSAGES
from ...service.outputs import MemoryDetails
from ...service.parameters import LARGEST, CommonParameters, StopString
from ...validation import Items, Lenient, if_given, option, text_or, unsupported

MOST_DECLARED_TOOLS = 2048  # with the deferred ones, which the model is not told of
MOST_BLOCKS = 4 * MOST_MESSAGES  # in all the messages together

# These start with Anthropic's own words, at which Claude Code drops the block and goes on.
_UNREADABLE = {
    "image": "Could not process image: only the user's turns and tools' results can have pictures",
    "document": "Could not process PDF or other `document`: send its text as a `text` block",
}


def _blocks(*classes: type[BaseModel]) -> Any:
    """A text, or a list of blocks of these classes. Any other is refused by its type's name."""
    tags = {
        kind: f"<{each.__name__}>"
        for each in classes
        for kind in get_args(each.model_fields["type"].annotation)
    }

    def known(block: Any) -> Any:
        kind = block.get("type") if isinstance(block, dict) else None
        if not isinstance(kind, str):
            raise ValueError("should be an object with a `type`")
        if kind not in tags:
            other = f"a block of type {kind!r:.64} is not supported here; send {' or '.join(tags)}"
            raise unsupported(_UNREADABLE.get(kind, other))
        return block

    block: Any = classes[0]
    if classes[1:]:
        union = reduce(or_, [Annotated[each, Tag(f"<{each.__name__}>")] for each in classes])
        block = Annotated[union, Discriminator(lambda given: tags[given["type"]])]
    checked: Any = Annotated[block, BeforeValidator(known)]
    return text_or(Annotated[Items[checked], Field(max_length=MOST_BLOCKS)])


class TextBlock(BaseModel):
    """Some text."""

    type: Literal["text"] = Field(description="What this is.")
    text: str = Field(description="The text.")


class ImageSource(BaseModel):
    """Where a picture is."""

    type: Literal["base64", "url", "file"] = Field(description="A `file` is refused.")
    data: str | None = option("For `base64`: a JPEG, PNG, WebP, GIF or BMP file.")
    url: str | None = option("For `url`: a `data:` URL. No address is fetched.")


class ImageBlock(BaseModel):
    """A picture, for a vision model."""

    type: Literal["image"] = Field(description="What this is.")
    source: ImageSource = Field(description="The picture.")


class ThinkingBlock(BaseModel):
    """What the model thought."""

    type: Literal["thinking"] = Field(description="What this is.")
    thinking: str = Field(description="Empty if its `display` was `omitted`.")
    signature: str | None = option("It holds thinking that was omitted, and proves nothing.")


class RedactedBlock(BaseModel):
    """Thinking that another server encrypted, which is left out with a warning."""

    type: Literal["redacted_thinking"] = Field(description="What this is.")


class ToolUseBlock(BaseModel):
    """A call of a tool."""

    type: Literal["tool_use"] = Field(description="What this is.")
    id: str = Field(description="What its result gives as `tool_use_id`.")
    name: str = Field(description="The tool.")
    input: dict[str, Any] = Field(description="It fits the tool's schema, unless it was cut.")


class ToolReferenceBlock(BaseModel):
    """A deferred tool that a search has found. The model is told of it from then on."""

    type: Literal["tool_reference"] = Field(description="What this is.")
    tool_name: str = Field(description="One of `tools`.")


ResultContent: Any = _blocks(TextBlock, ImageBlock, ToolReferenceBlock)


class ToolResultBlock(BaseModel):
    """The result of a call."""

    type: Literal["tool_result"] = Field(description="What this is.")
    tool_use_id: str = Field(description="The call that it answers.")
    content: ResultContent | None = option("Text, or a list of blocks.")
    is_error: bool | None = option("The model then reads it after `Error: `.")
    status: Literal["completed", "failed"] | None = option("`failed` is as `is_error`.")


class ChangedTool(BaseModel):
    """A reference to one of `tools`."""

    type: Literal["tool_reference"] = Field(description="Other kinds are refused.")
    name: str = Field(description="Its name.")


class ToolChangeBlock(BaseModel):
    """A tool that is offered, or withdrawn, within the conversation."""

    type: Literal["tool_addition", "tool_removal"] = Field(description="Which of the two.")
    tool: ChangedTool = Field(description="The tool.")


class Effort(Lenient):
    """How hard the model reasons."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = option(
        "For a chat template that reads `reasoning_effort`."
    )


SystemPrompt: Any = _blocks(TextBlock)
UserContent: Any = _blocks(TextBlock, ImageBlock, ToolResultBlock)
AssistantContent: Any = _blocks(TextBlock, ThinkingBlock, RedactedBlock, ToolUseBlock)
SystemContent: Any = _blocks(TextBlock, ToolChangeBlock)


class UserTurn(BaseModel):
    """The user's words, and the results of calls."""

    role: Literal["user"] = Field(description="Who speaks.")
    content: UserContent = Field(description="Text, or a list of blocks.")


class AssistantTurn(BaseModel):
    """An earlier reply. As the last message, it is continued."""

    role: Literal["assistant"] = Field(description="Who speaks.")
    content: AssistantContent = Field(description="Text, or a list of blocks.")


class SystemTurn(BaseModel):
    """An instruction within the conversation."""

    role: Literal["system"] = Field(description="Who speaks.")
    content: SystemContent = Field("", description="Text, or a list of blocks.")
    clear_at: Literal["next_user_message", "never"] | None = option("When its text is left out.")
    output_config: Effort | None = option("The last one overrides the request's.")


def _role(turn: Any) -> str | None:
    return f"<{turn.get('role')}>" if isinstance(turn, dict) else None


Turn = Annotated[
    Annotated[UserTurn, Tag("<user>")]
    | Annotated[AssistantTurn, Tag("<assistant>")]
    | Annotated[SystemTurn, Tag("<system>")],
    Discriminator(_role, "role", "`role` should be user, assistant or system"),
]


class CustomTool(BaseModel):
    """A tool that the caller runs."""

    type: Literal["custom"] | None = option("Anthropic's own, such as `web_search`, are refused.")
    name: ToolName = Field(description="Up to 128 letters, digits and `_.:/-`.")
    description: str | None = option("What it does, for the model.")
    input_schema: dict[str, Any] = Field(description="The JSON Schema of its input.")
    input_examples: Items[dict[str, Any]] | None = option(
        "Added to the description.", max_length=20
    )
    strict: bool | None = option("Refuse a schema that cannot be enforced, rather than warn.")
    defer_loading: bool | None = option("Hide it until a message refers to it.")
    allowed_callers: Items[Literal["direct"]] | None = option("Only the model calls tools here.")

    @model_validator(mode="before")
    @classmethod
    def _is_custom(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, "custom"):
            raise unsupported(
                f"a tool of type {kind!r:.64} is not supported; "
                "define one that you run yourself, with an `input_schema`"
            )
        return given


class ToolUseChoice(BaseModel):
    """Whether the model must call a tool."""

    type: Literal["auto", "any", "tool", "none"] = Field(description="`tool` is called once.")
    name: ToolName | None = option("For `tool`.")
    disable_parallel_tool_use: bool | None = option("Allow at most one call.")


class ThinkingConfig(BaseModel):
    """Whether the model reasons first."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = Field(
        description="The first two turn it on, and the others off."
    )
    budget_tokens: int | None = option("The thinking is closed after this many.", ge=1, le=LARGEST)
    display: Literal["summarized", "omitted", "updates", "titles"] | None = option(
        "`omitted` gives a block with no text. With the others it is whole."
    )


class OutputFormat(BaseModel):
    """The form that the answer must have."""

    type: Literal["json_schema"] = Field(description="What this is.")
    schema_: dict[str, Any] = Field(description="A JSON Schema.", alias="schema")


class OutputConfig(Effort):
    """How the answer is written."""

    format: OutputFormat | None = option("Constrain the answer.")


class KeptTurns(BaseModel):
    """The turns whose thinking the model is shown."""

    type: Literal["thinking_turns", "all"] = Field(description="The last few, or all.")
    value: int = Field(1, description="How many, for `thinking_turns`.", ge=1)


Keep: Any = text_or(KeptTurns, Literal["all"])


class ContextEdit(BaseModel):
    """A rule for what is left out of the conversation."""

    type: Literal["clear_thinking_20251015"] = Field(description="Other edits are refused.")
    keep: Keep = Field(KeptTurns(type="thinking_turns", value=1), description="Whose stays.")


class ContextManagement(BaseModel):
    """What is left out of the conversation."""

    edits: Items[ContextEdit] = Field([], description="The rules.", max_length=8)


class MessagesBody(Lenient, CommonParameters):
    """A conversation, and how to answer it."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}]
        }
    )

    model: str | None = option("An adapter's name, or the model's; any `claude-` name does too.")
    messages: Items[Turn] = Field(
        description="The conversation.", min_length=1, max_length=MOST_MESSAGES
    )
    system: SystemPrompt | None = option("Text, or a list of text blocks.")
    max_tokens: int | None = option(
        "Lowered to what fits, which is the default. 0 only caches the prompt.", ge=0, le=LARGEST
    )
    top_p: float | None = option("Sample among the likeliest with this mass.", ge=0, le=1)
    stop_sequences: Items[StopString] | None = option("End before any of these strings.")
    stream: bool | None = option("Answer with server-sent events.")
    tools: Items[CustomTool] | None = option("Tools to call.", max_length=MOST_DECLARED_TOOLS)
    tool_choice: ToolUseChoice | None = option("`auto` by default.")
    thinking: ThinkingConfig | None = option("Off by default, if the model has a switch for it.")
    output_config: OutputConfig | None = option("How the answer is written.")
    output_format: OutputFormat | None = option("The earlier name of `output_config.format`.")
    context_management: ContextManagement | None = option("Only thinking can be cleared.")

    @field_validator("messages", mode="before")
    @classmethod
    def _few_enough_blocks(cls, given: Any) -> Any:
        """Count them before each becomes an object, which takes far more than its bytes."""

        def contents(items: Any) -> list[Any]:
            found = (each.get("content") for each in items if isinstance(each, dict))
            return [block for content in found if isinstance(content, list) for block in content]

        blocks = contents(given) if isinstance(given, list) else []
        if len(blocks) > MOST_BLOCKS or len(blocks) + len(contents(blocks)) > MOST_BLOCKS:
            raise ValueError(f"should have at most {MOST_BLOCKS} blocks in all")
        return given


StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class MessageUsage(BaseModel):
    """Counts of tokens. The first three add up to the prompt."""

    input_tokens: int = Field(description="Of the prompt, those that were computed.")
    cache_read_input_tokens: int = Field(description="Those that came from the prefix cache.")
    cache_creation_input_tokens: int = Field(0, description="Always 0: caching costs nothing.")
    output_tokens: int = Field(description="Thinking included.")
    output_tokens_details: dict[str, int] | None = if_given("`thinking_tokens`, at the end.")


class MessageReply(BaseModel):
    """The model's message."""

    id: str = Field(description="Nothing is stored under it.")
    type: Literal["message"] = Field("message", description="What this is.")
    role: Literal["assistant"] = Field("assistant", description="Who speaks.")
    model: str = Field(description="The served model, or the adapter.")
    content: list[ThinkingBlock | TextBlock | ToolUseBlock] = Field([], description="In order.")
    stop_reason: StopReason | None = option("Calls are whole only with `tool_use`.")
    stop_sequence: str | None = option("The one that ended it.")
    usage: MessageUsage = Field(description="Counts of tokens.")
    memory: MemoryDetails | None = if_given("On the memory backend; streamed in `message_delta`.")
    warnings: list[str] | None = if_given("What was lost or not enforced; streamed likewise.")


class TokenCount(BaseModel):
    """The size of a prompt."""

    input_tokens: int = Field(description="With the system prompt, the tools and the template.")
    warnings: list[str] | None = if_given("What was left out, or had no effect.")


class AnthropicError(BaseModel):
    """What went wrong."""

    type: str = Field(description="`invalid_request_error`, `api_error` and the like.")
    message: str = Field(description="What went wrong, naming the field and its limit.")
    details: dict[str, str] | None = if_given("An `error_code` that Anthropic's client acts on.")


class AnthropicErrorBody(BaseModel):
    """An error, as Anthropic sends it."""

    type: Literal["error"] = Field("error", description="What this is.")
    error: AnthropicError = Field(description="The error.")
