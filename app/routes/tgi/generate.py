"""The routes that generate from `inputs`."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial

from fastapi import Request, Response

from ...api import AsyncLLM
from ...service.calls import Call, Reply
from ...service.inputs import GenerateBody, to_prompts
from ...service.outputs import Generation, StreamFrame, TaskGeneration
from ...service.parameters import Parameters
from ...service.replies import DIALECT, ReplyWriter, check_streamable
from ...service.workers import LARGE_REPLY
from ...sse import event
from ..bodies import is_large, json_response, json_router
from ..dependencies import LlmDependency, on_behalf_of
from ..errors import documented
from ..events import EVENTS, event_stream

router = json_router("generate", generates=True)


@router.post("/generate", response_model=Generation | list[Generation], responses=documented())
async def generate(body: GenerateBody, request: Request, llm: LlmDependency) -> Response:
    """One object for one prompt; for a list of prompts, a list in the same order."""
    return await answer(body, request, llm, stream=False)


@router.post(
    "/generate_stream",
    responses=documented() | {200: {**EVENTS[200], "model": StreamFrame}},
)
async def generate_stream(body: GenerateBody, request: Request, llm: LlmDependency) -> Response:
    """Server-sent events, one for each token, each with this JSON as its data."""
    return await answer(body, request, llm, stream=True)


@router.post("/", response_model=list[Generation | TaskGeneration], responses=documented() | EVENTS)
@router.post(
    "/predict", response_model=list[Generation | TaskGeneration], responses=documented() | EVENTS
)
async def predict(body: GenerateBody, request: Request, llm: LlmDependency) -> Response:
    """Always a list, or events with `stream`. A causal model repeats a text prompt by default."""
    return await answer(body, request, llm, stream=bool(body.stream), handler_style=True)


async def answer(
    body: GenerateBody, request: Request, llm: AsyncLLM, stream: bool, handler_style: bool = False
) -> Response:
    llm.lifecycle.check_ready()
    large = await is_large(request)
    prompts, several = await llm.workers.run(
        request.state.owner, partial(to_prompts, body.inputs), large
    )
    dialect = replace(DIALECT, echoes=handler_style and llm.model.continues_text)
    call = on_behalf_of(request, Call(prompts, body.parameters or Parameters(), stream, dialect))
    headers = {
        "x-compute-type": llm.settings.compute_type,
        "x-compute-characters": str(sum(len(p) for p in prompts if isinstance(p, str))),
    }
    if stream:
        check_streamable(call)
        return await event_stream(request, _events(llm, call), headers)
    async with llm.submit(call) as updates:
        replies = await updates.replies()

    def respond() -> Response:
        results = ReplyWriter(updates).generations(replies)
        if handler_style and llm.model.backend.limits.encoder and _from_hub_client(request):
            results = [
                TaskGeneration(
                    **dict(r), translation_text=r.generated_text, summary_text=r.generated_text
                )
                for r in results
            ]
        content = results if several or handler_style else results[0]
        return json_response(content, headers | _timing_headers(replies))

    large = sum(reply.size for reply in replies) > LARGE_REPLY or large
    return await llm.workers.run(call.owner, respond, large)


def _from_hub_client(request: Request) -> bool:
    """Whether an `InferenceClient` is calling. Nothing in its body says which task it is for."""
    agent = request.headers.get("user-agent", "")
    return "hf_hub/" in agent or "@huggingface/inference" in agent


async def _events(llm: AsyncLLM, call: Call) -> AsyncGenerator[bytes, None]:
    async with llm.submit(call) as updates:
        async for frames in ReplyWriter(updates).frames():
            yield b"".join(map(event, frames))


def _timing_headers(replies: Sequence[Reply]) -> dict[str, str]:
    clocks = [reply.record.latency for reply in replies]
    arrived, queued = clocks[0].arrived, clocks[0].queued
    started = min(clock.started or queued for clock in clocks)
    ended = max(clock.last_token or started for clock in clocks)
    generated = sum(len(reply.answers[0].pieces) for reply in replies)
    seconds = {
        "x-total-time": ended - arrived,
        "x-validation-time": queued - arrived,
        "x-queue-time": started - queued,
        "x-inference-time": ended - started,
        "x-time-per-token": (ended - started) / generated,
    }
    return {name: str(int(1000 * value)) for name, value in seconds.items()} | {
        "x-compute-time": f"{ended - arrived:.6f}",
        "x-prompt-tokens": str(sum(reply.record.prompt_tokens for reply in replies)),
        "x-generated-tokens": str(generated),
    }
