"""The routes on a memory's single episodes."""

from collections.abc import Sequence
from datetime import datetime, timezone
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import Path, Query
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints

from ..errors import InvalidRequestError
from ..memory.store.words import EPISODE_CHARACTERS
from ..service.outputs import EpisodeKind
from .bodies import json_router
from .errors import documented
from .memories import (
    AddressDependency,
    CallerDependency,
    MemoriesDependency,
    MemorySummary,
    summary,
)

if TYPE_CHECKING:
    from ..memory.manager import MemoryManager
    from ..memory.store import Address
    from ..memory.store.episodes import Episode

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


class ListedEpisode(BaseModel):
    """A sentence that the caller said, or a clause of one, of up to 400 characters."""

    id: int = Field(description="Higher is newer. None is ever given to another text.")
    text: str = Field(description="As it was said, on one line.")
    created: datetime = Field(description="When it was last said.")
    kind: EpisodeKind = Field(description="Only a `fact` is recalled into prompts.")
    context: int | None = Field(description="The id of a fact that it needs, to make sense.")
    hidden: bool = Field(description="A wish to forget named it, so no prompt or slot has it.")
    replaced_by: int | None = Field(description="If it is outdated, the id of its correction.")


class EpisodePage(BaseModel):
    """One page of a memory's episodes."""

    episodes: list[ListedEpisode] = Field(description="Newest first; with `query`, best first.")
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


class AddedEpisodes(MemorySummary):
    """The memory's counts, with the texts in it."""

    hidden: list[str] = Field(description="The facts that wishes among the texts have hidden.")


class Amendment(BaseModel):
    """What to change of an episode. A field that is left out stays as it is."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"hidden": False}]})

    hidden: bool | None = Field(None, description="False restores it, and true hides it.")
    kind: EpisodeKind | None = Field(None, description="`fact` lets it be recalled.")
    outdated: Literal[False] | None = Field(None, description="False: nothing so far corrects it.")


class ErasedEpisode(BaseModel):
    """An episode as it was listed, without its id."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"examples": [{"text": _EXAMPLE, "created": "2026-03-02T09:00:00Z"}]},
    )

    text: str = Field(pattern=r"\S", max_length=EPISODE_CHARACTERS, description="As it was listed.")
    created: AwareDatetime = Field(
        ge=datetime(1970, 1, 1, tzinfo=timezone.utc),
        lt=datetime(6000, 1, 1, tzinfo=timezone.utc),  # as an export's times must be
        description="When it was last said.",
    )
    kind: EpisodeKind | None = Field(None, description="As it was listed. Default: judged anew.")
    context: int | None = Field(None, ge=1, le=LARGEST_ID, description="As it was listed.")
    hidden: bool = Field(False, description="As it was listed.")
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
    hidden: Annotated[
        bool | None,
        Query(description="Only the hidden, or only the others. A search defaults to the others."),
    ] = None,
) -> EpisodePage:
    """A memory's episodes, or those that recall finds for a text."""
    warnings: list[str] = []
    if query.strip():
        most = limit + 1 if after is None else MOST_LISTED
        search = partial(memories.search, address, query, most, bool(hidden))
        episodes, warnings = await caller.call(search)
        if after is not None:
            if after not in (ids := [each.id for each in episodes]):
                raise InvalidRequestError.about("{after} is not among this query's episodes")
            episodes = episodes[ids.index(after) + 1 :]
    else:
        newest = partial(memories.store.newest, address, limit + 1, after, hidden)
        episodes = await caller.query(newest)
    page = await caller.query(partial(_listed, memories, address, episodes[:limit]))
    following = page[-1].id if len(episodes) > limit else None
    return EpisodePage(episodes=page, next=following, warnings=warnings)


@router.post(EPISODES, responses=documented())
async def add_episodes(
    body: NewEpisodes,
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
) -> AddedEpisodes:
    """Keep each text as a turn would, without generating. A new memory is made."""
    row, hidden = await caller.call(partial(memories.add, address, body.texts, body.update_rule))
    return AddedEpisodes(**summary(row), hidden=hidden)


@router.patch(EPISODES + "/{episode}", responses=documented())
async def amend_episode(
    body: Amendment,
    episode: EpisodeId,
    address: AddressDependency,
    caller: CallerDependency,
    memories: MemoriesDependency,
) -> ListedEpisode:
    """Restore a hidden episode, or overrule anything else that was judged of one."""
    changes = body.kind, body.hidden, body.outdated is False
    amended = await caller.call(partial(memories.amend, address, episode, *changes))
    return (await caller.query(partial(_listed, memories, address, [amended])))[0]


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
    from ..memory.store.episodes import Episode

    created = body.created.timestamp()
    erased = Episode(episode, body.text, created, context=body.context, hidden=body.hidden)
    await caller.call(partial(memories.put_back, address, erased, body.kind, body.update_rule))


def _listed(
    memories: "MemoryManager", address: "Address", episodes: Sequence["Episode"]
) -> list[ListedEpisode]:
    replacements = memories.store.replacements(address, [each.id for each in episodes])
    return [
        ListedEpisode(
            **{name: getattr(each, name) for name in ("id", "text", "kind", "context", "hidden")},
            created=datetime.fromtimestamp(each.created, timezone.utc),
            replaced_by=replacements.get(each.id),
        )
        for each in episodes
    ]
