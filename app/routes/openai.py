"""OpenAI's routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request, Response

from ..errors import InvalidRequestError
from ..service.calls import Call
from ..service.defaults import merge
from ..service.facade import LARGE_REPLY, Service, off_loop_if
from .errors import documented
from .openai_calls import FIELD_NAMES, chat_call, check_model, completion_call
from .openai_replies import Writer
from .openai_schema import ChatBody, Completion, CompletionBody, ModelCard, ModelList
from .plumbing import (
    EVENTS,
    EventStream,
    ServiceDependency,
    frame,
    json_response,
    json_router,
)

router = json_router("openai", generates=True)
_REPLIES = documented(openai=True) | EVENTS


@router.post("/v1/chat/completions", response_model=Completion, responses=_REPLIES)
async def chat(body: ChatBody, request: Request, service: ServiceDependency) -> Response:
    """Answer a conversation, through the model's chat template."""
    return await complete(body, request, service)


@router.post("/v1/completions", response_model=Completion, responses=_REPLIES)
async def completions(
    body: CompletionBody, request: Request, service: ServiceDependency
) -> Response:
    """Continue a text; for a seq2seq model, translate or summarize it."""
    return await complete(body, request, service)


@router.get("/v1/models", responses=documented(401, 403, 503, openai=True))
async def models(service: ServiceDependency) -> ModelList:
    """The one model that is served."""
    name, context = service.model.checkpoint.name, service.model.backend.limits.context
    card = ModelCard(
        id=name, object="model", created=0, owned_by="tokenmill", root=name, max_model_len=context
    )
    return ModelList(object="list", data=[card])


async def complete(body: ChatBody | CompletionBody, request: Request, service: Service) -> Response:
    model, state = service.ready_model(), request.state
    check_model(body.model, model.checkpoint.name)
    if isinstance(body, ChatBody):
        state.field_names = FIELD_NAMES | {"inputs": "messages", "top_n_tokens": "top_logprobs"}
        call = chat_call(body, state.exchange)
    else:
        state.field_names = FIELD_NAMES | {"inputs": "prompt", "top_n_tokens": "logprobs"}
        call = completion_call(body, state.exchange)
        if call.parameters.decoder_input_details and model.backend.limits.encoder:
            raise InvalidRequestError("`echo` with `logprobs` is not supported by a seq2seq model")
    writer = Writer(body, call, model)
    if call.stream:
        beams = merge(call.parameters, model.layers(call.dialect.defaults)).num_beams or 1
        if beams > 1 and (body.n or 1) > 1:
            raise InvalidRequestError("`n` above 1 cannot be streamed with beam search")
        return EventStream(_chunks(service, call, writer), {})
    replies = await service.generate(call)
    large = sum(reply.size for reply in replies) > LARGE_REPLY
    return await off_loop_if(large, lambda: json_response(writer.whole(replies)))


async def _chunks(service: Service, call: Call, writer: Writer) -> AsyncGenerator[bytes, None]:
    async with aclosing(service.run(call)) as updates:
        async for update in updates:
            yield b"".join(map(frame, writer.chunks(update)))
    yield writer.ending()
