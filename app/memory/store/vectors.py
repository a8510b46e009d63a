"""The episodes' sentence vectors in the store.

They lie in blocks by the episode's number, so that a turn writes one small row and recall reads
few. A place that no episode holds is all zeros.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from .schema import vectors

BLOCK = 64
Codes = NDArray[np.int8]  # [texts, width]: unit vectors times 127


class Encoded(NamedTuple):
    """Some episodes' vectors, with the fingerprint of the encoder that gave them."""

    encoder: str
    codes: Codes


def read(connection: Connection, memory: int, encoder: str) -> tuple[NDArray[np.int64], Codes]:
    """The numbers of the episodes that have a vector, in order, and those vectors."""
    query = select(vectors.c.block, vectors.c.data).filter_by(memory=memory, encoder=encoder)
    if not (rows := connection.execute(query.order_by(vectors.c.block)).all()):
        return np.empty(0, np.int64), np.empty((0, 0), np.int8)
    blocks, data = zip(*rows, strict=True)
    numbers = (np.array(blocks)[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    codes = np.frombuffer(b"".join(data), np.int8).reshape(len(numbers), -1)
    held = np.flatnonzero(codes.any(axis=1))
    gapless = held[-1] - held[0] + 1 == len(held)  # then megabytes need no second copy
    kept = slice(held[0], held[-1] + 1) if gapless else held
    return numbers[kept], codes[kept]


def write(connection: Connection, memory: int, numbers: Sequence[int], encoded: Encoded) -> None:
    """Store vectors. The caller holds the lock on the memory's row."""
    for block, places in _by_block(numbers).items():
        where = {"memory": memory, "encoder": encoded.encoder, "block": block}
        data = connection.scalar(select(vectors.c.data).filter_by(**where))
        codes = _rows(data or bytes(BLOCK * encoded.codes.shape[1]))
        codes[[numbers[place] % BLOCK for place in places]] = encoded.codes[places]
        change = vectors.update().filter_by(**where) if data else vectors.insert().values(where)
        connection.execute(change.values(data=codes.tobytes()))


def erase(connection: Connection, memory: int, numbers: Sequence[int]) -> None:
    """Erase these episodes' vectors, whichever encoders gave them."""
    for block, places in _by_block(numbers).items():
        query = select(vectors.c.encoder, vectors.c.data).filter_by(memory=memory, block=block)
        for encoder, data in connection.execute(query).all():
            codes = _rows(data)
            codes[[numbers[place] % BLOCK for place in places]] = 0
            change = (
                vectors.update().values(data=codes.tobytes()) if codes.any() else vectors.delete()
            )
            connection.execute(change.filter_by(memory=memory, encoder=encoder, block=block))


def _rows(data: bytes) -> Codes:
    return np.frombuffer(bytearray(data), np.int8).reshape(BLOCK, -1)


def _by_block(numbers: Iterable[int]) -> dict[int, list[int]]:
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        places[number // BLOCK].append(place)
    return places
