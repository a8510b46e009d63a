"""What handlers are given: the `AsyncLLM`, and who is calling."""

from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Request

from ..api import AsyncLLM, Host
from ..service.calls import Call


async def _llm(request: Request) -> AsyncLLM:
    llm: AsyncLLM = request.app.state.llm
    return llm


LlmDependency = Annotated[AsyncLLM, Depends(_llm)]
HostDependency = Annotated[Host, Depends(_llm)]


def on_behalf_of(request: Request, call: Call) -> Call:
    """The call, with the owner and the record that the middleware gave the request."""
    return replace(call, record=request.state.record, owner=request.state.owner)
