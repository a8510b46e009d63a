"""The routes for chats, text completions and the list of models."""

from collections.abc import AsyncGenerator

from fastapi import Request, Response

from ...api import AsyncLLM
from ...errors import InvalidRequestError
from ...service.calls import Call
from ...service.workers import LARGE_REPLY
from ..bodies import json_response, json_router
from ..dependencies import LlmDependency, on_behalf_of
from ..errors import documented
from ..events import EVENTS, event, event_stream
from .calls import FIELD_NAMES, chat_call, check_model, completion_call
from .replies import CompletionWriter
from .schema import ChatBody, Completion, CompletionBody, ModelCard, ModelList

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
    """The one model that is served."""
    name, context = llm.model.name, llm.info.max_total_tokens
    card = ModelCard(
        id=name, object="model", created=0, owned_by="tokenmill", root=name, max_model_len=context
    )
    return ModelList(object="list", data=[card])


async def complete(body: ChatBody | CompletionBody, request: Request, llm: AsyncLLM) -> Response:
    llm.lifecycle.check_ready()
    check_model(body.model, llm.model.name)
    if isinstance(body, ChatBody):
        own_names = {"inputs": "messages", "top_n_tokens": "top_logprobs"}
        call = chat_call(body)
    else:
        own_names = {"inputs": "prompt", "top_n_tokens": "logprobs"}
        call = completion_call(body)
        if call.parameters.decoder_input_details and llm.info.features.seq2seq:
            raise InvalidRequestError.about(
                "{echo} with {logprobs} is not supported by a seq2seq model"
            )
    request.state.field_names = FIELD_NAMES | own_names
    call = on_behalf_of(request, call)
    writer = CompletionWriter(body, call, llm.model.name, llm.model.tokenizer)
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
            yield b"".join(map(event, writer.chunks(update)))
    yield writer.ending()
