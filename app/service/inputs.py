"""The forms of `inputs`, with the messages of a conversation, and the prompts that they become."""

import base64
import os
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    model_validator,
)

from ..chat import PICTURE, Conversation, EarlierCall, Message
from ..contracts import Floats
from ..errors import InvalidRequestError
from ..pictures import Picture, is_image
from ..validation import Items, Strict, option, unsupported, words_or_picture
from .calls import Prompt
from .parameters import Parameters, TokenId

MOST_MESSAGES = 4096
MOST_CALLS = 1024  # in one message


class TextPart(BaseModel):
    """One part of a message's content."""

    type: Literal["text", "refusal"] = Field(description="Audio and files are refused.")
    text: str = Field(
        description="Joined to the other parts with nothing between. A refusal's is `refusal`.",
        validation_alias=AliasChoices("text", "refusal"),
    )


Detail = Literal["auto", "low", "high", "original"]


def _is_object(source: Any) -> bool:
    """Whether it is a picture in a form that only a program can give, and no JSON."""
    return isinstance(source, os.PathLike) or is_image(source)


def _source(given: Any) -> Any:
    if not (isinstance(given, str) or _is_object(given)):
        raise ValueError("should be a `data:` URL")
    return given


class ImageUrl(BaseModel):
    """Where a picture is."""

    url: Annotated[Any, PlainValidator(_source, json_schema_input_type=str)] = Field(
        description="A `data:` URL of a JPEG, PNG, WebP, GIF or BMP file. No address is fetched."
    )
    detail: Detail | None = option("`low` scales it down to at most 256 tokens.")

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"url": given}


class PicturePart(BaseModel):
    """A picture, for a vision model."""

    type: Literal["image_url"] = Field(description="What this is.")
    image_url: ImageUrl = Field(description="The picture.")


def _in_openais_form(part: Any) -> Any:
    """Programs also give a part bare, or in the form that transformers takes."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type") == "image":
        given = [part[key] for key in ("image", "url", "path") if key in part]
        part = {"type": "image_url", "image_url": given[0]} if given else part
    if isinstance(part, dict) and part.get("type", "text") not in ("text", "refusal", "image_url"):
        reason = f"a part of type {part['type']!r:.64} is not supported; send text or image_url"
        raise unsupported(reason)
    return {"type": "image_url", "image_url": part} if _is_object(part) else part


_OpenAIPart: Any = words_or_picture(TextPart, PicturePart, "image_url")
ContentPart = Annotated[_OpenAIPart, BeforeValidator(_in_openais_form)]


def _text_or_parts(content: Any) -> str:
    return "<parts>" if isinstance(content, list) else "<text>"


class ChatMessage(BaseModel):
    """One turn of a conversation. Its other keys, such as `name`, reach the template too."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(
        description="`developer` counts as `system`, unless the template knows it."
    )
    content: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[list[ContentPart], Tag("<parts>"), Field(fail_fast=True)],
        Discriminator(_text_or_parts),
    ] = Field(description="Text, or a list of texts and pictures. The assistant's may be null.")
    tool_calls: Items[EarlierCall] | None = option("The assistant's.", max_length=MOST_CALLS)
    tool_call_id: str | None = option("Of a `tool` message: the call that it answers.")

    @model_validator(mode="before")
    @classmethod
    def _by_role(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("function_call"):
            raise ValueError("`function_call` is not supported; send `tool_calls`")
        if given.get("role") != "assistant" and given.get("tool_calls"):
            raise ValueError("only the assistant can have `tool_calls`")
        silent = given.get("role") == "assistant" and given.get("content") in (None, "", [])
        return given | {"content": given.get("refusal") or ""} if silent else given

    def message(self) -> Message:
        content, pictures = self.content, []
        if not isinstance(content, str):
            urls = [part.image_url for part in content if isinstance(part, PicturePart)]
            pictures = [Picture(each.url, each.detail == "low") for each in urls]
            content = "".join(x.text if isinstance(x, TextPart) else PICTURE for x in content)
        others = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        if not self.tool_calls:  # templates ask whether the key is there
            others.pop("tool_calls", None)
        return Message(self.role, content, others, pictures)


Messages = Annotated[
    list[ChatMessage], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
]


class PackedEmbeddings(Strict):
    """A prompt's embeddings, in far fewer bytes than JSON numbers take."""

    embeddings: str = Field(
        description="A safetensors file in base64, with one tensor: [1, tokens, hidden] or "
        "[tokens, hidden]."
    )


def _some(item: Any) -> Any:
    """A list that stops at its first bad item, rather than reporting on millions."""
    return Annotated[list[item], Field(min_length=1, fail_fast=True, strict=True)]


def form_of(inputs: Any) -> str | None:
    """Tell the forms apart by their first items, so that an error speaks of one form only."""
    depth = 0
    while isinstance(inputs, list) and inputs:
        inputs, depth = inputs[0], depth + 1
    forms: dict[tuple[type, int], str] = {
        (str, 0): "<text>",
        (str, 1): "<texts>",
        (int, 1): "<ids>",
        (int, 2): "<id lists>",
        (dict, 0): "<packed>",
        (dict, 1): "<conversation>",
        (dict, 2): "<conversations>",
        (float, 3): "<embeddings>",
        (int, 3): "<embeddings>",
    }
    return forms.get((type(inputs), depth))


def _forms(wanted: str, *members: tuple[str, Any]) -> Any:
    union: Any = Annotated[members[0][1], Tag(members[0][0])]
    for tag, kind in members[1:]:
        union = union | Annotated[kind, Tag(tag)]
    message = f"should be {wanted}, and not empty"
    return Annotated[union, Discriminator(form_of, "inputs_form", message)]


_TEXT_FORMS = (
    ("<text>", str),
    ("<texts>", _some(str)),
    ("<ids>", _some(TokenId)),
    ("<id lists>", _some(_some(TokenId))),
)
TextInputs: Any = _forms("text or token ids, or a list of either", *_TEXT_FORMS)
Inputs: Any = _forms(
    "text, token ids or messages, a list of one of those, or embeddings [1, tokens, hidden]",
    *_TEXT_FORMS,
    ("<conversation>", Messages),
    ("<conversations>", _some(Messages)),
    ("<embeddings>", Annotated[_some(_some(_some(float))), Field(max_length=1)]),
    ("<packed>", PackedEmbeddings),
)


class GenerateBody(Strict):
    """What to generate from, and how."""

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
    model: str | None = option("Ignored, as TGI does: one model is served.")
    options: dict[str, Any] | None = option("The Inference API's `wait_for_model`; ignored.")


def conversation(messages: list[ChatMessage]) -> Conversation:
    return Conversation([each.message() for each in messages])


def to_prompts(inputs: Any) -> tuple[list[Prompt], bool]:
    """The prompts in validated `inputs`, and whether they came as a list of prompts."""
    if isinstance(inputs, PackedEmbeddings):
        return [_unpack(inputs.embeddings)], False
    if isinstance(inputs, str) or isinstance(inputs[0], int):
        return [inputs], False
    if isinstance(inputs[0], ChatMessage):
        return [conversation(inputs)], False
    if isinstance(inputs[0], str) or isinstance(inputs[0][0], int):
        return inputs, True
    if isinstance(inputs[0][0], ChatMessage):
        return [conversation(messages) for messages in inputs], True
    if len({len(row) for row in inputs[0]}) > 1:
        raise InvalidRequestError.about("{inputs} as embeddings must have rows of one width")
    with np.errstate(over="ignore"):
        return [np.array(inputs[0], dtype=np.float32)], False


def _unpack(text: str) -> Floats:
    from safetensors.torch import load

    try:
        (tensor,) = load(base64.b64decode(text)).values()
    except Exception as error:
        raise InvalidRequestError.about(
            "{field} must be the base64 of a safetensors file with one tensor", "inputs.embeddings"
        ) from error
    rows = tensor[0] if tensor.dim() == 3 and len(tensor) == 1 else tensor
    if rows.dim() != 2 or not rows.is_floating_point() or rows.element_size() < 2:
        raise InvalidRequestError.about(
            "{field} must be floats shaped [1, tokens, hidden], got {dtype} {shape}",
            "inputs.embeddings",
            dtype=tensor.dtype,
            shape=list(tensor.shape),
        )
    return rows.float().numpy()
