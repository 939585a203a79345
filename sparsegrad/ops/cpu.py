"""The operations of `interface.py` on the C core. This file allocates; the core only fills in."""

import ctypes
import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.interface import Search, Sparse

CPU = torch.device("cpu")
raw = torch.to_dlpack  # a tensor as the core takes it


def supported_isas() -> list[str]:
    """The instruction sets of this CPU, fastest first."""
    names = map(_core.supported_isa, itertools.count())
    return [str(name) for name in itertools.takewhile(bool, names)]


def use_isa(name: str) -> None:
    if not _core.use_isa(name):
        choices = ", ".join(supported_isas())
        raise ValueError(f"SPARSEGRAD_ISA must be one of {choices} on this CPU, got {name!r}")


def _use_pytorchs_threads() -> None:
    """Through its stable C interface."""
    libtorch = ctypes.CDLL(torch._C.__file__)
    functions = libtorch.torch_parallel_for, libtorch.torch_get_num_threads
    _core.use_pool(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


use_isa(os.environ.get("SPARSEGRAD_ISA") or supported_isas()[0])
_use_pytorchs_threads()


def empty(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """On the CPU, whatever the script's default device."""
    return torch.empty(shape, dtype=dtype, device=CPU)


def _count_reaching(source: Any, thresholds: Tensor) -> Tensor:
    counts = empty(thresholds.numel())
    _core.count_reaching(source, raw(thresholds), raw(counts))
    return counts


class FlatView:
    def __init__(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> None:
        self.bound, self._entries = _core.bind(raw(residual), tuple(map(raw, buckets)), raw(places))
        self.pieces = places.shape[0]

    def measure(self, turn: int | None = None) -> Tensor:
        moments = empty(self.pieces, 3, dtype=torch.float64)
        _core.measure(self.bound, raw(moments), -1 if turn is None else turn % 2**30)
        return moments

    def accumulate(self, factor: float) -> None:
        _core.accumulate(self.bound, factor)

    def release(self, scale: float) -> None:
        _core.release(self.bound, scale)

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        table = raw(segments)
        positions = empty(_core.count_selected(self._entries, table, owner))
        _core.select(self.bound, table, owner, factor is not None, factor or 0, raw(positions))
        return positions

    def select_among(self, searches: Sequence[Search], factor: float | None = None) -> list[Sparse]:
        results, arguments = [], []
        for segments, mask in searches:
            table = raw(segments)
            most = _core.count_selected(self._entries, table, 0)
            positions, values = empty(most), empty(most, dtype=torch.float32)
            results.append(Sparse(positions, values))
            arguments.append((table, raw(mask.packed), mask.period, raw(positions), raw(values)))
        counts = _core.select_among(self.bound, factor is not None, factor or 0, *arguments)
        return [result.first(count) for result, count in zip(results, counts, strict=False)]

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        return _count_reaching(self.bound, thresholds)

    def read(self, positions: Tensor) -> Tensor:
        values = empty(positions.numel(), dtype=torch.float32)
        _core.read(self.bound, raw(positions), raw(values))
        return values

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        values = empty(positions.numel(), dtype=dtype)
        _core.take(self.bound, raw(positions), raw(values))
        return values

    def write(self, positions: Tensor, values: Tensor) -> None:
        _core.write(self.bound, raw(positions), raw(values))

    def add(self, positions: Tensor, values: Tensor) -> None:
        _core.add(self.bound, raw(positions), raw(values))

    def add_and_read(self, positions: Tensor, values: Tensor) -> None:
        _core.add_and_read(self.bound, raw(positions), raw(values))

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        _core.deliver(self.bound, raw(positions), raw(values), scale)


def bind(residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> FlatView:
    return FlatView(residual, buckets, places)


def bind_vector(values: Tensor) -> FlatView:
    """A float32 vector in the residual's place, to select from."""
    return FlatView(values, [values], torch.tensor([(values.numel(), 0, 0, 0)], device=CPU))


def catch_up(tensors: Sequence[Any], positions: Tensor, rows: Tensor, table: Tensor) -> None:
    peaks = empty(tensors[0].pieces, dtype=torch.float32)
    _core.catch_up(*map(raw, (positions, rows, table, peaks)), *(view.bound for view in tensors))


def topk(values: Tensor, k: int) -> Tensor:
    positions = empty(k)
    _core.topk(raw(values), raw(positions))
    return positions


def count_reaching(values: Tensor, thresholds: Tensor) -> Tensor:
    return _count_reaching(raw(values), thresholds)


def union(a: Tensor, b: Tensor) -> Tensor:
    positions = empty(a.numel() + b.numel())
    return positions[: _core.merge(raw(a), raw(b), raw(positions))]


def merge(a: Sparse, b: Sparse, replace: bool = False) -> Sparse:
    """With `replace`, b's values replace a's instead of adding to them."""
    positions = empty(a.positions.numel() + b.positions.numel())
    sums = empty(positions.numel(), dtype=torch.float32)
    values = raw(a.values), raw(b.values), raw(sums)
    count = _core.merge(raw(a.positions), raw(b.positions), raw(positions), values, replace)
    return Sparse(positions, sums).first(count)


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
