"""A memory's export: one safetensors file with its episodes and each model's learned state."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic_core import from_json
from safetensors.numpy import load, save

from ...errors import InvalidRequestError
from ...models.memory import LARGEST_ENTRY, State, is_sound
from ...service.outputs import EpisodeKind
from .corrections import Correction
from .episodes import Episode
from .learned import DIGEST_BYTES, Learned, Learner, SlotGroup
from .words import EPISODE_CHARACTERS

FORMAT, VERSION = "tokenmill-memory", 3
HEADER_BYTES = 1 << 16
OTHER_MODELS_BYTES = 64 << 20  # that an import may bring, besides twice this model's own
MOST_GROUPS = 20_000  # of one model
MOST_CORRECTIONS = 8  # for each episode
LATEST_TIME = 2.0**37  # within the years that a date can have

KINDS = get_args(EpisodeKind)

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Archive:
    """A whole memory, as it is exported."""

    episodes: Sequence[Episode]  # oldest first
    learned: Mapping[Learner, Learned]  # the exporting model's first
    model: str
    turns: int
    last_episode: int = 0  # the highest id that it gave, which an import does not give again
    corrections: Sequence[Correction] = ()

    def renumbered(self, first: int) -> "Archive":
        """The same memory, with its episodes' ids counting from `first`, wherever they are used."""
        ids = {each.id: number for number, each in enumerate(self.episodes, first)}
        messages = {each.message or each.id: ids[each.id] for each in reversed(self.episodes)}
        episodes = [
            replace(
                x,
                id=ids[x.id],
                message=messages[x.message or x.id],
                context=ids.get(x.context or 0),
            )
            for x in self.episodes
        ]
        links = [Correction(ids[x.earlier], ids[x.later], x.certain) for x in self.corrections]
        return replace(self, episodes=episodes, corrections=links)


def dump_archive(archive: Archive) -> bytes:
    texts = json.dumps([each.text for each in archive.episodes], ensure_ascii=False).encode()
    arrays: Arrays = {
        "episodes": np.frombuffer(texts, np.uint8),
        "created": np.array([each.created for each in archive.episodes], np.float64),
        **_marks_of(archive),
    }
    for place, own in enumerate(archive.learned.values()):
        arrays |= {_prefix(place) + name: array for name, array in _arrays_of(own).items()}
    about = {"format": FORMAT, "version": str(VERSION), "model": archive.model}
    about |= {"turns": str(archive.turns), "learners": " ".join(map(str, archive.learned))}
    about["last_episode"] = str(archive.last_episode)
    about["fingerprint"] = next(iter(archive.learned)).fingerprint
    return save(arrays, about)


def load_archive(data: bytes, most_episodes: int = 1 << 20) -> Archive:
    """Read an export of any version, and check all of it, since the file is the caller's."""
    try:
        header = int.from_bytes(data[:8], "little")
        if header > HEADER_BYTES:
            raise ValueError("the header is too long")
        arrays, about = load(data), from_json(data[8 : 8 + header])["__metadata__"]
        _require(about["format"] == FORMAT, "it is another kind of file")
        known = about["version"] in map(str, range(1, VERSION + 1))
        _require(known, f"only versions up to {VERSION} can be read; upgrade")
        texts = _texts(arrays["episodes"].tobytes(), most_episodes)
        if about["version"] == "1":
            learners = [Learner(about["fingerprint"], *arrays["memory"].shape)]
            times = [time.time()] * len(texts)
        else:
            learners = [*map(Learner.parse, about["learners"].split())]
            times = [*map(float, arrays["created"][: len(texts) + 1])]
        said = enumerate(zip(texts, times, strict=True), 1)
        episodes = [Episode(number, *each, pending=True) for number, each in said]
        learned = {each: _learned(each, arrays, _prefix(at)) for at, each in enumerate(learners)}
        counts = int(about["turns"]), int(about.get("last_episode", 0))
        archive = Archive(episodes, learned, about["model"][:200], *counts)
        archive = _marked(archive, arrays) if int(about["version"]) >= 3 else archive
    except InvalidRequestError:
        raise
    except Exception as error:
        raise refusal("it is not a whole file from GET /memories/{id}/state") from error
    _require(0 <= archive.turns < 2**53, "its count of turns is out of range")
    _require(0 <= archive.last_episode < 2**52, "its last episode's id is out of range")
    _require(all(0 <= each < LATEST_TIME for each in times), "its times are out of range")
    return archive


def largest_archive(learner: Learner, most_episodes: int, most_slots: int) -> int:
    """The bytes that an export can have. In JSON a character takes up to 6."""
    own = 8 * learner.rows * learner.width + 2 * most_slots * (learner.width + 32)
    episodes = most_episodes * (6 * EPISODE_CHARACTERS + 32 + 12 * MOST_CORRECTIONS)
    return 8 + HEADER_BYTES + 2 * own + OTHER_MODELS_BYTES + episodes


def _prefix(place: int) -> str:
    return f"{place}." if place else ""


def _arrays_of(own: Learned) -> Arrays:
    arrays: Arrays = {}
    if state := own.state:
        arrays |= {"memory": state.matrix.numpy(), "momentum": state.momentum.numpy()}
    if slot_groups := own.slot_groups:
        arrays |= {
            "keys": np.concatenate([each.keys for each in slot_groups]),
            "tokens": np.concatenate([each.tokens for each in slot_groups]),
            "digests": np.frombuffer(b"".join(each.digests for each in slot_groups), np.uint8),
            "lessons": np.array([(len(x.tokens), len(x.digests)) for x in slot_groups], np.int32),
        }
    return arrays


def _marks_of(archive: Archive) -> Arrays:
    """What each episode is, and which corrects which. An episode goes by its place, from 1."""
    own = archive.renumbered(1)
    marks = [
        (KINDS.index(x.kind), x.message, x.context or 0, x.pending, x.hidden) for x in own.episodes
    ]
    return {
        "marks": np.array(marks, np.int32).reshape(-1, 5),
        "corrections": np.array(own.corrections, np.int32).reshape(-1, 3),
    }


def _marked(archive: Archive, arrays: Arrays) -> Archive:
    count = len(archive.episodes)
    marks = _taken(arrays, "marks", np.int32, count, 5)
    most = min(len(arrays["corrections"]), MOST_CORRECTIONS * count)
    links = _taken(arrays, "corrections", np.int32, most, 3)
    sound = (marks >= 0) & (marks <= (len(KINDS) - 1, count, count, 1, 1))
    _require(bool(sound.all()), "its `marks` are out of range")
    earlier, later, _ = links.T
    sound = (earlier > 0) & (earlier < later) & (later <= count)
    _require(
        bool(sound.all()), "its `corrections` refer to episodes that it lacks, or out of order"
    )
    episodes = [
        Episode(x.id, x.text, x.created, KINDS[kind], message, context or None, *map(bool, flags))
        for x, (kind, message, context, *flags) in zip(
            archive.episodes, marks.tolist(), strict=True
        )
    ]
    unique = {(one, other): Correction(one, other, bool(x)) for one, other, x in links.tolist()}
    return replace(archive, episodes=episodes, corrections=[*unique.values()])


def _taken(arrays: Arrays, name: str, dtype: type, *shape: int) -> NDArray[Any]:
    array = arrays[name]
    wanted, got = f"{np.dtype(dtype)} {[*shape]}", f"{array.dtype} {[*array.shape]}"
    _require(got == wanted, f"`{name}` must be {wanted}, got {got}")
    return array


def _learned(learner: Learner, arrays: Arrays, prefix: str) -> Learned:
    def take(name: str, dtype: type, *shape: int) -> NDArray[Any]:
        return _taken(arrays, prefix + name, dtype, *shape)

    _require(bool(re.fullmatch(r"\w{1,64}", learner.fingerprint)), "it has no model's fingerprint")
    _require(min(learner.rows, learner.width) > 0, "its matrix is empty")
    state, slot_groups = None, []
    if prefix + "memory" in arrays:
        parts = (take(name, np.float32, *learner[1:]) for name in ("memory", "momentum"))
        state = State(*map(torch.from_numpy, parts))
        _require(is_sound(state), f"its numbers must be finite and within ±{LARGEST_ENTRY:g}")
    if prefix + "lessons" in arrays:
        sizes = take("lessons", np.int32, min(len(arrays[prefix + "lessons"]), MOST_GROUPS), 2)
        whole = (sizes >= (1, 0)).all() and not (sizes[:, 1] % DIGEST_BYTES).any()
        _require(bool(whole), "its `lessons` have invalid sizes")
        slot_ends, digest_ends = sizes.cumsum(axis=0).T
        keys = take("keys", np.int8, int(slot_ends[-1]), learner.width)
        tokens = take("tokens", np.int32, len(keys))
        digests = take("digests", np.uint8, int(digest_ends[-1]))
        slot_groups = [
            SlotGroup(keys[end - slots : end], tokens[end - slots : end], own.tobytes())
            for slots, end, own in zip(
                sizes[:, 0], slot_ends, np.split(digests, digest_ends[:-1]), strict=True
            )
        ]
    return Learned(state, slot_groups)


def _texts(data: bytes, most: int) -> list[str]:
    """The episodes. They are counted first, since each costs far more than its bytes."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    _require(
        unescaped.count(b'"') <= 2 * most, f"it must have at most {most} episodes (MAX_EPISODES)"
    )
    between_texts = sum(map(len, unescaped.split(b'"')[::2]))
    texts = from_json(data) if between_texts <= 16 * (most + 1) else None
    if isinstance(texts, list) and all(
        isinstance(text, str) and 0 < len(text) <= EPISODE_CHARACTERS for text in texts
    ):
        return texts
    raise refusal(f"its episodes must be texts of 1 to {EPISODE_CHARACTERS} characters")


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise refusal(reason)


def refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"this memory cannot be imported: {reason}")
