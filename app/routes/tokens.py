"""The tokenizer, for clients that count or build token ids."""

from functools import partial

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field

from ..protocols.openai import chat_call
from ..protocols.openai.schema import ChatBody
from ..service.inputs import conversation
from ..service.parameters import Parameters, TokenId
from ..service.tokens import MOST_CHARACTERS, TokenSpan
from ..validation import Strict, option
from .bodies import LlmDependency, json_response, json_router
from .errors import documented

router = json_router("tokens")

MOST_IDS = 1_000_000


class TokenizeBody(Strict):
    """A text to tokenize."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": "Hello, world"}]})

    inputs: str = Field(description="Any text.", max_length=MOST_CHARACTERS)
    parameters: Parameters | None = option(
        "Those for languages and chats apply; `truncate` does not."
    )
    stream: bool | None = option("Ignored, as TGI does.")


class TokenizedChat(BaseModel):
    """A conversation as the model reads it."""

    tokenize_response: list[TokenSpan] = Field(description="As from `/tokenize`.")
    templated_text: str = Field(description="The prompt.")


class DetokenizeBody(Strict):
    """Token ids to turn into text."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"ids": [100, 101, 102]}]})

    ids: list[TokenId] = Field(description="Token ids.", max_length=MOST_IDS, fail_fast=True)
    skip_special_tokens: bool | None = option("Leave out markers; true by default.")


class Detokenized(BaseModel):
    """The text of some token ids."""

    text: str = Field(description="The decoded text.")


@router.post("/tokenize", response_model=list[TokenSpan], responses=documented())
async def tokenize(body: TokenizeBody, request: Request, llm: LlmDependency) -> Response:
    """The tokens that `/generate` would give the model for this text."""
    llm.lifecycle.check_ready()
    _, spans = await llm.tokenize(body.inputs, body.parameters, request.state.owner)
    return await llm.workers.run(request.state.owner, partial(json_response, spans))


@router.post("/chat_tokenize", response_model=TokenizedChat, responses=documented())
async def chat_tokenize(body: ChatBody, request: Request, llm: LlmDependency) -> Response:
    """The text that the chat template makes of these messages, and its tokens."""
    llm.lifecycle.check_ready()
    chat, parameters = conversation(body.messages), chat_call(body).parameters
    text, spans = await llm.tokenize(chat, parameters, request.state.owner)
    content = {"tokenize_response": spans, "templated_text": text}
    return await llm.workers.run(request.state.owner, partial(json_response, content))


@router.post("/detokenize", responses=documented())
async def detokenize(body: DetokenizeBody, request: Request, llm: LlmDependency) -> Detokenized:
    """The text of these token ids."""
    llm.lifecycle.check_ready()
    skip = body.skip_special_tokens is not False
    return Detokenized(text=await llm.detokenize(body.ids, skip, request.state.owner))
