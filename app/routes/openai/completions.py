"""The routes for chats, text completions and the list of models."""

from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Path, Request, Response

from ...api import AsyncLLM
from ...errors import InvalidRequestError
from ...openai.calls import adapter_named, chat_call, completion_call, field_names
from ...openai.replies import CompletionWriter
from ...openai.schema import ChatBody, Completion, CompletionBody, ModelCard, ModelList
from ...service.calls import Call
from ...service.workers import LARGE_REPLY
from ..bodies import json_response, json_router
from ..dependencies import LlmDependency, on_behalf_of
from ..errors import documented
from ..events import EVENTS, event_stream

router = json_router("openai", generates=True)
_REPLIES = documented(openai=True) | EVENTS


@router.post("/v1/chat/completions", response_model=Completion, responses=_REPLIES)
async def chat(body: ChatBody, request: Request, llm: LlmDependency) -> Response:
    """Answer a conversation, through the model's chat template."""
    return await complete(body, request, llm)


@router.post("/v1/completions", response_model=Completion, responses=_REPLIES)
async def completions(body: CompletionBody, request: Request, llm: LlmDependency) -> Response:
    """Continue a text; for a seq2seq model, translate or summarize it."""
    return await complete(body, request, llm)


@router.get("/v1/models", responses=documented(401, 403, 503, openai=True))
async def models(llm: LlmDependency) -> ModelList:
    """The model that is served, under each of its names, and its LoRA adapters."""
    names = [*llm.model.served_names, *llm.info.adapters]
    return ModelList(object="list", data=[_card(llm, name) for name in names])


@router.get("/v1/models/{model:path}", responses=documented(401, 403, 404, 503, openai=True))
async def model(
    model: Annotated[str, Path(description="One of the served names.", examples=["default"])],
    llm: LlmDependency,
) -> ModelCard:
    """The model or the adapter that is served under this name."""
    names = llm.model.served_names
    return _card(llm, model if adapter_named(model, llm) or model in names else names[0])


def _card(llm: AsyncLLM, name: str) -> ModelCard:
    root, context = llm.model.name, llm.info.max_total_tokens
    parent = llm.model.served_names[0] if name in llm.info.adapters else None
    return ModelCard(
        id=name,
        object="model",
        created=0,
        owned_by="tokenmill",
        root=root,
        parent=parent,
        max_model_len=context,
    )


async def complete(body: ChatBody | CompletionBody, request: Request, llm: AsyncLLM) -> Response:
    llm.lifecycle.check_ready()
    adapter = adapter_named(body.model, llm)
    call = (
        chat_call(body, adapter) if isinstance(body, ChatBody) else completion_call(body, adapter)
    )
    call = on_behalf_of(request, call)
    request.state.field_names = field_names(body)
    if call.parameters.decoder_input_details and llm.info.features.seq2seq:
        raise InvalidRequestError.about(
            "{echo} with {logprobs} is not supported by a seq2seq model"
        )
    writer = CompletionWriter(body, call, adapter or llm.model.served_names[0], llm.model.tokenizer)
    if call.stream:
        return await event_stream(request, _events(llm, call, writer), {})
    async with llm.submit(call) as updates:
        replies = await updates.replies()
    large = sum(reply.size for reply in replies) > LARGE_REPLY
    return await llm.workers.run(call.owner, lambda: json_response(writer.whole(replies)), large)


async def _events(
    llm: AsyncLLM, call: Call, writer: CompletionWriter
) -> AsyncGenerator[bytes, None]:
    async with llm.submit(call) as updates:
        async for update in updates:
            yield b"".join(writer.chunks(update))
    yield writer.ending()
