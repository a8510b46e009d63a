"""The encoding of a call's pictures into vectors, and the cache of those."""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from cachetools import LRUCache

from ..contracts import Floats, PictureSpan
from ..errors import GenerationError, TokenmillError
from ..workers import Workers
from .bridge import safe_to_show
from .model import Model
from .prepare.pictures import PromptPicture, said_of


class PictureEncoder:
    """The way from pictures to the engine's spans. Owners share no vectors, and take turns."""

    def __init__(self, model: Model) -> None:
        self._model, self._workers = model, Workers("pictures", share=1)
        self._seen: LRUCache[tuple[str, bytes], Floats] = LRUCache(
            model.settings.picture_cache_mb * 1e6, getsizeof=lambda vectors: vectors.nbytes
        )
        self._lock = threading.Lock()  # of the cache

    def close(self) -> None:
        self._workers.close()

    async def spans(
        self, pictures: Sequence[PromptPicture], owner: str, variant: Hashable
    ) -> list[PictureSpan]:
        tower, spans = self._model.backend.tower, list[PictureSpan]()
        assert tower
        # All are looked up first, or encoding one could push a later one out of the cache.
        digests = [_digest(each, tower.version(variant)) for each in pictures]
        found = {digest: self._cached((owner, digest)) for digest in digests}
        for picture, digest in zip(pictures, digests, strict=True):
            if (vectors := found[digest]) is None:
                cancelled = threading.Event()
                encode = partial(self._encode, picture, (owner, digest), variant, cancelled)
                vectors = await self._workers.run(owner, encode, on_cancel=cancelled.set)
                found[digest] = vectors
            spans += self._runs(picture, vectors, digest)
        return spans

    def _cached(self, key: tuple[str, bytes]) -> Floats | None:
        with self._lock:
            return self._seen.get(key)

    def _encode(
        self,
        picture: PromptPicture,
        key: tuple[str, bytes],
        variant: Hashable,
        cancelled: threading.Event,
    ) -> Floats:
        def between_layers() -> None:
            if cancelled.is_set():
                raise GenerationError("the call was cancelled")

        vision, tower = self._model.vision, self._model.backend.tower
        assert vision
        assert tower
        if (vectors := self._cached(key)) is not None:  # by a call that this one waited for
            return vectors
        try:
            with said_of(picture.number):
                options = {"return_tensors": "np", **picture.fit.options}
                inputs = vision.processor([picture.file.decode()], **options)
                vectors = tower(vision, inputs, variant, between_layers)
            if len(vectors) != picture.fit.vectors:
                raise ValueError(f"{len(vectors)} vectors for {picture.fit.vectors} tokens")
        except TokenmillError:
            raise
        except Exception as error:
            raise safe_to_show(error) from error
        if vectors.nbytes <= self._seen.maxsize:
            with self._lock:
                self._seen[key] = vectors
        return vectors

    def _runs(
        self, picture: PromptPicture, vectors: Floats, digest: bytes
    ) -> Iterator[PictureSpan]:
        """A span for each run of a picture's vectors, between which its tiles or rows end."""
        places, both_ways = picture.places, self._model.backend.limits.longest_span > 0
        assert places is not None
        for start, end in pairwise([0, *(np.flatnonzero(np.diff(places) > 1) + 1), len(places)]):
            own = digest + int(start).to_bytes(4, "little")
            yield PictureSpan(
                int(places[start]), vectors[start:end], own, picture.fit.columns, both_ways
            )


def _digest(picture: PromptPicture, tower_version: str) -> bytes:
    how = repr((picture.fit.options, tower_version)).encode()
    return hashlib.sha256(picture.file.digest + how).digest()
