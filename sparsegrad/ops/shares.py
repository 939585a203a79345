"""Which entries each rank owns, as csrc/shares.h deals them out. All of it is on the CPU."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.cpu import empty, raw
from sparsegrad.ops.interface import Mask


class Part(NamedTuple):
    """Some of the entries of every layer."""

    mask: Mask
    sizes: Tensor  # how many, in each layer


class Shares:
    """How layers of these sizes divide into one rank's own share and those of the others."""

    def __init__(self, sizes: Tensor, rank: int, ranks: int) -> None:
        self.edges = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        owned_below = torch.empty_like(self.edges)
        _core.count_share(rank, ranks, raw(self.edges), raw(owned_below))
        own, others = masks(rank, ranks)
        self.own = Part(own, owned_below.diff())
        self.others = Part(others, sizes - self.own.sizes)
        self.parts = self.others, self.own


@functools.lru_cache(maxsize=64)
def masks(rank: int, ranks: int) -> tuple[Mask, Mask]:
    """The positions that this rank owns, and the rest."""
    period = _core.TURNS * ranks
    packed = empty((period + _core.MASK_OVERRUN + 7) // 8, dtype=torch.uint8)
    _core.mark_share(rank, ranks, raw(packed))
    return Mask(packed, period), Mask(~packed, period)
