"""KV cells: the pool of free ones, and the prefix cache, a radix tree from tokens to cells."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..contracts import Ints

# What the cache knows positions by: a token's id, or a negative hash of a picture's vector.
Labels = NDArray[np.int64]

NO_CELLS: Ints = np.empty(0, np.int32)
NO_LABELS: Labels = np.empty(0, np.int64)


def common_length(first: Labels, second: Labels) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Companion(Protocol):
    """A pool whose entries each go with a cell."""

    def forget(self, cells: Ints) -> None:
        """Free the entries of these cells."""

    def hand_over(self, cells: Ints, equals: Ints) -> None:
        """Pass the entries of duplicates to the cached cells that lack one."""


class CellPool:
    """The free cells, as a stack, so that freed ones are reused before fresh memory is touched."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._stack = np.arange(size - 1, -1, -1, dtype=np.int32)
        self.companions: list[Companion] = []

    def take(self, count: int) -> Ints:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, cells: Ints) -> None:
        for companion in self.companions:
            companion.forget(cells)
        self._stack[self.free : self.free + len(cells)] = cells[::-1]
        self.free += len(cells)


@dataclass(slots=True, eq=False)
class Node:
    """A run of cached tokens with their cells."""

    parent: "Node | None"
    scope: Hashable  # whatever shaped the KV besides the tokens, and who may see it
    tokens: Labels
    cells: Ints
    readers: int = 0  # leases that hold this node or one below it
    children: dict[Hashable, "Node"] = field(default_factory=dict)

    @property
    def key(self) -> Hashable:
        return self.scope, int(self.tokens[0])


def _path(node: Node, scope: Hashable, tokens: Labels) -> Iterator[tuple[Node, int]]:
    """The nodes below one that continue with these tokens, and how many of them each has."""
    while len(tokens) and (child := node.children.get((scope, int(tokens[0])))):
        shared = common_length(child.tokens, tokens)
        node, tokens = child, tokens[shared:] if shared == len(child.tokens) else NO_LABELS
        yield child, shared


class PrefixCache:
    """The tree of cached prefixes. It evicts the least recently used when the pool runs short."""

    def __init__(self, pool: CellPool, capacity: int) -> None:
        self.pool = pool
        self.idle_cells = 0
        self.capacity = capacity  # of idle cells; 0 turns sharing off
        self.root = Node(None, None, NO_LABELS, NO_CELLS)
        self.claims: set[Hashable] = set()  # the continuations that the next step computes
        # By owner, the `time.monotonic` of the last erasure. It is part of the scope, so earlier
        # entries are out of reach, and are soon evicted. Any thread may set it.
        self.erasures: dict[str, float] = {}
        # Unread nodes, oldest first. Paths are released leaf first, so the oldest is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def take(self, count: int) -> Ints | None:
        """Free cells, after evicting as many as it takes; None if there are not enough."""
        if count > self.pool.free + self.idle_cells:
            return None
        self._evict(count - self.pool.free)
        return self.pool.take(count)

    def peek(self, node: Node, scope: Hashable, tokens: Labels) -> Ints:
        """The cells that `hold` would pass."""
        return np.concatenate([NO_CELLS, *(n.cells[:k] for n, k in _path(node, scope, tokens))])

    def hold(self, node: Node, scope: Hashable, tokens: Labels) -> tuple[Node, Ints]:
        """Move a hold down from `node`, over as many of the next tokens as are cached.

        Returns the node that is now held, and the cells passed. They stay until `release`.
        """
        cells = [NO_CELLS]
        for child, shared in _path(node, scope, tokens):
            if shared < len(child.tokens):
                child = self._split(child, shared)
            elif not child.readers:
                del self._idle[child]
            if not child.readers:
                self.idle_cells -= shared
            child.readers += 1
            node = child
            cells.append(child.cells)
        return node, np.concatenate(cells)

    def release(self, node: Node) -> None:
        while node.parent:
            node.readers -= 1
            if not node.readers:
                self._idle[node] = None
                self.idle_cells += len(node.cells)
            node = node.parent
        self._evict(self.idle_cells - self.capacity)

    def insert(self, node: Node, scope: Hashable, tokens: Labels, cells: Ints) -> tuple[Node, Ints]:
        """As `hold`, but over all the tokens. It takes over their cells, and frees duplicates."""
        node, known = self.hold(node, scope, tokens)
        for companion in self.pool.companions:
            companion.hand_over(cells[: len(known)], known)
        self.pool.give_back(cells[: len(known)])
        if len(fresh := cells[len(known) :].copy()):
            leaf = Node(node, scope, tokens[len(known) :].copy(), fresh, readers=1)
            node.children[leaf.key] = leaf
            node = leaf
        return node, np.concatenate([known, fresh])

    def _split(self, node: Node, length: int) -> Node:
        """Put a new node for the first `length` tokens above `node`, which leases may hold."""
        assert node.parent
        head = Node(
            node.parent, node.scope, node.tokens[:length], node.cells[:length], node.readers
        )
        node.parent.children[head.key] = head
        node.parent, node.tokens, node.cells = head, node.tokens[length:], node.cells[length:]
        head.children[node.key] = node
        return head

    def _evict(self, count: int) -> None:
        while count > 0:
            leaf = next(iter(self._idle))
            assert leaf.parent
            kept = max(0, len(leaf.cells) - count)
            freed = leaf.cells[kept:]
            if kept:
                leaf.tokens, leaf.cells = leaf.tokens[:kept], leaf.cells[:kept]
            else:
                del self._idle[leaf], leaf.parent.children[leaf.key]
            self.pool.give_back(freed)
            self.idle_cells -= len(freed)
            count -= len(freed)
