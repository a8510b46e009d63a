"""The judge, which tells what a sentence does, and whether it replaces or names an earlier fact.

An entailment model's own verdict is of little use here: it finds that two allergies contradict
each other, and so do two unrelated facts. Its inner layers know better, so probes read those.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise

import regex
import torch
from torch import Tensor

from ...service.embedding import EmbedOptions, Encoder
from ...service.outputs import EpisodeKind
from ...workers import Workers
from ..recall.encoders import fingerprint
from ..store.words import split_episodes
from .probe import Features, Probe, Scores, Texts

DEPTH = 5 / 6  # of the layer that is read. The last ones keep little but the model's own verdict
MOST_TOKENS = 256
SURE, LIKELY, POSSIBLE = 0.7, 0.5, 0.25  # scores, which are about probabilities
WORD_BUCKETS = 2048

# Where a sentence may go on to another statement. The judge then says whether both parts are whole.
_CLAUSE_END = regex.compile(
    r"(?i);\s+|；|，(?=我)|,?\s+(?:and|but|und|aber|et|mais|y|pero|e|ma|и|а|но)\s+"
    r"(?=(?:i|my|we|our|ich|meine?|wir|je|j|mon|ma|mes|mi|mis|meu|minha|я|мо[йяи]|меня)\b)"
)
_TOKEN = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}?？؟.。]|[\p{L}\p{M}]+|\d+")


@dataclass(frozen=True, slots=True)
class Judged:
    """A sentence or a clause, as the judge reads it."""

    text: str
    kind: EpisodeKind
    whole: bool = True  # and no mere phrase, such as an item of a list
    leans: bool = False  # on the sentence before it: "She is a vet.", "Forget that."
    changes: float = 0  # how likely it is to say that something is no longer so
    asks: bool = False  # for something about the caller, even if it also tells a fact
    everything: bool = False  # is to be forgotten


class Judge:
    """The probes over `MEMORY_JUDGE`. Without that model, one probe reads sentences' words."""

    def __init__(self, encoder: Encoder | None, workers: Workers) -> None:
        features = Features(
            partial(_hashed_words, workers), f"{_TOKEN.pattern} {WORD_BUCKETS}", False
        )
        if encoder:
            precision = encoder.backend.description.partition(" (")[0]  # less its count of threads
            name = f"{fingerprint(encoder)} {precision} {DEPTH}"
            features = Features(partial(_hidden_states, encoder), name, True)
        self.reads_pairs = encoder is not None
        self._sentences, self._corrections, self._wishes = (
            Probe(name, features, workers) for name in ("sentences", "corrections", "wishes")
        )
        self._workers = workers

    async def fit(self) -> None:
        """Nothing else works before this, and it needs the engine running."""
        for probe in (self._sentences, *(self._corrections, self._wishes) * self.reads_pairs):
            await probe.fit()

    async def read(self, texts: Sequence[str], owner: str) -> list[list[Judged]]:
        """Each text's sentences. One that joins several statements comes as its clauses."""
        split = await self._workers.run(owner, lambda: [*map(split_episodes, texts)])
        clauses = {x: [*filter(None, _CLAUSE_END.split(x))] or [x] for own in split for x in own}
        judged = await self._judged([each for own in clauses.values() for each in own], owner)
        unsplit = [x for x, own in clauses.items() if not _stand_alone([judged[y] for y in own])]
        judged |= await self._judged([each for each in unsplit if each not in judged], owner)
        clauses |= {each: [each] for each in unsplit}
        return [[judged[each] for sentence in own for each in clauses[sentence]] for own in split]

    async def replaced(self, facts: Sequence[str], later: str, owner: str) -> list[float]:
        """How likely it is that a later statement makes each of these facts untrue."""
        scores = await self._corrections.scores([(each, later) for each in facts], owner)
        return [each["replaces"] for each in scores]

    async def named(self, facts: Sequence[str], wish: str, owner: str) -> list[float]:
        """How likely it is that a wish to forget means each of these facts."""
        scores = await self._wishes.scores([(each, wish) for each in facts], owner)
        return [each["names"] for each in scores]

    async def _judged(self, texts: Sequence[str], owner: str) -> dict[str, Judged]:
        scores = await self._sentences.scores([[each] for each in texts], owner)
        return {text: _sentence(text, own) for text, own in zip(texts, scores, strict=True)}


def common_kind(sentences: Sequence[Judged]) -> EpisodeKind:
    """The kind of an episode from an older store, which may have several sentences."""
    kinds = {each.kind for each in sentences}
    order: tuple[EpisodeKind, ...] = ("fact", "wish", "question", "request")
    return next((kind for kind in order if kind in kinds), "remark")


def _sentence(text: str, scores: Scores) -> Judged:
    """A fact that is taken for anything else is never recalled, so facts win in doubt."""
    idle: tuple[EpisodeKind, ...] = ("question", "request", "remark")
    kind: EpisodeKind = "fact"
    if scores["wish"] > LIKELY:
        kind = "wish"
    elif sum(scores[each] for each in (*idle, "wish")) > LIKELY:
        kind = max(idle, key=scores.__getitem__)
    whole = kind != "fact" or scores["fragment"] < scores["fact"]
    asks = scores["question"] + scores["asks"] > LIKELY or kind == "question"
    leans, everything = not whole or scores["leans"] > LIKELY, scores["all"] > LIKELY
    return Judged(text, kind, whole, leans, scores["changes"], asks, everything)


def _stand_alone(clauses: Sequence[Judged]) -> bool:
    told = all(each.kind in ("fact", "wish") for each in clauses[:-1])
    return len(clauses) > 1 and told and all(each.whole for each in clauses)


async def _hidden_states(encoder: Encoder, texts: Texts, owner: str) -> Tensor:
    between = encoder.reader.pretrained.sep_token or "\n"
    joined, options = [*map(between.join, texts)], EmbedOptions(truncate=True)
    return torch.from_numpy((await encoder.embed(joined, options, owner)).vectors)


async def _hashed_words(workers: Workers, texts: Texts, owner: str) -> Tensor:
    def vectors() -> Tensor:
        found = torch.zeros(len(texts), WORD_BUCKETS)
        for row, (text,) in zip(found, texts, strict=True):
            words = [
                "^",
                *("0" if x.isdigit() else x for x in _TOKEN.findall(text.casefold())),
                "$",
            ]
            grams = (*words, *map(" ".join, pairwise(words)), " ".join(islice(words, 3)))
            row[[zlib.crc32(each.encode()) % WORD_BUCKETS for each in grams]] = 1
        return found

    return await workers.run(owner, vectors)
