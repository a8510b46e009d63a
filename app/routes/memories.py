"""List, inspect, forget, export and import the memories of the caller's API key."""

from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from pydantic import BaseModel, Field

from ..service.parameters import MemoryId
from .dependencies import LlmDependency
from .errors import documented

if TYPE_CHECKING:
    from ..memory.manager import MemoryManager
    from ..memory.store import Address
else:  # importing these takes seconds, and only the memory backend needs them
    Address = MemoryManager = Any

router = APIRouter(prefix="/memories", tags=["memories"], responses=documented())

_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class MemorySummary(BaseModel):
    """One memory's counts."""

    memory_id: str = Field(description="Its id.")
    model: str = Field(description="The model that it belongs to.")
    shape: list[int] = Field(description="`memory_size`, and the model's hidden size.")
    turns: int = Field(description="Requests that wrote to it.")
    episode_count: int = Field(description="Pieces of text that it keeps.")
    updated: datetime = Field(description="When it was last written.")


class MemoryPage(BaseModel):
    """One page of a caller's memories."""

    memories: list[MemorySummary] = Field(description="In order of id.")
    next: str | None = Field(description="The next page's `after`; null on the last page.")


class MemoryContents(MemorySummary):
    """One memory's counts, norms and newest episodes."""

    memory_norm: float = Field(description="Frobenius norm of the matrix.")
    momentum_norm: float = Field(description="Frobenius norm of its momentum.")
    episodes: list[str] = Field(description="The newest, newest first.")


async def _memories(llm: LlmDependency) -> MemoryManager:
    return llm.memories


MemoriesDependency = Annotated[MemoryManager, Depends(_memories)]


async def _address(
    memory_id: Annotated[MemoryId, Path(description="Which memory.", examples=["ada"])],
    request: Request,
    _: MemoriesDependency,
) -> Address:
    from ..memory import store

    return store.Address(request.state.owner, memory_id)


AddressDependency = Annotated[Address, Depends(_address)]


def _summary(row: Any) -> dict[str, Any]:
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
    request: Request,
    memories: MemoriesDependency,
    after: Annotated[MemoryId | None, Query(description="The last page's `next`.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="Most in a page.")] = 100,
) -> MemoryPage:
    """One page of memories."""
    owner = request.state.owner
    rows = await memories.run(lambda: memories.store.page(owner, after or "", limit + 1))
    page = [MemorySummary(**_summary(row)) for row in rows[:limit]]
    return MemoryPage(memories=page, next=page[-1].memory_id if len(rows) > limit else None)


@router.get("/{memory_id}")
async def inspect_memory(
    address: AddressDependency,
    memories: MemoriesDependency,
    limit: Annotated[int, Query(ge=0, le=1000, description="Most episodes to show.")] = 100,
) -> MemoryContents:
    """What a memory holds."""

    def contents() -> MemoryContents:
        row, state, episodes = memories.store.inspect(address, limit)
        matrix, momentum = float(state.matrix.norm()), float(state.momentum.norm())
        return MemoryContents(
            **_summary(row), memory_norm=matrix, momentum_norm=momentum, episodes=episodes
        )

    return await memories.run(contents)


@router.delete("/{memory_id}", status_code=204)
async def forget_memory(address: AddressDependency, memories: MemoriesDependency) -> None:
    """Erase a memory, after the requests that already wait for it."""
    await memories.delete(address)


@router.get("/{memory_id}/state", response_class=Response, responses={200: {"content": _FILE}})
async def export_memory(address: AddressDependency, memories: MemoriesDependency) -> Response:
    """The whole memory as one safetensors file."""
    headers = {"content-disposition": 'attachment; filename="memory.safetensors"'}
    return Response(await memories.export(address), 200, headers, "application/octet-stream")


@router.put(
    "/{memory_id}/state",
    status_code=204,
    openapi_extra={"requestBody": {"required": True, "content": _FILE}},
)
async def import_memory(
    address: AddressDependency, request: Request, memories: MemoriesDependency
) -> None:
    """Create or replace a memory from an exported file, which is checked first."""
    await memories.replace(address, await request.body())
