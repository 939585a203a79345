"""The operations of `interface.py` on the kernels in csrc/cuda/, with memory from PyTorch.

Only `measure`, `count_reaching`, `union` and `merge` wait for the GPU. So bad positions and damaged
messages, which the kernels skip, raise at the next `measure`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops import driver, plan
from sparsegrad.ops.cpu import raw
from sparsegrad.ops.interface import (
    GRADIENT_DTYPES,
    LENGTH,
    OWNER,
    QUOTA,
    START,
    Segment,
    Sparse,
    as_table,
    upload,
)

# These follow the structs and enums of csrc/.
TILE = 32 * driver.THREADS
_SEARCH_WORDS = 4 + driver.THREADS
_DIGIT_SHIFTS = (24, 16, 8, 0)
_READ, _TAKE, _WRITE, _ADD, _DELIVER = range(5)
_FAULTS = {
    1: "damaged message: its positions do not fit their segment",
    2: "positions must ascend strictly, and lie in range",
}


def _dtype_code(values: Tensor) -> int:
    if values.dtype not in GRADIENT_DTYPES:
        raise TypeError("expected float32, bfloat16 or float16")
    return GRADIENT_DTYPES.index(values.dtype)


def _exactly(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if tensor.dtype != dtype:
        raise TypeError(f"expected {dtype}".replace("torch.", ""))
    return tensor


def _one_each(positions: Tensor, values: Tensor) -> int:
    if _exactly(torch.int64, positions).numel() != values.numel():
        raise ValueError("expected one value for each position")
    return values.numel()


def _sums_before(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _tiles(lengths: Tensor) -> Tensor:
    return (lengths + TILE - 1) // TILE


class _Pieces:
    """A model's table of pieces on its GPU, and what needs nothing more."""

    def __init__(self, rows: list[tuple[int, int, int, int]], device: torch.device) -> None:
        """A row has a length, the addresses of the residual and the gradient, and a dtype."""
        self._device, self._program = device, driver.program_on(device)
        table = torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, 4)
        self._lengths = table[:, 0]
        self._entries = int(self._lengths.sum())
        pieces = torch.cat([_sums_before(self._lengths)[:, None], table], 1)
        self._pieces = upload(pieces, device), len(rows)

    def _job(self, starts: Tensor, lengths: Tensor, quotas: Tensor) -> tuple[Any, ...]:
        columns = starts, lengths, _sums_before(_tiles(lengths)), quotas, _sums_before(quotas)
        return *self._pieces, upload(torch.stack(columns, 1), self._device), len(starts)

    @cached_property
    def _every_piece(self) -> tuple[int, tuple[Any, ...]]:
        """The number of tiles and the job, with a run for each piece."""
        lengths = self._lengths
        return int(_tiles(lengths).sum()), self._job(_sums_before(lengths), lengths, 0 * lengths)

    def _new(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        positions = self._new(_core.count_selected(self._entries, raw(segments), owner))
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
        job, launch = self._job(starts, lengths, quotas), self._program.launch

        searches = self._new(len(owned), _SEARCH_WORDS).zero_()
        marks = self._new(tiles, driver.THREADS, dtype=torch.int32)
        adding = factor is not None, float(factor or 0), searches
        launch("estimate_floors", len(owned), *job, *adding)
        launch("mark_candidates", int(_tiles(lengths).sum()), *job, *adding, marks)
        for shift in _DIGIT_SHIFTS:
            launch("count_digits", tiles, *job, searches, marks, shift)
            launch("pick_digits", len(owned), searches, shift)
        counts = self._new(2, tiles + 1).zero_()
        launch("tally", tiles, *job, searches, marks, *counts)
        launch("write_chosen", tiles, *job, searches, marks, *counts.cumsum(1), positions)
        return positions

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        (tiles, job), counts = self._every_piece, self._new(len(thresholds)).zero_()
        floors = upload(_exactly(torch.float32, thresholds), self._device)
        self._program.launch("count_reaching", tiles, *job, floors, len(floors), counts)
        return counts.cpu()


def _vector(values: Tensor) -> _Pieces:
    if not values.is_contiguous():
        raise TypeError("expected a contiguous tensor")
    return _Pieces([(values.numel(), 0, values.data_ptr(), _dtype_code(values))], values.device)


class Model(_Pieces):
    def __init__(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> None:
        self._buffers = _exactly(torch.float32, residual), *buckets  # the table only points to them
        if not all(b.is_contiguous() and b.device == residual.device for b in self._buffers):
            raise TypeError("expected contiguous tensors on one device")
        rows = []
        for length, offset, index, at in places.tolist():
            bucket = buckets[index]
            room = min(residual.numel() - offset, bucket.numel() - at)
            if offset < 0 or at < 0 or not 0 <= length <= room:
                raise ValueError("a piece lies outside its buffer")
            addresses = residual.data_ptr() + 4 * offset, bucket.data_ptr() + bucket.itemsize * at
            rows.append((length, *addresses, _dtype_code(bucket)))
        super().__init__(rows, residual.device)

    def measure(self) -> Tensor:
        (tiles, job), fault = self._every_piece, self._program.fault
        sums = self._new(tiles, 3, dtype=torch.float64)
        moments = self._new(3 * len(self._lengths), dtype=torch.float64)
        self._program.launch("measure_tiles", tiles, *job, sums)
        self._program.launch("sum_tiles", len(moments), job[2], sums, moments)
        fetched = torch.cat([moments, fault]).cpu()
        if code := int(fetched[-1]):
            fault.zero_()
            raise ValueError(_FAULTS[code])
        return fetched[:-1].view(-1, 3)

    def accumulate(self, factor: float) -> None:
        self.select(as_table([]), 0, factor)

    def release(self, scale: float) -> None:
        tiles, job = self._every_piece
        self._program.launch("release", tiles, *job, float(scale))

    def _move(self, what: int, positions: Tensor, values: Tensor, scale: float = 1) -> Tensor:
        count, program = _one_each(positions, values), self._program
        pairs = positions, values, _dtype_code(values), count
        program.launch_threads(
            "move_values", count, *self._pieces, *pairs, what, float(scale), program.fault
        )
        return values

    def read(self, positions: Tensor) -> Tensor:
        return self._move(_READ, positions, self._new(len(positions), dtype=torch.float32))

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        return self._move(_TAKE, positions, self._new(len(positions), dtype=dtype))

    def write(self, positions: Tensor, values: Tensor) -> None:
        self._move(_WRITE, positions, values)

    def add(self, positions: Tensor, values: Tensor) -> None:
        self._move(_ADD, positions, values)

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        self._move(_DELIVER, positions, values, scale)

    def sign_zeros(self) -> None:
        self._program.launch_threads("sign_zeros", len(self._lengths), *self._pieces)


def bind(residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> Model:
    return Model(residual, buckets, places)


def catch_up(tensors: Sequence[Any], positions: Tensor, rows: Tensor, table: Tensor) -> None:
    lengths, program = tensors[0]._lengths, tensors[0]._program
    if not all(torch.equal(model._lengths, lengths) for model in tensors):
        raise ValueError("an optimizer's tensors must have the lengths of the weights")
    pieces = [*(model._pieces[0] for model in tensors), None][:3]
    count = _one_each(positions, _exactly(torch.int32, rows))
    late = positions, rows, count, upload(_exactly(torch.float32, table), rows.device), len(table)
    peaks = None
    if pieces[2] is None:
        peaks = tensors[0]._new(len(lengths), dtype=torch.float32)
        program.launch_threads("find_peaks", len(lengths), pieces[0], len(lengths), peaks)
    program.launch_threads("catch_up", count, *pieces, len(lengths), peaks, *late, program.fault)


def topk(values: Tensor, k: int) -> Tensor:
    return _vector(values).select(as_table([Segment(0, values.numel(), k, 0)]), 0)


def count_reaching(values: Tensor, thresholds: Tensor) -> Tensor:
    return _vector(values).count_reaching(thresholds)


def _merged(a: Tensor, b: Tensor, values: Sequence[Tensor] = ()) -> tuple[Tensor, Any]:
    program = driver.program_on(a.device)
    is_new = _exactly(torch.int64, b).new_zeros(len(b) + 1)
    program.launch_threads("flag_new", len(b), _exactly(torch.int64, a), len(a), b, len(b), is_new)
    new_before = is_new.cumsum(0)
    positions = a.new_empty(len(a) + int(new_before[-1]))
    sums = torch.empty_like(positions, dtype=torch.float32) if values else None
    terms: list[Any] = [a, None, 0, len(a), b, None, 0, len(b)]
    for first, term in zip((0, 4), values, strict=False):
        terms[first + 1 : first + 4] = term, _dtype_code(term), _one_each(terms[first], term)
    program.launch_threads("merge", len(a) + len(b), *terms, new_before, positions, sums)
    return positions, sums


def union(a: Tensor, b: Tensor) -> Tensor:
    return _merged(a, b)[0]


def merge(a: Sparse, b: Sparse) -> Sparse:
    return Sparse(*_merged(a.positions, b.positions, [a.values, b.values]))


def average(rows: Tensor) -> tuple[Tensor, Tensor]:
    count, columns = rows.shape
    mean, owed = rows.new_empty(columns), rows.new_empty(columns, dtype=torch.float32)
    matrix = rows, _dtype_code(rows), count, columns
    driver.program_on(rows.device).launch_threads("average", columns, *matrix, mean, owed)
    return mean, owed


def _located(segments: Tensor, device: torch.device) -> tuple[tuple[Tensor, int], int, int]:
    """The segments, with where each begins among the positions and among all ranks' bytes.

    Then the numbers of positions and of bytes.
    """
    apart = segments.clone()
    apart[:, OWNER] = torch.arange(len(segments), device="cpu")
    sizes = segments.new_tensor(plan.coded_sizes(apart, len(apart)))
    by_owner = segments[:, OWNER].argsort(stable=True)
    first_bytes = torch.empty_like(sizes).index_copy_(0, by_owner, _sums_before(sizes[by_owner]))
    quotas = segments[:, QUOTA]
    columns = segments[:, START], segments[:, LENGTH], quotas, _sums_before(quotas), first_bytes
    table = upload(torch.stack(columns, 1), device)
    return (table, len(table)), int(quotas.sum()), int(sizes.sum())


def encode(segments: Tensor, owner: int, positions: Tensor, size: int) -> Tensor:
    table, count, coded = _located(segments[segments[:, OWNER] == owner], positions.device)
    if (len(_exactly(torch.int64, positions)), size) != (count, coded):
        raise ValueError("the positions or the message's length do not match the quotas")
    words, program = positions.new_zeros(size // 8 + 1), driver.program_on(positions.device)
    program.launch_threads("encode", count, *table, positions, count, words, program.fault)
    return words.view(torch.uint8)[:size]


def decode(segments: Tensor, ranks: int, messages: Tensor) -> Tensor:
    size = sum(plan.coded_sizes(segments, ranks))  # which also checks the owners
    if len(_exactly(torch.uint8, messages)) != size:
        raise ValueError("damaged message: it has the wrong length")
    table, count, _ = _located(segments, messages.device)
    program = driver.program_on(messages.device)
    ones = messages.new_zeros(size + 1, dtype=torch.int64)
    positions = ones.new_empty(count)
    program.launch_threads("count_ones", size, messages, size, ones)
    program.launch_threads(
        "decode", count, *table, messages, ones.cumsum_(0), positions, count, program.fault
    )
    return positions
