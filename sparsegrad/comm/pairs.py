"""Messages of (position, value) pairs: the values, then the code of their positions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsegrad.comm.exchange import reinterpret
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Ops, Segment, Sparse, as_table


class PairFormat:
    """A message for each list of segments. Both ends know the lists, and so the sizes."""

    def __init__(self, ops: Ops, dtype: torch.dtype, contents: Sequence[Sequence[Segment]]) -> None:
        self._ops, self._dtype = ops, dtype
        self._table = as_table(
            [Segment(*part[:3], index) for index, parts in enumerate(contents) for part in parts]
        )
        self._code_sizes = plan.coded_sizes(self._table, len(contents))
        self._value_sizes = [dtype.itemsize * sum(p.quota for p in parts) for parts in contents]
        self.sizes = [a + b for a, b in zip(self._value_sizes, self._code_sizes, strict=True)]

    def pack(self, pairs: Sparse, index: int = 0) -> Tensor:
        code = self._ops.encode(self._table, index, pairs.positions, self._code_sizes[index])
        return torch.cat([reinterpret(pairs.values, torch.uint8), code])

    def unpack(self, messages: Sequence[Tensor]) -> Sparse:
        """The pairs of all the messages, one after another."""
        if [len(message) for message in messages] != self.sizes:
            raise ValueError("damaged message: it has the wrong length")
        parts = list(zip(messages, self._value_sizes, strict=True))
        values = torch.cat([message[:size] for message, size in parts])
        codes = torch.cat([message[size:] for message, size in parts])
        positions = self._ops.decode(self._table, len(messages), codes)
        return Sparse(positions, reinterpret(values, self._dtype))
