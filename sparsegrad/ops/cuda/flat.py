"""Passes over the residual and the buckets, selection, and changes at listed positions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops import masked
from sparsegrad.ops.cpu import raw
from sparsegrad.ops.cuda import driver
from sparsegrad.ops.cuda.arguments import dtype_code, exactly, one_each, sums_before
from sparsegrad.ops.interface import OWNER, QUOTA, Search, Segment, Sparse, as_table, upload

_DIGIT_SHIFTS = range(32 - _core.CUDA_DIGIT_BITS, -1, -_core.CUDA_DIGIT_BITS)
_FAULTS = {
    _core.CUDA_DAMAGED_MESSAGE: "damaged message: its positions do not fit their segment",
    _core.CUDA_BAD_POSITIONS: "positions must ascend strictly, and lie in range",
}


def _tiles(lengths: Tensor) -> Tensor:
    return (lengths + _core.CUDA_TILE - 1) // _core.CUDA_TILE


class Pieces:
    """A table of pieces on its GPU, and what needs nothing more."""

    def __init__(self, table: Tensor, device: torch.device) -> None:
        """A row has a length, the addresses of the residual and the gradient, and a dtype."""
        self._device, self.program = device, driver.program_on(device)
        self.lengths = table[:, 0]
        self._entries = int(self.lengths.sum())
        pieces = torch.cat([sums_before(self.lengths)[:, None], table], 1)
        self.pieces = upload(pieces, device), len(table)

    def _job(self, starts: Tensor, lengths: Tensor, quotas: Tensor) -> tuple[Any, ...]:
        columns = starts, lengths, sums_before(_tiles(lengths)), quotas, sums_before(quotas)
        return *self.pieces, upload(torch.stack(columns, 1), self._device), len(starts)

    @cached_property
    def _every_piece(self) -> tuple[int, tuple[Any, ...]]:
        """The number of tiles and the job, with a run for each piece."""
        lengths = self.lengths
        return int(_tiles(lengths).sum()), self._job(sums_before(lengths), lengths, 0 * lengths)

    def new(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        positions = self.new(_core.count_selected(self._entries, raw(segments), owner))
        owned = segments[(segments[:, OWNER] == owner) & (segments[:, QUOTA] > 0)]
        starts, lengths, quotas, _ = owned.unbind(1)
        tiles = int(_tiles(lengths).sum())
        if factor is not None:  # the gaps are runs too
            edges = (
                starts.new_tensor([0]),
                starts + lengths,
                starts,
                starts.new_tensor([self._entries]),
            )
            after, until = torch.cat(edges).chunk(2)
            starts, lengths = torch.cat([starts, after]), torch.cat([lengths, until - after])
            quotas = torch.cat([quotas, 0 * after])
        job, launch = self._job(starts, lengths, quotas), self.program.launch

        searches = self.new(len(owned), _core.CUDA_SEARCH_WORDS).zero_()
        marks = self.new(tiles, _core.CUDA_THREADS, dtype=torch.int32)
        adding = factor is not None, float(factor or 0), searches
        launch("estimate_floors", len(owned), *job, *adding)
        launch("mark_candidates", int(_tiles(lengths).sum()), *job, *adding, marks)
        for shift in _DIGIT_SHIFTS:
            launch("count_digits", tiles, *job, searches, marks, shift)
            launch("pick_digits", len(owned), searches, shift)
        counts = self.new(2, tiles + 1).zero_()
        launch("tally", tiles, *job, searches, marks, *counts)
        launch("write_chosen", tiles, *job, searches, marks, *counts.cumsum(1), positions)
        return positions

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        (tiles, job), counts = self._every_piece, self.new(len(thresholds)).zero_()
        floors = upload(exactly(torch.float32, thresholds), self._device)
        self.program.launch("count_reaching", tiles, *job, floors, len(floors), counts)
        return counts.cpu()


def _vector(values: Tensor) -> Pieces:
    if not values.is_contiguous():
        raise TypeError("expected a contiguous tensor")
    row = values.numel(), 0, values.data_ptr(), dtype_code(values)
    return Pieces(torch.tensor([row], device="cpu"), values.device)


class FlatView(Pieces):
    def __init__(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> None:
        self._buffers = exactly(torch.float32, residual), *buckets  # the table only points to them
        if not all(b.is_contiguous() and b.device == residual.device for b in self._buffers):
            raise TypeError("expected contiguous tensors on one device")
        self._places = places
        facts = [(b.numel(), b.data_ptr(), b.itemsize, dtype_code(b)) for b in buckets]
        length, offset, bucket, at = places.unbind(1)
        size, address, itemsize, dtype = places.new_tensor(facts).view(-1, 4)[bucket].unbind(1)
        outside = (offset + length > residual.numel()) | (at + length > size)
        if (places < 0).any() or outside.any():
            raise ValueError("a piece lies outside its buffer")
        addresses = residual.data_ptr() + residual.itemsize * offset, address + itemsize * at
        super().__init__(torch.stack([length, *addresses, dtype], 1), residual.device)

    def measure(self, turn: int | None = None) -> Tensor:
        (tiles, job), fault = self._every_piece, self.program.fault
        sums = self.new(tiles, 3, dtype=torch.float64)
        moments = self.new(3 * len(self.lengths), dtype=torch.float64)
        self.program.launch("measure_tiles", tiles, *job, sums)
        self.program.launch("sum_tiles", len(moments), job[2], sums, moments)
        fetched = torch.cat([moments, fault]).cpu()
        if code := int(fetched[-1]):
            fault.zero_()
            raise ValueError(_FAULTS[code])
        return fetched[:-1].view(-1, 3)

    def accumulate(self, factor: float) -> None:
        self.select(as_table([]), 0, factor)

    def select_among(self, searches: Sequence[Search], factor: float | None = None) -> list[Sparse]:
        if factor is not None:
            self.accumulate(factor)
        return [masked.select_among(bind, self._buffers[0], self._places, one) for one in searches]

    def release(self, scale: float) -> None:
        tiles, job = self._every_piece
        self.program.launch("release", tiles, *job, float(scale))

    def _move(self, what: int, positions: Tensor, values: Tensor, scale: float = 1) -> Tensor:
        count, program = one_each(positions, values), self.program
        pairs = positions, values, dtype_code(values), count
        program.launch_threads(
            "move_values", count, *self.pieces, *pairs, what, float(scale), program.fault
        )
        return values

    def read(self, positions: Tensor) -> Tensor:
        return self._move(_core.READ, positions, self.new(len(positions), dtype=torch.float32))

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        return self._move(_core.TAKE, positions, self.new(len(positions), dtype=dtype))

    def write(self, positions: Tensor, values: Tensor) -> None:
        self._move(_core.WRITE, positions, values)

    def add(self, positions: Tensor, values: Tensor) -> None:
        self._move(_core.ADD, positions, values)

    def add_and_read(self, positions: Tensor, values: Tensor) -> None:
        self._move(_core.ADD_AND_READ, positions, values)

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        self._move(_core.DELIVER, positions, values, scale)


def bind(residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> FlatView:
    return FlatView(residual, buckets, places)


def catch_up(tensors: Sequence[Any], positions: Tensor, rows: Tensor, table: Tensor) -> None:
    lengths, program = tensors[0].lengths, tensors[0].program
    if not all(torch.equal(view.lengths, lengths) for view in tensors):
        raise ValueError("an optimizer's tensors must have the lengths of the weights")
    pieces = [*(view.pieces[0] for view in tensors), None][:3]
    count = one_each(positions, exactly(torch.int32, rows))
    late = positions, rows, count, upload(exactly(torch.float32, table), rows.device), len(table)
    peaks = None
    if pieces[2] is None:
        peaks = tensors[0].new(len(lengths), dtype=torch.float32)
        program.launch_threads("find_peaks", len(lengths), pieces[0], len(lengths), peaks)
    program.launch_threads("catch_up", count, *pieces, len(lengths), peaks, *late, program.fault)


def topk(values: Tensor, k: int) -> Tensor:
    return _vector(values).select(as_table([Segment(0, values.numel(), k, 0)]), 0)


def count_reaching(values: Tensor, thresholds: Tensor) -> Tensor:
    return _vector(values).count_reaching(thresholds)
