"""How near texts are in meaning, by one sentence encoder or several.

A text's code is the encoders' vectors side by side. The first encoder reads every text. Another
one leaves zeros where a text is not in its language, and two texts are compared by the encoders
that read both.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...contracts import Floats
from ...service.prepare.texts import Use
from ...workers import Workers
from ..store.vectors import Codes, Encoded
from .encoders import QUERY_CHARACTERS, Coder

NEAREST_ANCHORS = 4
# A tokenizer cuts a foreign language into many more pieces than a multilingual one does.
FOREIGN_PIECES = 1.15

# Anchors: sentences that give any encoder's cosines a scale. An episode is relevant by how much
# nearer it is to a text than the nearest of these.
ANCHORS = (
    "Which river flows through Budapest?",
    "How are glaciers formed?",
    "Who invented the telephone?",
    "What does this word mean?",
    "Why do leaves turn yellow?",
    "How much is half of ninety?",
    "The committee approved the budget on Tuesday.",
    "Copper conducts heat better than iron does.",
    "The function raises an error if the file is missing.",
    "Boats leave the harbour at dawn.",
    "The railway reached the valley in 1848.",
    "Rent is due on the first day of the month.",
    "Bees pollinate most fruit trees.",
    "The second act opens in a ruined castle.",
    "Write a short story about a lighthouse.",
    "List the steps in order.",
    "Explain the rules of chess.",
    "Please rewrite this paragraph.",
    "Good evening.",
    "All right, thank you.",
    "Le musée est fermé le lundi.",
    "Wann beginnt die Vorstellung?",
    "明天会下雨。",
    "ما هي أكبر صحراء؟",
)


class Query(NamedTuple):
    """A text as the encoders see it."""

    code: Codes  # [width]
    chance: Sequence[float]  # for each encoder, the cosine that an episode would have by chance


class Embedder:
    """The encoders that `MEMORY_EMBEDDER` names."""

    def __init__(self, coders: Sequence[Coder]) -> None:
        self._coders, self._anchors = coders, list[Codes]()
        *self._starts, self._width = accumulate(each.width for each in coders)
        kinds = "\n".join(each.kind for each in coders)
        self.fingerprint = hashlib.sha256(kinds.encode()).hexdigest()[:32]

    async def calibrate(self) -> None:
        """Encode the anchors. Nothing else works before that, and it needs the engine running."""
        self._anchors = [await coder.codes(ANCHORS) for coder in self._coders]

    async def encode(self, episodes: Sequence[str], owner: str, workers: Workers) -> Encoded:
        places = await workers.run(owner, partial(self._read_by_each, episodes), len(episodes) > 1)
        return Encoded(self.fingerprint, await self._codes(episodes, places, "document", owner))

    async def query(self, said: str, owner: str) -> Query:
        texts = [said[-QUERY_CHARACTERS:]]
        (code,) = await self._codes(texts, self._read_by_each(texts), "query", owner)
        cosines = map(_cosines, self._anchors, self._parts(code))
        return Query(code, [float(np.sort(each)[-NEAREST_ANCHORS:].mean()) for each in cosines])

    def margins(self, codes: Codes, query: Query) -> Floats:
        """Cosines on a scale that is alike for all encoders: 0 for chance, 1 for the same text."""
        margins, read = [], list[Any]()
        parts = zip(self._parts(codes), self._parts(query.code), query.chance, strict=True)
        for own, other, floor in parts:
            cosines = _cosines(own, other)
            margins.append((cosines - floor) / max(1 - floor, 1e-3))
            read.append((cosines != 0) | (not read))
        return np.asarray(np.average(margins, axis=0, weights=read), np.float32)

    def _parts(self, codes: Codes) -> list[Codes]:
        return np.split(codes, self._starts, axis=-1)

    def _read_by_each(self, texts: Sequence[str]) -> list[list[int]]:
        """For each encoder, the places of the texts that are in a language of its."""
        first, *others = self._coders
        most = [FOREIGN_PIECES * first.pieces(text) for text in texts] if others else []
        return [[*range(len(texts))]] + [
            [place for place, text in enumerate(texts) if coder.pieces(text) <= most[place]]
            for coder in others
        ]

    async def _codes(
        self, texts: Sequence[str], places: Sequence[list[int]], use: Use, owner: str
    ) -> Codes:
        codes = np.zeros((len(texts), self._width), np.int8)

        async def fill(coder: Coder, part: Codes, read: list[int]) -> None:
            if read:
                part[read] = await coder.codes([texts[place] for place in read], use, owner)

        # Together, so that they wait only once for the step of the model that generates.
        await asyncio.gather(*map(fill, self._coders, self._parts(codes), places))
        return codes


def _cosines(codes: Codes, code: Codes) -> Floats:
    """Those of each of `codes` with one code. The sums are exact."""
    return np.asarray(np.einsum("ij,j->i", codes, code, dtype=np.int32) / 127**2, np.float32)
