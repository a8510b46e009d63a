"""SageMaker's one route, which takes the body of `/`, of a chat or of a text completion."""

from typing import Annotated, Any

from fastapi import Body, Depends, Request, Response
from pydantic import ConfigDict, Discriminator, RootModel, Tag

from ..openai.schema import ChatBody, Completion, CompletionBody
from ..service.inputs import GenerateBody
from ..service.outputs import Generation
from .bodies import json_router
from .dependencies import LlmDependency
from .errors import ErrorBody, OpenAIErrorBody, documented
from .events import EVENTS
from .openai.completions import complete
from .tgi.generate import answer

router = json_router("generate", generates=True)


def _form(body: Any) -> str:
    keys = body if isinstance(body, dict) else ()
    return next((f"<{key}>" for key in ("inputs", "messages", "prompt") if key in keys), "<inputs>")


class Invocation(RootModel[Any]):
    """The body of `/`, of a chat or of a text completion."""

    model_config = ConfigDict(json_schema_extra=GenerateBody.model_config["json_schema_extra"])

    root: Annotated[
        Annotated[GenerateBody, Tag("<inputs>")]
        | Annotated[ChatBody, Tag("<messages>")]
        | Annotated[CompletionBody, Tag("<prompt>")],
        Discriminator(_form),
    ]


async def _note_protocol(request: Request) -> None:
    """Note the body's protocol before validation, whose errors must already take its shape."""
    if await request.body():
        request.state.openai = _form(await request.json()) != "<inputs>"


@router.post(
    "/invocations",
    response_model=list[Generation] | Completion,
    dependencies=[Depends(_note_protocol)],
    responses={s: r | {"model": ErrorBody | OpenAIErrorBody} for s, r in documented().items()}
    | EVENTS,
)
async def invocations(
    body: Annotated[Invocation, Body()], request: Request, llm: LlmDependency
) -> Response:
    """`inputs` is answered as on `/`; `messages` and `prompt` as on OpenAI's routes."""
    if isinstance(body.root, GenerateBody):
        return await answer(body.root, request, llm, bool(body.root.stream), handler_style=True)
    return await complete(body.root, request, llm)
