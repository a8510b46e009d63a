"""The one handler behind every route that runs a model, whatever its protocol."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import Annotated, Any

from fastapi import Body, Depends, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ConfigDict, Discriminator, RootModel, Tag
from starlette.types import Receive, Scope, Send

from ..llm import AsyncLLM
from ..protocols import PROTOCOLS
from ..protocols.base import Caller, Operation, Protocol, event
from ..protocols.openai import Chat, Completions
from ..protocols.openai.schema import ChatBody, CompletionBody
from ..protocols.tgi import Predict
from ..service.inputs import GenerateBody
from ..service.outputs import Generation
from ..service.replies import Update, Updates
from ..workers import LARGE_REPLY
from .bodies import FormRoute, json_response, json_router
from .errors import documented, error_body

router = json_router(generates=True)

LARGE_BODY = 1 << 16  # bytes, beyond which work on a body belongs on a thread
PING_SECONDS = 10.0  # clients and proxies hang up on a stream that stays silent
_EVENT = {"type": "object", "properties": {"data": {"type": "string"}}, "required": ["data"]}
_EVENTS = {"content": {"text/event-stream": {"schema": _EVENT}}}
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


async def operate(kind: type[Operation], body: Any, request: Request) -> Response:
    llm: AsyncLLM = request.app.state.llm
    llm.lifecycle.check_ready()
    state, large = request.state, len(await request.body()) > LARGE_BODY
    large |= kind.reads_stored_data(body)
    caller = Caller(state.owner, state.record, request.headers.get("user-agent", ""))
    on_worker = partial(llm.workers.run, caller.owner)
    operation = await on_worker(partial(kind, body, llm, caller), large)
    state.field_names = operation.field_names
    state.hold(operation.stored_bytes)
    if not isinstance(operation, Protocol):
        response = await on_worker(partial(json_response, await operation.answer(llm, caller)))
        state.hold(len(response.body))  # short texts have long vectors
        return response
    if (call := operation.call_of(caller)).stream:
        return await _stream(request, llm, operation)
    replies = await llm.replies(call)
    large |= sum(reply.size for reply in replies) > LARGE_REPLY
    return await on_worker(
        lambda: json_response(operation.reply(replies), operation.metadata(replies)), large
    )


async def _events(llm: AsyncLLM, protocol: Protocol) -> AsyncGenerator[bytes, None]:
    async with llm.submit(protocol.call) as updates:
        pinging = asyncio.create_task(_ping(updates)) if protocol.pings else None
        try:
            async for update in updates:
                if events := protocol.events(update):
                    yield events
        finally:
            if pinging:
                pinging.cancel()
    if events := protocol.last_events():
        yield events


async def _ping(updates: Updates) -> None:
    while True:
        await asyncio.sleep(PING_SECONDS)
        updates.put(Update(0, (), None))


async def _stream(request: Request, llm: AsyncLLM, protocol: Protocol) -> Response:
    """Stream events. The status waits for the first, and a later failure is the last event."""
    chunks, headers = _events(llm, protocol), protocol.metadata(())
    request.state.cleanup.push_async_callback(chunks.aclose)  # Starlette would leave it open
    first = await anext(chunks)

    async def body() -> AsyncIterator[bytes]:
        yield first
        try:
            async for chunk in chunks:
                yield chunk
        except Exception as error:
            yield event(error_body(request.scope, error)[1], protocol.error_event)

    return _EventStream(body(), 200, headers | _UNBUFFERED, "text/event-stream")


class _EventStream(StreamingResponse):
    """A stream without Starlette's watch for a hang-up, which `RequestLimits` keeps for less."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def add_route(path: str, kind: type[Operation]) -> None:
    async def endpoint(body: Any, request: Request) -> Response:
        return await operate(kind, body, request)

    endpoint.__annotations__["body"] = kind.body_type  # from which FastAPI learns what to validate
    responses = documented(protocol=kind)
    if issubclass(kind, Protocol) and kind.streams:
        responses[200] = _EVENTS | ({"model": kind.event_type} if kind.event_type else {})
    router.add_api_route(
        path,
        endpoint,
        methods=["POST"],
        name=kind.name,
        description=kind.__doc__,
        tags=[kind.tag],
        response_model=kind.reply_type,
        responses=responses,
        route_class_override=FormRoute if kind.takes_forms else None,
    )


for _path, _kind in PROTOCOLS.items():
    add_route(_path, _kind)


# SageMaker has one route, on which a body's protocol goes by the first of these keys that it has.
_BY_KEY: dict[str, type[Protocol]] = {"inputs": Predict, "messages": Chat, "prompt": Completions}


def _key(body: Any) -> str:
    return next((key for key in _BY_KEY if isinstance(body, dict) and key in body), "inputs")


class Invocation(RootModel[Any]):
    """The body of `/`, of a chat or of a text completion."""

    model_config = ConfigDict(json_schema_extra=GenerateBody.model_config["json_schema_extra"])

    root: Annotated[
        Annotated[GenerateBody, Tag("<inputs>")]
        | Annotated[ChatBody, Tag("<messages>")]
        | Annotated[CompletionBody, Tag("<prompt>")],
        Discriminator(lambda body: f"<{_key(body)}>"),
    ]


async def _note_protocol(request: Request) -> None:
    """Note the body's protocol before validation, whose errors must already take its shape."""
    if await request.body():
        request.state.protocol = _BY_KEY[_key(await request.json())]


_EITHER_ERROR = {"model": Predict.error_type | Chat.error_type}


@router.post(
    "/invocations",
    tags=["generate"],
    response_model=list[Generation] | Chat.reply_type,
    dependencies=[Depends(_note_protocol)],
    responses={code: each | _EITHER_ERROR for code, each in documented().items()} | {200: _EVENTS},
)
async def invocations(body: Annotated[Invocation, Body()], request: Request) -> Response:
    """`inputs` is answered as on `/`; `messages` and `prompt` as on OpenAI's routes."""
    return await operate(request.state.protocol, body.root, request)
