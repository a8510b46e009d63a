"""List, search, add, erase and put back the single episodes of a memory."""

from datetime import datetime, timezone
from functools import partial
from typing import Annotated, Literal

from fastapi import Path, Query
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints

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
_EXAMPLE = "My dog is called Waffles."
Text = Annotated[str, StringConstraints(pattern=r"\S", max_length=32_000)]
EpisodeId = Annotated[int, Path(ge=0, le=LARGEST_ID, description="Its id.", examples=[1])]
Rule = Annotated[
    Literal["associative", "none"] | None,
    Field(description="`associative` also learns the text. Default: the server's rule."),
]


class Episode(BaseModel):
    """A piece of what the caller said, of up to 400 characters."""

    id: int = Field(description="Higher is newer. None is ever given to another text.")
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
        json_schema_extra={"examples": [{"texts": [_EXAMPLE]}]},
    )

    texts: list[Text] = Field(min_length=1, max_length=10_000, description="Oldest first.")
    update_rule: Rule = None


class ErasedEpisode(BaseModel):
    """An episode as it was listed, without its id."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"examples": [{"text": _EXAMPLE, "created": "2026-03-02T09:00:00Z"}]},
    )

    text: str = Field(pattern=r"\S", max_length=400, description="As it was listed.")
    created: AwareDatetime = Field(
        ge=datetime(1970, 1, 1, tzinfo=timezone.utc),
        lt=datetime(6000, 1, 1, tzinfo=timezone.utc),  # as an export's times must be
        description="When it was last said.",
    )
    update_rule: Rule = None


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
    episode: EpisodeId,
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
) -> None:
    """Erase one episode, with the slots that were learned from its turn."""
    await caller.call(partial(memories.erase_episode, address, episode))


@router.put(EPISODES + "/{episode}", status_code=204, responses=documented())
async def put_episode_back(
    body: ErasedEpisode,
    episode: EpisodeId,
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
) -> None:
    """Undo an erasure. The episode has its old id and time, so it is no newer than it was."""
    erased = episode, body.text, body.created.timestamp()
    await caller.call(partial(memories.put_back, address, *erased, body.update_rule))
