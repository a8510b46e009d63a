"""TGI's generation routes, and the list-shaped ones of custom handlers."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request, Response

from ..errors import InvalidRequestError
from ..service.calls import Call, Prompt, Reply
from ..service.defaults import merge
from ..service.facade import LARGE_REPLY, Service, off_loop_if
from ..service.parameters import Parameters
from .errors import documented
from .generate_replies import generation, stream_frame, timing_headers
from .generate_schema import GenerateBody, Generation, StreamFrame
from .inputs import to_prompts
from .plumbing import (
    EVENTS,
    EventStream,
    ServiceDependency,
    frame,
    json_response,
    json_router,
)

router = json_router("generate", generates=True)


@router.post("/generate", response_model=Generation | list[Generation], responses=documented())
async def generate(body: GenerateBody, request: Request, service: ServiceDependency) -> Response:
    """One object for one prompt; for a list of prompts, a list in the same order."""
    return await answer(body, request, service, stream=False)


@router.post(
    "/generate_stream",
    responses=documented() | {200: {**EVENTS[200], "model": StreamFrame}},
)
async def generate_stream(
    body: GenerateBody, request: Request, service: ServiceDependency
) -> Response:
    """Server-sent events, one for each token, each with this JSON as its data."""
    return await answer(body, request, service, stream=True)


@router.post("/", response_model=list[Generation], responses=documented() | EVENTS)
@router.post("/predict", response_model=list[Generation], responses=documented() | EVENTS)
async def predict(body: GenerateBody, request: Request, service: ServiceDependency) -> Response:
    """Always a list, or events with `stream`. A causal model repeats a text prompt by default."""
    return await answer(body, request, service, stream=bool(body.stream), handler_style=True)


async def answer(
    body: GenerateBody,
    request: Request,
    service: Service,
    stream: bool,
    handler_style: bool = False,
) -> Response:
    model = service.ready_model()
    prompts, several = await off_loop_if(
        int(request.headers.get("content-length") or 0) > 1 << 16, lambda: to_prompts(body.inputs)
    )
    call = Call(prompts, body.parameters or Parameters(), stream, exchange=request.state.exchange)
    echoes = handler_style and not (model.backend.limits.encoder or model.backend.text_is_chat)
    headers = {
        "x-compute-type": service.settings.compute_type,
        "x-compute-characters": str(sum(len(p) for p in prompts if isinstance(p, str))),
    }
    if stream:
        merged = merge(call.parameters, model.layers())
        if len(prompts) > 1:
            raise InvalidRequestError("`inputs` must be one prompt when streaming")
        if merged.do_sample and (merged.num_return_sequences or 1) > 1:
            raise InvalidRequestError(
                "`num_return_sequences` above 1 cannot be streamed when sampling"
            )
        return EventStream(_frames(service, call, echoes), headers)
    replies = await service.generate(call)

    def respond() -> Response:
        results = [
            generation(r, opening(p, r, echoes)) for p, r in zip(prompts, replies, strict=True)
        ]
        content = results if several or handler_style else results[0]
        return json_response(content, headers | timing_headers(replies))

    return await off_loop_if(sum(reply.size for reply in replies) > LARGE_REPLY, respond)


def opening(prompt: Prompt, reply: Reply, by_default: bool = False) -> str:
    wanted = reply.parameters.return_full_text
    return prompt if isinstance(prompt, str) and (by_default if wanted is None else wanted) else ""


async def _frames(service: Service, call: Call, echoes: bool) -> AsyncGenerator[bytes, None]:
    index = 0
    async with aclosing(service.run(call)) as updates:
        async for update in updates:
            chunk = b""
            for delta in update.deltas:
                index += 1
                reply = update.reply if delta.finish_reason else None
                start = opening(call.prompts[0], reply, echoes) if reply else ""
                chunk += frame(stream_frame(index, delta.piece, reply, start))
            yield chunk
