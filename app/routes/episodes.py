"""List, search, add and erase the single episodes of a memory."""

from datetime import datetime, timezone
from functools import partial
from typing import Annotated, Literal

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from ..errors import InvalidRequestError
from .bodies import json_router
from .errors import documented
from .memories import (
    AddressDependency,
    CallerDependency,
    MemoriesDependency,
    MemorySummary,
    summary,
)

router = json_router("memories")

EPISODES = "/memories/{memory_id}/episodes"
MOST_LISTED = 1000  # in a page, and in all the pages of a search
LARGEST_ID = 2**53
Text = Annotated[str, StringConstraints(pattern=r"\S", max_length=32_000)]


class Episode(BaseModel):
    """A piece of what the caller said, of up to 400 characters."""

    id: int = Field(description="Higher is newer. A text that is said again gets a new one.")
    text: str = Field(description="As it was said, on one line.")
    created: datetime = Field(description="When it was last said.")


class EpisodePage(BaseModel):
    """One page of a memory's episodes."""

    episodes: list[Episode] = Field(description="Newest first; with `query`, best first.")
    next: int | None = Field(description="The next page's `after`; null on the last page.")
    warnings: list[str] = Field(description="What kept a search from being complete.")


class NewEpisodes(BaseModel):
    """Texts to keep."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "examples": [{"texts": ["My dog is called Waffles."], "update_rule": "associative"}]
        },
    )

    texts: list[Text] = Field(min_length=1, max_length=10_000, description="Oldest first.")
    update_rule: Literal["associative", "none"] | None = Field(
        None, description="`associative` also learns them. Default: as in GENERATION_DEFAULTS."
    )


@router.get(EPISODES, responses=documented())
async def list_episodes(
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
    query: Annotated[str, Query(max_length=4000, description="Search for this.")] = "",
    limit: Annotated[int, Query(ge=1, le=MOST_LISTED, description="Most in a page.")] = 100,
    after: Annotated[
        int | None, Query(ge=0, le=LARGEST_ID, description="The last page's `next`.")
    ] = None,
) -> EpisodePage:
    """A memory's episodes, or those that recall finds for a text."""
    warnings = []
    if query.strip():
        most = limit + 1 if after is None else MOST_LISTED
        found = await caller.call(partial(memories.search, address, query, most))
        episodes, warnings = [match.episode for match in found.matches], found.warnings
        if after is not None:
            if after not in (ids := [each.id for each in episodes]):
                raise InvalidRequestError.about("{after} is not among this query's episodes")
            episodes = episodes[ids.index(after) + 1 :]
    else:
        episodes = await caller.query(partial(memories.store.newest, address, limit + 1, after))
    page = [
        Episode(id=x.id, text=x.text, created=datetime.fromtimestamp(x.created, timezone.utc))
        for x in episodes[:limit]
    ]
    following = page[-1].id if len(episodes) > limit else None
    return EpisodePage(episodes=page, next=following, warnings=warnings)


@router.post(EPISODES, responses=documented())
async def add_episodes(
    body: NewEpisodes,
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
) -> MemorySummary:
    """Keep each text as a turn would, without generating. A new memory is made."""
    row = await caller.call(partial(memories.add, address, body.texts, body.update_rule))
    return MemorySummary(**summary(row))


@router.delete(EPISODES + "/{episode}", status_code=204, responses=documented())
async def erase_episode(
    episode: Annotated[int, Path(ge=0, le=LARGEST_ID, description="Its id.", examples=[1])],
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
) -> None:
    """Erase one episode, with the slots that were learned from its turn."""
    await caller.call(partial(memories.erase_episode, address, episode))
