"""Adding episodes to a memory: each gets its id and its context, and none is kept twice."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Connection, case

from ...service.outputs import EpisodeKind
from . import corrections, episodes, postings, schema, vectors
from .episodes import Episode, digest
from .schema import memories
from .vectors import Encoded
from .words import indexed_terms

# "She" or "that" is taken to mean something among so many last episodes, and no older than this.
LOOK_BACK, LOOK_BACK_SECONDS = 8, 3600


@dataclass(slots=True)
class NewEpisode:
    """A sentence that is to be kept."""

    text: str
    kind: EpisodeKind = "fact"
    opens: bool = True  # it is the first of its message
    leans: bool = False  # it makes sense only with the fact before it
    pending: bool = False
    terms: set[str] = field(init=False)  # found now, since that is slow for a locked store

    def __post_init__(self) -> None:
        self.terms = indexed_terms(self.text)


def antecedent(earlier: Sequence[Episode], episode: Episode) -> Episode | None:
    """The fact that an episode may refer to: the last one, unless a request changed the subject."""
    for each in reversed(earlier[-LOOK_BACK:]):
        if each.created < episode.created - LOOK_BACK_SECONDS:
            break
        if each.kind == "request" and each.message != episode.message:
            break
        if each.kind == "fact" and digest(each.text) != digest(episode.text):
            return each
    return None


def keep(
    connection: Connection, memory: Any, said: Sequence[NewEpisode], encoded: Encoded | None
) -> dict[int, Episode]:
    """Add sentences to the memory of this row, and return the episodes by their places in `said`.

    One that is there already becomes the newest, under a new id.
    """
    key, new = memory.key, _numbered(connection, memory, said)
    known = _like(connection, key, new)
    identity = _identities(connection, key, known, new)
    newest = {identity[each.id]: each.id for each in new}
    moved = {old: newest[same] for old, same in identity.items() if newest.get(same, old) != old}
    for each in (*known, *new):  # a wish means what was said before it, each time that it is said
        if each.kind == "wish" and each.pending:
            moved.pop(each.id, None)
    if replaced := {each.id: moved[each.id] for each in known if each.id in moved}:
        remove(connection, key, [*replaced])
        corrections.drop(connection, key, replaced)
        for column in (schema.episodes.c.context, schema.corrections.c.later):
            naming = column.table.update().filter_by(memory=key).where(column.in_(replaced))
            connection.execute(naming.values({column: case(replaced, value=column)}))
    kept = {
        place: replace(each, context=moved.get(each.context or 0, each.context))
        for place, each in enumerate(new)
        if each.id not in moved
    }
    encoded = encoded._replace(codes=encoded.codes[[*kept]]) if encoded else None
    insert(connection, key, [(each, said[place].terms) for place, each in kept.items()], encoded)
    connection.execute(memories.update().filter_by(key=key).values(last_episode=new[-1].id))
    return kept


def insert(
    connection: Connection,
    key: int,
    new: Sequence[tuple[Episode, set[str]]],
    encoded: Encoded | None,
) -> None:
    """Write episodes, each given with its terms. None of their ids may be in use."""
    connection.execute(schema.episodes.insert(), [episodes.as_row(key, each) for each, _ in new])
    postings.add(connection, key, {each.id: terms for each, terms in new})
    if encoded:
        vectors.write(connection, key, [each.id for each, _ in new], encoded)
    _count(connection, key, len(new))


def remove(connection: Connection, key: int, ids: Sequence[int]) -> list[Episode]:
    """Remove those of these episodes that exist, with their words and vectors, and return them."""
    removed = episodes.by_id(connection, key, ids)
    own = schema.episodes.delete().filter_by(memory=key)
    connection.execute(own.where(schema.episodes.c.number.in_(ids)))
    for each in removed:
        postings.remove(connection, key, each.id, each.text)
    vectors.erase(connection, key, [each.id for each in removed])
    _count(connection, key, -len(removed))
    return removed


def _like(connection: Connection, key: int, new: Sequence[Episode]) -> list[Episode]:
    """The stored episodes that these may repeat, with the rest of their messages.

    "Thanks!" may be in thousands of messages, so of those with no fact only the newest are read.
    """
    texts, is_fact = [each.text for each in new], schema.episodes.c.kind == "fact"
    found = episodes.with_texts(connection, key, texts, is_fact)
    found += episodes.with_texts(connection, key, texts, ~is_fact, limit=LOOK_BACK * len(new))
    if not found or all(each.kind == "fact" for each in new):
        return found
    return episodes.where(
        connection, key, schema.episodes.c.message.in_({x.message for x in found})
    )


def _identities(
    connection: Connection, key: int, known: Sequence[Episode], new: Sequence[Episode]
) -> dict[int, Hashable]:
    """What makes each episode the same as another, besides its text.

    For a fact that is its context, since "She is seven" may be said of two. For any other it is
    its whole message, so that an old message does not lose its "Thanks!" to a new one.
    """
    both = [*known, *new]
    contexts = episodes.by_id(connection, key, [each.context for each in both if each.context])
    digests = {each.id: digest(each.text) for each in (*contexts, *both)}
    messages = defaultdict(set)
    for each in both:
        messages[each.message].add(digests[each.id])
    whole = {message: frozenset(own) for message, own in messages.items()}
    return {
        x.id: (digests[x.id], digests.get(x.context or 0) if x.kind == "fact" else whole[x.message])
        for x in both
    }


def _numbered(connection: Connection, memory: Any, said: Sequence[NewEpisode]) -> list[Episode]:
    looks_back = any(each.leans for each in said)
    history = episodes.newest(connection, memory.key, LOOK_BACK)[::-1] if looks_back else []
    message = 0
    for number, each in enumerate(said, memory.last_episode + 1):
        message = number if each.opens else message
        episode = Episode(number, each.text, memory.updated, each.kind, message, None, each.pending)
        if each.leans and each.kind == "fact" and (before := antecedent(history, episode)):
            episode = replace(episode, context=before.context or before.id)
        history.append(episode)
    return history[-len(said) :]


def _count(connection: Connection, key: int, more: int) -> None:
    total = memories.c.episodes + more
    connection.execute(memories.update().filter_by(key=key).values(episodes=total))
