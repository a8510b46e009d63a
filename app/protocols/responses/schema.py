"""The bodies of `/v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Discriminator, Field, Tag

from ...chat import MOST_TOOLS, CalledFunction, Function, ToolName
from ...service.inputs import MOST_MESSAGES, Detail
from ...service.outputs import MemoryDetails
from ...service.parameters import LARGEST, CommonParameters
from ...validation import Items, Lenient, if_given, option, text_or, words_or_picture

LONGEST_ID = 512  # another server's is a 404 like any other, and some are long


class InputText(BaseModel):
    """One part of a text."""

    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text"] = Field(
        description="Audio and files are refused."
    )
    text: str = Field(
        description="Joined to the other parts with nothing between. A refusal's is `refusal`.",
        validation_alias=AliasChoices("text", "refusal"),
    )


class InputImage(BaseModel):
    """A picture, for a vision model."""

    type: Literal["input_image"] = Field(description="What this is.")
    image_url: str | None = option("A `data:` URL. No address is fetched, and no `file_id` known.")
    detail: Detail | None = option("`low` scales it down to at most 256 tokens.")


InputPart: Any = words_or_picture(InputText, InputImage, "input_image")
Content: Any = text_or(Items[InputPart])


def text_of(content: str | list[InputText]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def has_pictures(content: str | list[InputPart]) -> bool:
    return isinstance(content, list) and InputImage in map(type, content)


class InputMessage(BaseModel):
    """One turn of the conversation."""

    role: Literal["system", "developer", "user", "assistant"] = Field(description="Who speaks.")
    content: Content = Field(description="Text, or a list of texts and pictures.")


class InputCall(CalledFunction):
    """A call from an earlier response."""

    type: Literal["function_call"] = Field(description="What this is.")
    call_id: str = Field(description="What its output refers to.")


class InputCallOutput(BaseModel):
    """The result of a call."""

    type: Literal["function_call_output"] = Field(description="What this is.")
    call_id: str = Field(description="The call that it answers.")
    output: Content = Field(description="Text, or a list of texts and pictures.")


class InputReasoning(BaseModel):
    """The reasoning of an earlier response."""

    type: Literal["reasoning"] = Field(description="What this is.")
    content: Items[InputText] | None = option("Its text.")


class ItemReference(BaseModel):
    """An item of a stored response."""

    type: Literal["item_reference"] | None = option("What this is.")
    id: str = Field(description="The item's.", max_length=LONGEST_ID)


def _kind_of_item(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    only_id = item.keys() - {"type"} == {"id"}
    return f"<{item.get('type') or ('item_reference' if only_id else 'message')}>"


InputItem = Annotated[
    Annotated[InputMessage, Tag("<message>")]
    | Annotated[InputCall, Tag("<function_call>")]
    | Annotated[InputCallOutput, Tag("<function_call_output>")]
    | Annotated[InputReasoning, Tag("<reasoning>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    Discriminator(
        _kind_of_item,
        "item_type",
        "`type` should be message, function_call, function_call_output, reasoning or "
        "item_reference",
    ),
]
Input: Any = text_or(Annotated[Items[InputItem], Field(max_length=MOST_MESSAGES)])


class ResponseTool(Function):
    """A function that the model may call."""

    type: Literal["function"] = Field(
        description="Hosted tools, such as `web_search`, are refused."
    )


class AllowedTool(Lenient):
    """One of `tools`, which may be called."""

    type: Literal["function"] = Field(description="Other kinds are refused.")
    name: ToolName = Field(description="Its name.")


class ResponseToolChoice(BaseModel):
    """One tool, or some."""

    type: Literal["function", "allowed_tools"] = Field(description="Which of the two.")
    name: ToolName | None = if_given("Of the one function, which is called exactly once.")
    mode: Literal["auto", "required"] | None = if_given("For `allowed_tools`.")
    tools: Items[AllowedTool] | None = if_given("For `allowed_tools`.", max_length=MOST_TOOLS)


ToolChoiceInput: Any = text_or(ResponseToolChoice, Literal["none", "auto", "required"])


class TextFormat(Lenient):
    """The form that the answer must have."""

    type: Literal["text", "json_object", "json_schema"] = Field(description="Which form.")
    schema_: dict[str, Any] | None = option("For `json_schema`.", alias="schema")
    strict: bool | None = option("Refuse a schema that cannot be enforced, rather than warn.")


class TextOptions(Lenient):
    """How the answer is written."""

    format: TextFormat | None = option("Constrain the answer.")


class ReasoningOptions(Lenient):
    """How the model reasons."""

    effort: str | None = option("As a chat's `reasoning_effort`.", max_length=32)


class ResponseBody(Lenient, CommonParameters):
    """A request for a response."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 16}]}
    )

    model: str | None = option("The served model's name; `default` does too.")
    input: Input = Field([], description="A user's text, or a list of items.")
    previous_response_id: str | None = option(
        "A stored response, whose conversation `input` goes on.", max_length=LONGEST_ID
    )
    store: bool | None = option("False keeps the server from storing this response.")
    instructions: str | None = option("A system message, for this response alone.")
    max_output_tokens: int | None = option("Default: the context.", ge=1, le=LARGEST)
    stream: bool | None = option("Answer with server-sent events.")
    text: TextOptions | None = option("How the answer is written.")
    reasoning: ReasoningOptions | None = option("How the model reasons.")
    tools: Items[ResponseTool] | None = option("Functions to call.", max_length=MOST_TOOLS)
    tool_choice: ToolChoiceInput | None = option("`auto` by default.")
    parallel_tool_calls: bool | None = option("False allows at most one call.")
    metadata: dict[str, str] | None = option("Given back as it is.", max_length=16)


Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(BaseModel):
    """The text of a message, or of reasoning."""

    type: Literal["output_text", "reasoning_text"] = Field(description="Which of the two.")
    text: str = Field(description="The text.")
    annotations: list[None] | None = if_given("Of a message; always empty.")


class OutputItem(BaseModel):
    """The reasoning, the message, or one call."""

    type: Literal["reasoning", "message", "function_call"] = Field(description="Which of them.")
    id: str = Field(description="What its events, and an `item_reference`, refer to.")
    status: Status = Field(description="`incomplete` if the output was cut within it.")
    role: Literal["assistant"] | None = if_given("Of a message.")
    content: list[OutputText] | None = if_given("Of a message, or of reasoning.")
    summary: list[None] | None = if_given("Of reasoning; always empty.")
    call_id: str | None = if_given("Of a call: what its output must refer to.")
    name: str | None = if_given("Of a call.")
    arguments: str | None = if_given("Of a call: a JSON object that fits its schema.")


class ResponseUsage(BaseModel):
    """Counts of tokens."""

    input_tokens: int = Field(description="In the prompt.")
    input_tokens_details: dict[str, int] = Field(description="`cached_tokens` were not computed.")
    output_tokens: int = Field(description="Reasoning included.")
    output_tokens_details: dict[str, int] = Field(description="`reasoning_tokens`.")
    total_tokens: int = Field(description="Input plus output.")


class ModelResponse(BaseModel):
    """A response."""

    id: str = Field(description="What it is stored under.")
    object: Literal["response"] = Field("response", description="What this is.")
    created_at: int = Field(description="Unix time.")
    model: str = Field(description="The served model.")
    status: Status = Field("in_progress", description="`incomplete` if the output was cut.")
    incomplete_details: dict[str, str] | None = option("The `reason`: `max_output_tokens`.")
    error: None = option("Always null; a failure has a status of its own.")
    output: list[OutputItem] = Field([], description="Reasoning, a message and calls, in order.")
    usage: ResponseUsage | None = option("Null until the end.")
    store: bool = Field(description="Whether it is stored, once it has ended.")
    previous_response_id: str | None = Field(description="As asked.")
    instructions: str | None = Field(description="As asked.")
    max_output_tokens: int | None = Field(description="As asked.")
    metadata: dict[str, str] | None = Field(description="As asked.")
    tools: list[ResponseTool] = Field(description="As asked.")
    tool_choice: str | ResponseToolChoice = Field(description="As asked.")
    parallel_tool_calls: bool = Field(description="As asked.")
    memory: MemoryDetails | None = if_given("On the memory backend.")
    warnings: list[str] | None = if_given("What was lost or not enforced.")
