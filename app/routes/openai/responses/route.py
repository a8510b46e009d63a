"""The route `/v1/responses`."""

from collections.abc import AsyncGenerator
from functools import partial

from fastapi import Request, Response

from ....api import AsyncLLM
from ....openai.calls import adapter_named, chat_call
from ....service.calls import Call
from ....service.workers import LARGE_REPLY
from ....text.transcript import parts_of
from ...bodies import is_large, json_response, json_router
from ...dependencies import LlmDependency, on_behalf_of
from ...errors import documented
from ...events import EVENTS, event_stream
from .chat import FIELD_NAMES, chat_body
from .schema import ModelResponse, ResponseBody
from .writer import ResponseWriter

router = json_router("openai", generates=True)


@router.post(
    "/v1/responses", response_model=ModelResponse, responses=documented(openai=True) | EVENTS
)
async def responses(body: ResponseBody, request: Request, llm: LlmDependency) -> Response:
    """Answer a conversation with reasoning, a message or tool calls. Nothing is stored."""
    llm.lifecycle.check_ready()
    adapter = adapter_named(body.model, llm)
    request.state.field_names = FIELD_NAMES
    large = await is_large(request)
    chat = await llm.workers.run(request.state.owner, partial(chat_body, body), large)
    call = on_behalf_of(request, chat_call(chat, adapter))
    writer = ResponseWriter(body, adapter or llm.model.served_names[0])
    if call.stream:
        return await event_stream(request, _events(llm, call, writer), {})
    async with llm.submit(call) as updates:
        (reply,) = await updates.replies()

    def respond() -> Response:
        writer.add(parts_of(reply.answers[0].pieces))
        writer.finish(reply)
        return json_response(writer.response)

    return await llm.workers.run(call.owner, respond, reply.size > LARGE_REPLY)


async def _events(llm: AsyncLLM, call: Call, writer: ResponseWriter) -> AsyncGenerator[bytes, None]:
    async with llm.submit(call) as updates:
        async for update in updates:
            writer.add(parts_of([delta.piece for delta in update.deltas]))
            if update.reply:
                writer.finish(update.reply)
            if events := writer.take_events():
                yield events
