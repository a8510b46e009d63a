"""A sentence encoder as the memory uses it: texts in, int8 codes out."""

import hashlib
from collections.abc import Sequence

import numpy as np
from cachetools import LRUCache

from ...models.pooling import weights_of
from ...service.embedding import EmbedOptions, Encoder
from ...service.prepare.texts import Use
from ..store.vectors import Codes

MOST_TOKENS = 512  # of a text, whatever shorter length its encoder was trained on
QUERY_CHARACTERS = 600  # the last ones said, which is where a long message has its question
RECENT_TEXTS = 32


class Coder:
    """One of the engine's encoders, whose vectors are scaled to length 127 and rounded."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.width = encoder, encoder.dimensions
        self._prompts = {
            use: encoder.reader.prompt_for(EmbedOptions(), use) for use in ("query", "document")
        }
        pooling = " ".join(encoder.backend.pooler.modes)
        self.kind = f"{fingerprint(encoder)} {pooling} {self._prompts['document']}"
        # A turn's text is a query first, and then an episode.
        self._recent: LRUCache[tuple[str, str, str], Codes] = LRUCache(RECENT_TEXTS)

    async def codes(self, texts: Sequence[str], use: Use = "document", owner: str = "") -> Codes:
        key = (owner, self._prompts[use], texts[0]) if len(texts) == 1 else None
        if key and key in self._recent:
            return self._recent[key]
        options = EmbedOptions(input_type=use, truncate=True, normalize=True)
        vectors, _ = await self._encoder.embed(texts, options, owner)
        codes: Codes = (127 * vectors).round().astype(np.int8)
        if key:
            self._recent[key] = codes
        return codes

    def pieces(self, text: str) -> int:
        """The number of a text's tokens. An unknown one counts as several."""
        tokenizer = self._encoder.reader.pretrained
        tokens = tokenizer.tokenize(text, verbose=False)
        return len(tokens) + 2 * int(tokens.count(tokenizer.unk_token))


def fingerprint(encoder: Encoder) -> str:
    """A hash of the start of each weight. Stored codes are made again if it changes."""
    digest, modules = hashlib.sha256(), encoder.reader.recipe.modules
    for weights in (encoder.backend.checkpoint.open_weights(), *map(weights_of, modules)):
        for name in sorted(weights):
            if "pooler" not in name and not name.endswith("_ids"):  # saved by some tools only
                digest.update(weights.peek(name).flatten()[:256].float().numpy().tobytes())
    return digest.hexdigest()
