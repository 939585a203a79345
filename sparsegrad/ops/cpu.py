"""The operations of `interface.py` on the C core. This file allocates; the core only fills in."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.interface import Segment, Sparse, as_table

raw = torch._C._to_dlpack  # a tensor as the core takes it


def supported_isas() -> list[str]:
    """The instruction sets of this CPU, fastest first."""
    names = map(_core.supported_isa, itertools.count())
    return [str(name) for name in itertools.takewhile(bool, names)]


def use_isa(name: str) -> None:
    if not _core.use_isa(name):
        choices = ", ".join(supported_isas())
        raise ValueError(f"SPARSEGRAD_ISA must be one of {choices} on this CPU, got {name!r}")


use_isa(os.environ.get("SPARSEGRAD_ISA") or supported_isas()[0])


def empty(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """On the CPU, whatever the script's default device."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def _select(source: Any, segments: Tensor, owner: int, factor: float | None) -> Tensor:
    table = raw(segments)
    count, scratch_words = _core.select_sizes(source, table, owner)
    positions, scratch = empty(count), empty(scratch_words)
    accumulate = factor is not None
    _core.select(source, table, owner, accumulate, factor or 0, raw(positions), raw(scratch))
    return positions


def _count_reaching(source: Any, thresholds: Tensor) -> Tensor:
    counts = empty(thresholds.numel())
    _core.count_reaching(source, raw(thresholds), raw(counts))
    return counts


class Model:
    def __init__(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> None:
        self._bound = _core.bind(raw(residual), tuple(map(raw, buckets)), raw(places))
        self._pieces = len(places)

    def measure(self) -> Tensor:
        moments = empty(self._pieces, 3, dtype=torch.float64)
        _core.measure(self._bound, raw(moments))
        return moments

    def accumulate(self, factor: float) -> None:
        _core.accumulate(self._bound, factor)

    def release(self, scale: float) -> None:
        _core.release(self._bound, scale)

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        return _select(self._bound, segments, owner, factor)

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        return _count_reaching(self._bound, thresholds)

    def read(self, positions: Tensor) -> Tensor:
        values = empty(positions.numel(), dtype=torch.float32)
        _core.read(self._bound, raw(positions), raw(values))
        return values

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        values = empty(positions.numel(), dtype=dtype)
        _core.take(self._bound, raw(positions), raw(values))
        return values

    def write(self, positions: Tensor, values: Tensor) -> None:
        _core.write(self._bound, raw(positions), raw(values))

    def add(self, positions: Tensor, values: Tensor) -> None:
        _core.add(self._bound, raw(positions), raw(values))

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        _core.deliver(self._bound, raw(positions), raw(values), scale)

    def gather(self, positions: Tensor) -> Tensor:
        values = empty(positions.numel(), dtype=torch.float32)
        _core.gather(self._bound, raw(positions), raw(values))
        return values

    def scatter(self, positions: Tensor, values: Tensor) -> None:
        _core.scatter(self._bound, raw(positions), raw(values))


def bind(residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> Model:
    return Model(residual, buckets, places)


def topk(values: Tensor, k: int) -> Tensor:
    return _select(raw(values), as_table([Segment(0, values.numel(), k, 0)]), 0, None)


def count_reaching(values: Tensor, thresholds: Tensor) -> Tensor:
    return _count_reaching(raw(values), thresholds)


def union(a: Tensor, b: Tensor) -> Tensor:
    positions = empty(a.numel() + b.numel())
    return positions[: _core.merge(raw(a), raw(b), raw(positions))]


def merge(a: Sparse, b: Sparse) -> Sparse:
    positions = empty(a.positions.numel() + b.positions.numel())
    sums = empty(positions.numel(), dtype=torch.float32)
    values = raw(a.values), raw(b.values), raw(sums)
    count = _core.merge(raw(a.positions), raw(b.positions), raw(positions), values)
    return Sparse(positions[:count], sums[:count])


def average(rows: Tensor) -> tuple[Tensor, Tensor]:
    count, columns = rows.shape
    mean, owed = empty(columns, dtype=rows.dtype), empty(columns, dtype=torch.float32)
    _core.average(raw(rows), count, raw(mean), raw(owed))
    return mean, owed


def encode(segments: Tensor, owner: int, positions: Tensor, size: int) -> Tensor:
    message = empty(size, dtype=torch.uint8)
    _core.encode(raw(segments), owner, raw(positions), raw(message))
    return message


def decode(segments: Tensor, ranks: int, messages: Tensor) -> Tensor:
    table, cursors = raw(segments), raw(empty(ranks))
    positions = empty(_core.coded_sizes(table, cursors))
    _core.decode(table, cursors, raw(messages), raw(positions))
    return positions
