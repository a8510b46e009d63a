"""The tokenizer, for clients that count or build token ids."""

import asyncio
from itertools import accumulate

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from ..service.checks import at_most, check_ids
from ..service.model import Model
from ..service.parameters import Parameters, Strict, TokenId, option
from ..service.prompts import prompt_text
from ..text.chat import Conversation
from .errors import documented
from .inputs import conversation
from .openai_schema import ChatBody
from .plumbing import ServiceDependency, json_response, json_router

router = json_router("tokens")

MOST_CHARACTERS = 1_000_000
MOST_IDS = 1_000_000


class TokenizeBody(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": "Hello, world"}]})

    inputs: str = Field(description="Any text.", max_length=MOST_CHARACTERS)
    parameters: Parameters | None = option("Checked, and otherwise ignored, as TGI does.")
    stream: bool | None = option("Ignored, as TGI does.")


class TokenSpan(BaseModel):
    id: int = Field(description="Its place in the vocabulary.")
    text: str = Field(description="Its slice of the text; empty for a token that was added.")
    start: int = Field(description="Offset in UTF-8 bytes.")
    stop: int = Field(description="Offset in UTF-8 bytes.")


class TokenizedChat(BaseModel):
    tokenize_response: list[TokenSpan] = Field(description="As from `/tokenize`.")
    templated_text: str = Field(description="The prompt.")


class DetokenizeBody(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"ids": [100, 101, 102]}]})

    ids: list[TokenId] = Field(description="Token ids.", max_length=MOST_IDS, fail_fast=True)
    skip_special_tokens: bool | None = option("Leave out markers; true by default.")


class Detokenized(BaseModel):
    text: str = Field(description="The decoded text.")


def token_spans(model: Model, prompt: str | Conversation) -> tuple[str, list[dict[str, object]]]:
    """The text that the model would read, and its tokens."""
    text, plain = prompt_text(model, prompt)
    at_most("the number of characters", len(text), MOST_CHARACTERS, "for tokenizing")
    offsets = [0, *accumulate(len(character.encode()) for character in text)]
    return text, [
        {"id": token, "text": text[start:end], "start": offsets[start], "stop": offsets[end]}
        for token, start, end in model.codec.encode_with_spans(text, plain)
    ]


@router.post("/tokenize", response_model=list[TokenSpan], responses=documented())
async def tokenize(body: TokenizeBody, service: ServiceDependency) -> Response:
    """The tokens that `/generate` would give the model for this text."""
    model = service.model
    return await asyncio.to_thread(lambda: json_response(token_spans(model, body.inputs)[1]))


@router.post("/chat_tokenize", response_model=TokenizedChat, responses=documented())
async def chat_tokenize(body: ChatBody, service: ServiceDependency) -> Response:
    """The text that the chat template makes of these messages, and its tokens."""
    model = service.model

    def respond() -> Response:
        text, spans = token_spans(model, conversation(body.messages))
        return json_response({"tokenize_response": spans, "templated_text": text})

    return await asyncio.to_thread(respond)


@router.post("/detokenize", responses=documented())
async def detokenize(body: DetokenizeBody, service: ServiceDependency) -> Detokenized:
    """The text of these token ids."""
    codec, vocabulary = service.model.codec, service.model.backend.limits.vocabulary

    def decode() -> str:
        check_ids("ids", body.ids, max(vocabulary, codec.size))
        skipped = frozenset() if body.skip_special_tokens is False else codec.special
        return codec.decode([token for token in body.ids if token not in skipped])

    return Detokenized(text=await asyncio.to_thread(decode))
