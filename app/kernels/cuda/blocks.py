"""The sizes of the blocks that kernels work on, for each generation of cards.

Hopper's were timed on an H100. The others are the largest that spill no registers, and that fit the
99 KB of shared memory of the smallest Ampere cards.
"""

from bisect import bisect_right
from enum import Enum, auto
from typing import NamedTuple

import torch

from ..groups import GROUP
from ..low_bit import BLOCK


class Cores(Enum):
    """What multiplies matrices in Triton."""

    PLAIN = auto()  # no tensor cores: before Ampere, and for float32
    AMPERE = auto()  # and any later card but Hopper
    HOPPER = auto()

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Cores":
        major, _ = torch.cuda.get_device_capability(device)
        if dtype.itemsize != 2 or major < 8:
            return cls.PLAIN
        return cls.HOPPER if major == 9 else cls.AMPERE


class ProductBlocks(NamedTuple):
    """What one program of a product multiplies at a time, and how it is compiled."""

    rows: int
    outputs: int
    inputs: int  # divides GROUP
    warps: int
    stages: int
    programs: int  # that keep a large card busy; a product with fewer splits its inputs


FEWEST_ROWS = (1, 17, 33, 65)  # for each size of blocks
_PRODUCTS = {
    Cores.PLAIN: [ProductBlocks(16, 32, BLOCK, 4, 2, 400)] * 4,
    Cores.AMPERE: [
        ProductBlocks(16, 64, GROUP, 4, 4, 400),
        *[ProductBlocks(64, 64, GROUP // 2, 4, 4, 400)] * 2,
        ProductBlocks(128, 128, GROUP // 2, 8, 3, 132),
    ],
    Cores.HOPPER: [
        ProductBlocks(16, 64, GROUP, 4, 4, 400),
        ProductBlocks(32, 128, GROUP, 4, 4, 132),
        ProductBlocks(64, 128, GROUP, 4, 3, 132),
        ProductBlocks(128, 128, GROUP, 8, 3, 132),
    ],
}


def product_blocks(rows: int, cores: Cores) -> ProductBlocks:
    return _PRODUCTS[cores][bisect_right(FEWEST_ROWS, max(rows, 1)) - 1]


def expert_blocks(rows: int, int8: bool, cores: Cores) -> ProductBlocks:
    """For an expert of so many rows. Its loops are short, so its largest blocks are shallower."""
    blocks = product_blocks(rows, cores)
    if cores is not Cores.HOPPER or rows < FEWEST_ROWS[-1]:
        return blocks
    # int8 keeps each group's sums beside the total, which doubles its registers.
    return blocks._replace(rows=64, warps=4) if int8 else blocks._replace(inputs=64, warps=4)


class AttentionBlocks(NamedTuple):
    """What one program of attention compares at a time, and how it is compiled."""

    queries: int
    keys: int
    warps: int
    stages: int  # a cell's number takes one before its key can be fetched, so 3 fetch a block ahead


def attention_blocks(split: bool, head_size: int, cores: Cores) -> AttentionBlocks:
    """`split` is for the keys of a single row."""
    if cores is Cores.PLAIN or head_size > 256:
        return AttentionBlocks(8 if head_size > 256 and cores is Cores.PLAIN else 16, 16, 8, 1)
    if head_size <= 128:
        ahead = cores is Cores.HOPPER and not split
        return AttentionBlocks(16 if split else 64, 64, 4, 5 if ahead else 3)
    if cores is Cores.HOPPER:
        return AttentionBlocks(16, 64, 4, 2) if split else AttentionBlocks(64, 32, 4, 3)
    return AttentionBlocks(16 if split else 32, 16, 4, 2)


def recurrence_chunk(cores: Cores) -> tuple[int, int]:
    """The rows of a long span that tensor cores take at a time, and the warps that hold them."""
    return (32, 4) if cores is Cores.HOPPER else (16, 8)
