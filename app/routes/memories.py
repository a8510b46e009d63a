"""The routes on the memories of the caller's API key."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import BaseModel, Field

from ..llm import AsyncLLM
from ..service.parameters import MemoryId
from .bodies import LlmDependency
from .errors import documented

if TYPE_CHECKING:
    from ..memory.manager import MemoryManager
    from ..memory.store import Address
else:  # importing these takes seconds, and only the memory backend needs them
    Address = MemoryManager = Any

router = APIRouter(prefix="/memories", tags=["memories"], responses=documented())

Result = TypeVar("Result")
_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class MemorySummary(BaseModel):
    """One memory's counts."""

    memory_id: str = Field(description="Its id.")
    model: str = Field(description="The model that wrote to it last.")
    shape: list[int] = Field(description="That model's `memory_size` and hidden size.")
    turns: int = Field(description="Requests that wrote to it.")
    episode_count: int = Field(description="Pieces of text that it keeps.")
    updated: datetime = Field(description="When it was last written.")


class MemoryPage(BaseModel):
    """One page of a caller's memories."""

    memories: list[MemorySummary] = Field(description="In order of id.")
    next: str | None = Field(description="The next page's `after`; null on the last page.")


class MemoryContents(MemorySummary):
    """One memory's counts, norms and newest episodes."""

    memory_norm: float = Field(description="Frobenius norm of this model's matrix.")
    momentum_norm: float = Field(description="Frobenius norm of its momentum.")
    slots: int = Field(description="Tokens that `associative` has learned with this model.")
    episodes: list[str] = Field(description="The newest that are not hidden, newest first.")
    hidden: list[str] = Field(description="The newest that are hidden, newest first.")


async def _memories(llm: LlmDependency) -> MemoryManager:
    return llm.memories


MemoriesDependency = Annotated[MemoryManager, Depends(_memories)]


class _Caller:
    """The runner of a route's work as a call, to which the deadline and draining apply."""

    def __init__(self, request: Request, llm: AsyncLLM) -> None:
        self._llm, self.owner, self._arrived = (
            llm,
            request.state.owner,
            request.state.record.arrived,
        )

    async def call(self, work: Callable[[], Awaitable[Result]]) -> Result:
        return await self._llm.lifecycle.run(self.owner, self._arrived, work)

    async def query(self, work: Callable[[], Result]) -> Result:
        return await self.call(partial(self._llm.memories.threads.queries.run, self.owner, work))


async def _caller(request: Request, llm: LlmDependency) -> _Caller:
    return _Caller(request, llm)


CallerDependency = Annotated[_Caller, Depends(_caller)]


async def _address(
    memory_id: Annotated[MemoryId, Path(description="Which memory.", examples=["ada"])],
    request: Request,
    _: MemoriesDependency,
) -> Address:
    from ..memory import store

    return store.Address(request.state.owner, memory_id)


AddressDependency = Annotated[Address, Depends(_address)]


def summary(row: Any) -> dict[str, Any]:
    return {
        "memory_id": row.name,
        "model": row.model,
        "shape": [row.memory_size, row.hidden_size],
        "turns": row.revision,
        "episode_count": row.episodes,
        "updated": datetime.fromtimestamp(row.updated, timezone.utc),
    }


@router.get("")
async def list_memories(
    caller: CallerDependency,
    memories: MemoriesDependency,
    after: Annotated[MemoryId | None, Query(description="The last page's `next`.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="Most in a page.")] = 100,
) -> MemoryPage:
    """One page of memories."""
    rows = await caller.query(lambda: memories.store.page(caller.owner, after or "", limit + 1))
    page = [MemorySummary(**summary(row)) for row in rows[:limit]]
    return MemoryPage(memories=page, next=page[-1].memory_id if len(rows) > limit else None)


@router.get("/{memory_id}")
async def inspect_memory(
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
    limit: Annotated[int, Query(ge=0, le=1000, description="Most episodes to show.")] = 100,
) -> MemoryContents:
    """What a memory holds."""

    def contents() -> MemoryContents:
        memory, episodes, hidden = memories.store.inspect(address, limit)
        state = memory.learned.state or memories.matrix.initial
        return MemoryContents(
            **summary(memory.row),
            memory_norm=float(state.matrix.norm()),
            momentum_norm=float(state.momentum.norm()),
            slots=min(memory.learned.slots, memories.store.max_slots),
            episodes=[each.text for each in episodes],
            hidden=[each.text for each in hidden],
        )

    return await caller.query(contents)


@router.delete("/{memory_id}", status_code=204)
async def forget_memory(
    address: AddressDependency, caller: CallerDependency, memories: MemoriesDependency
) -> None:
    """Erase a memory, after the requests that already wait for it."""
    await caller.call(partial(memories.delete, address))


@router.get("/{memory_id}/state", response_class=Response, responses={200: {"content": _FILE}})
async def export_memory(
    address: AddressDependency, caller: CallerDependency, memories: MemoriesDependency
) -> Response:
    """The whole memory as one safetensors file."""
    headers = {"content-disposition": 'attachment; filename="memory.safetensors"'}
    data = await caller.call(partial(memories.export, address))
    return Response(data, 200, headers, "application/octet-stream")


@router.put(
    "/{memory_id}/state",
    status_code=204,
    openapi_extra={"requestBody": {"required": True, "content": _FILE}},
)
async def import_memory(
    address: AddressDependency,
    caller: CallerDependency,
    request: Request,
    memories: MemoriesDependency,
) -> None:
    """Create or replace a memory from an exported file, which is checked first."""
    await caller.call(partial(memories.replace, address, await request.body()))
