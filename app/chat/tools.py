"""Tools and their calls as OpenAI defines them, and which of them the model may or must call."""

import secrets
import string
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator
from pydantic_core import from_json

from ..errors import InvalidRequestError
from ..grammar.compiler import check_size, refusal, refusing_bad_schemas
from ..grammar.schemas import Schema, enforceable
from ..grammar.shapes import Shape, outline
from ..grammar.values import is_bare_key
from ..validation import Items, option

NAME_CHARACTER = r"[A-Za-z0-9_.:/-]"  # of a tool's name

MOST_TOOLS = 128
UNPARSED = "unparsed_arguments"
ToolName = Annotated[str, Field(pattern=f"^{NAME_CHARACTER}{{1,128}}$")]


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call."""

    name: str
    schema: Schema  # of its arguments, in the form that llguidance enforces
    shape: Shape | None  # the same; None if only llguidance can compile it
    unenforced: Sequence[str]
    strict: bool

    @classmethod
    def of(cls, name: str, parameters: Schema | None, strict: bool) -> "Tool":
        """Raises ValueError if the parameters are not those of an object."""
        schema: Schema = {"type": "object"} | (parameters or {"properties": {}})
        if schema["type"] not in ("object", ["object"]):
            raise ValueError("its parameters must have the type object")
        schema, notes = enforceable(schema)
        if found := outline(schema):
            return cls(name, schema, found.shape, [*notes, *found.unenforced], strict)
        return cls(name, schema, None, notes, strict)

    @property
    def fits_key_values(self) -> bool:
        """Whether each key can stand without quotes, and alone tells the shape of its value."""
        if not self.shape or len(self.shape.objects) > 1:
            return False
        (arguments,) = self.shape.objects
        return not arguments.patterned and all(map(is_bare_key, arguments.declared))


@dataclass(frozen=True, slots=True, eq=False)
class Toolbox:
    """A request's tools, with its choice among them."""

    definitions: Sequence[dict[str, Any]]  # all of them, as chat templates take them
    allowed: Sequence[Tool]
    required: bool
    parallel: bool


class Function(BaseModel):
    """A function that the model may call."""

    name: ToolName = Field(description="Up to 128 letters, digits and `_.:/-`.")
    description: str | None = option("What it does, for the model.")
    parameters: dict[str, Any] | None = option(
        "The JSON Schema of its arguments; without one it takes none.",
        validation_alias=AliasChoices("parameters", "arguments"),  # the second is TGI's
    )
    strict: bool | None = option("Refuse a schema that cannot be enforced, rather than warn.")


class FunctionTool(BaseModel):
    """A tool."""

    type: Literal["function"] = Field("function", description="Other kinds are refused.")
    function: Function = Field(description="The function.")


class FunctionName(BaseModel):
    """A reference to one of `tools`."""

    name: ToolName = Field(description="Its name.")


class NamedTool(BaseModel):
    """A choice of one tool, which is called exactly once."""

    type: Literal["function"] = Field("function", description="Other kinds are refused.")
    function: FunctionName = Field(description="The function.")


class ToolSubset(BaseModel):
    """Some of `tools`."""

    mode: Literal["auto", "required"] = Field(description="As for `tool_choice`.")
    tools: Items[NamedTool] = Field(
        description="Those that may be called.", min_length=1, max_length=MOST_TOOLS
    )


class AllowedTools(BaseModel):
    """A choice of some tools. The model still sees all, so the prompt stays cached."""

    type: Literal["allowed_tools"] = Field(description="What this is.")
    allowed_tools: ToolSubset = Field(description="The tools.")


def _form_of_choice(choice: Any) -> str:
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "<word>" if isinstance(choice, str) else "<some>" if kind == "allowed_tools" else "<one>"


Tools = Annotated[Items[FunctionTool], Field(max_length=MOST_TOOLS)]
ToolChoice = Annotated[
    Annotated[ToolName, Tag("<word>")]
    | Annotated[NamedTool, Tag("<one>")]
    | Annotated[AllowedTools, Tag("<some>")],
    Discriminator(_form_of_choice),
]


class ChatParameters(BaseModel):
    """The parameters that shape a conversation's response."""

    tools: Tools | None = option("Functions that the model may call.")
    tool_choice: ToolChoice | None = option(
        "`auto`, the default; `none`; `required`; one tool; or `allowed_tools`."
    )
    parallel_tool_calls: bool | None = option("False allows at most one call.")
    separate_reasoning: bool | None = option(
        "Give reasoning apart from the text; by default on `/v1`, with `tools`, and where the "
        "text would not show its tags."
    )


class CalledFunction(BaseModel):
    """The function of an earlier call."""

    model_config = ConfigDict(from_attributes=True)  # so that a reply's own calls can be sent back

    name: str = Field(description="Its name.")
    arguments: dict[str, Any] = Field(
        {},
        description="A JSON object, or its text. Any other text, such as that of a cut call, "
        f"reaches the model as the one argument `{UNPARSED}`.",
        json_schema_extra={"type": ["object", "string"]},
    )

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, given: Any) -> Any:
        """Chat templates take an object. Completing a cut one would show a call never made."""
        if not isinstance(given, str):
            return {} if given is None else given
        with suppress(ValueError):
            parsed = from_json(given.strip() or "{}", allow_inf_nan=False)
            if isinstance(parsed, dict | None):
                return parsed or {}
        return {UNPARSED: given}


class EarlierCall(BaseModel):
    """A call that the assistant made."""

    model_config = ConfigDict(from_attributes=True)

    id: str | None = option("What its result gives as `tool_call_id`.")
    type: Literal["function"] = Field("function", description="Other kinds are refused.")
    function: CalledFunction = Field(description="What was called.")


def toolbox(given: ChatParameters) -> Toolbox | None:
    """The tools that the model is told of. With none that it may call, it is told of none."""
    functions = {tool.function.name: tool.function for tool in given.tools or ()}
    if len(functions) < len(given.tools or ()):
        raise InvalidRequestError.about("{tools} must have different names")
    choice = given.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise InvalidRequestError.about("{tool_choice} needs {tools}")
    parallel = given.parallel_tool_calls is not False
    if isinstance(choice, AllowedTools):
        subset = choice.allowed_tools
        names, required = [tool.function.name for tool in subset.tools], subset.mode == "required"
    elif choice in ("auto", "required"):
        names, required = list(functions), choice == "required"
    else:  # TGI also takes a bare name
        names = [choice if isinstance(choice, str) else choice.function.name]
        required, parallel = True, False
    if unknown := [name for name in names if name not in functions]:
        raise InvalidRequestError.about(
            "{tool_choice} names {name!r}, which is not among {tools}", name=unknown[0]
        )
    definitions = [tool.model_dump(exclude_none=True) for tool in given.tools or ()]
    check_size(definitions, "tools")
    places = {name: place for place, name in enumerate(functions)}
    allowed = [_tool(functions[name], places[name]) for name in dict.fromkeys(names)]
    return Toolbox(definitions, allowed, required, parallel)


def _tool(function: Function, place: int) -> Tool:
    field = f"tools.{place}"
    with refusing_bad_schemas(field):
        tool = Tool.of(function.name, function.parameters, bool(function.strict))
    if tool.strict and tool.unenforced:
        raise refusal(f"`strict` is true, and this cannot be enforced: {tool.unenforced[0]}", field)
    return tool


class FunctionCall(BaseModel):
    """The function that a model calls."""

    name: str = Field(description="One of `tools`.")
    arguments: str = Field(description="A JSON object that fits its schema, unless it was cut.")


class ToolCall(BaseModel):
    """A call of a tool, as OpenAI gives it and as a conversation takes it back."""

    id: str = Field(description="Nine letters and digits, which any chat template takes.")
    type: Literal["function"] = Field(description="What this is.")
    function: FunctionCall = Field(description="What is called.")


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
