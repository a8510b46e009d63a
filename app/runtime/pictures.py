"""Where a job's pictures lie among its positions, and what they change there."""

import hashlib

import numpy as np

from ..contracts import Floats, Ints, Request
from .cells import Labels


class PicturePlaces:
    """One request's picture spans, by position."""

    def __init__(self, request: Request) -> None:
        length = request.prompt_length
        before = length - len(request.prompt)
        self._spans = [(before + each.start, each) for each in request.pictures]
        self.end = max(start + len(span.vectors) for start, span in self._spans)
        self._ahead = np.zeros(length, np.int32)
        # What each of the three axes differs by from the position itself.
        self._shifts = np.zeros((length, 3), np.int32)
        for start, span in self._spans:
            count = len(span.vectors)
            places, end = np.arange(count), start + count
            if span.both_ways:
                self._ahead[start:end] = places[::-1]
            if span.columns:  # the text then goes on from the grid's longer side
                grid = np.stack([0 * places, *divmod(places, span.columns)], axis=1)
                self._shifts[start:end] += grid - places[:, None]
                self._shifts[end:] += grid.max() + 1 - count

    def relabel(self, prompt: Labels) -> None:
        """Give each vector a label that no token has, and no vector of another picture."""
        for start, span in self._spans:
            count = len(span.vectors)
            hashes = np.frombuffer(hashlib.shake_256(span.digest).digest(8 * count), np.int64)
            prompt[start : start + count] = hashes | np.iinfo(np.int64).min

    def chunk_end(self, start: int, end: int) -> int:
        """Where a step that begins at `start` and could go up to `end` is to stop."""
        for first, span in self._spans:
            if span.both_ways and first < end < first + len(span.vectors):
                return first if first > start else first + len(span.vectors)
        return end

    def vectors(self, start: int, end: int) -> list[tuple[int, Floats]]:
        """The runs of vectors between these positions, each with its distance from `start`."""
        return [
            (max(first - start, 0), span.vectors[max(start - first, 0) : end - first])
            for first, span in self._spans
            if first < end and start < first + len(span.vectors)
        ]

    def at(self, positions: Ints) -> tuple[Ints, Ints]:
        """`Batch.ahead` and `Packed.axes` for these. The output is as the prompt's last token."""
        within = positions.clip(max=len(self._ahead) - 1)
        return self._ahead[within], positions[:, None] + self._shifts[within]
