"""Parcels: messages of a fixed size, each with entries of one rank's share. See csrc/parcel.h."""

from collections.abc import Sequence
from typing import Any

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
        self._batches: dict[tuple[int, ...], Any] = {}
        self.size = _core.parcel_size(self._batch(()))

    def pack(self, entries: Sparse, owners: Sequence[int]) -> Tensor:
        """A parcel for each owner, end to end. The values become what was not sent of them."""
        parcels = empty(len(owners) * self.size, dtype=torch.uint8)
        _core.pack(self._batch(owners), raw(entries.positions), raw(entries.values), raw(parcels))
        return parcels

    def unpack(self, parcels: Tensor, owners: Sequence[int]) -> Sparse:
        """The sum of a parcel for each owner."""
        room = len(owners) * self.capacity
        positions, sums = empty(room), empty(room, dtype=torch.float32)
        count = _core.unpack(self._batch(owners), raw(parcels), raw(positions), raw(sums))
        return Sparse(positions, sums).first(count)

    def _batch(self, owners: Sequence[int]) -> Any:
        if (key := tuple(owners)) not in self._batches:
            as_tensor = torch.tensor(key, dtype=torch.int64, device="cpu")
            self._batches[key] = *self._format, raw(as_tensor)
        return self._batches[key]
