"""Parcels: messages of a fixed size, each with entries of one rank's share. See csrc/parcel.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.cpu import empty, raw
from sparsegrad.ops.interface import Sparse


class ParcelFormat:
    """For a model of `entries`: up to `capacity` in a parcel, with values of `bits` bits.

    It works on the CPU, whatever the model's device.
    """

    def __init__(self, entries: int, capacity: int, bits: int, ranks: int) -> None:
        self.capacity = capacity
        self._format = entries, capacity, bits, ranks
        self.size = _core.parcel_size((*self._format, raw(empty(0))))

    def pack(self, entries: Sparse, owners: Sequence[int]) -> Tensor:
        """A parcel for each owner, end to end. The values become what was not sent of them."""
        parcels = empty(len(owners) * self.size, dtype=torch.uint8)
        batch = *self._format, raw(torch.tensor(owners, device="cpu"))
        _core.pack(batch, raw(entries.positions), raw(entries.values), raw(parcels))
        return parcels

    def unpack(self, parcels: Tensor, owners: Sequence[int]) -> Sparse:
        """The sum of the parcels."""
        room = len(owners) * self.capacity
        positions, sums = empty(room), empty(room, dtype=torch.float32)
        batch = *self._format, raw(torch.tensor(owners, device="cpu"))
        count = _core.unpack(batch, *map(raw, (parcels, positions, sums)))
        return Sparse(positions, sums).first(count)
