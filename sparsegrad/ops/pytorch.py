"""The operations of `interface.py` in plain PyTorch.

This is the path for devices without kernels, and the reference that the kernels are tested against.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment, Sparse

CHUNK = 2**24  # the entries that are widened to float64 at once
PEAK_SAMPLES, PEAK_STRIDE, LEAST_NORM = 64, 2654435761, 4  # as in csrc/catchup.h


def _narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates: what `dtype` cannot hold stays owed instead of becoming infinite."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)


def _hand_over(values: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`scale * values` as nearly as `dtype` can hold it, and the part of `values` left over."""
    wanted = values.float() * scale
    held = _narrow(wanted, dtype)
    return held, torch.where(held == wanted, 0, values.float() - held.float() / scale)


class Model:
    def __init__(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> None:
        rows = places.tolist()
        self._residual = residual
        self._pieces = [
            (residual[offset : offset + length], buckets[bucket][at : at + length])
            for length, offset, bucket, at in rows
        ]
        self._edges = [0, *itertools.accumulate(length for length, *_ in rows)]
        self._edge_tensor = torch.tensor(self._edges, device=residual.device)
        self._shifts = places[:, 1].to(residual.device) - self._edge_tensor[:-1]

    def _piece_of(self, positions: Tensor) -> Tensor:
        return torch.searchsorted(self._edge_tensor, positions, right=True) - 1

    def _in_residual(self, positions: Tensor) -> Tensor:
        return positions + self._shifts[self._piece_of(positions)]

    def _values(self, start: int, stop: int) -> Tensor:
        """The residual at a run of positions: a view, unless it spans pieces."""
        first, end = bisect_right(self._edges, start) - 1, bisect_left(self._edges, stop)
        spanned = zip(self._pieces[first:end], self._edges[first:end], strict=True)
        parts = [residual[max(0, start - at) : stop - at] for (residual, _), at in spanned]
        return parts[0] if len(parts) == 1 else torch.cat([self._residual[:0], *parts])

    def measure(self) -> Tensor:
        moments = self._residual.new_zeros(len(self._pieces), 3, dtype=torch.float64)
        for row, piece in zip(moments, self._pieces, strict=True):
            for residual, gradient in zip(*(half.split(CHUNK) for half in piece), strict=True):
                r, g = residual.double(), gradient.double()
                row += torch.stack([r @ r, r @ g, g @ g])
        return moments.cpu()

    def accumulate(self, factor: float) -> None:
        for residual, gradient in self._pieces:
            residual += gradient.float() * factor
            gradient.zero_()

    def release(self, scale: float) -> None:
        for residual, gradient in self._pieces:
            gradient[:], residual[:] = _hand_over(residual, scale, gradient.dtype)

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        if factor is not None:
            self.accumulate(factor)
        chosen = [
            start + topk(self._values(start, start + length), quota)
            for start, length, quota, _ in _owned(segments, owner)
        ]
        return torch.cat([self._edge_tensor[:0], *chosen])

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        return count_reaching(self._values(0, self._edges[-1]), thresholds)

    def read(self, positions: Tensor) -> Tensor:
        return self._residual[self._in_residual(positions)]

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        values = _narrow(self.read(positions), dtype)
        self.add(positions, -values)
        return values

    def write(self, positions: Tensor, values: Tensor) -> None:
        self._residual[self._in_residual(positions)] = values.float()

    def add(self, positions: Tensor, values: Tensor) -> None:
        self._residual[self._in_residual(positions)] += values.float()

    def _by_piece(self, positions: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, slice]]:
        """Each piece's residual and gradient, the positions within it, and which those are."""
        runs = itertools.pairwise(torch.searchsorted(positions, self._edge_tensor).tolist())
        for (residual, gradient), start, run in zip(self._pieces, self._edges, runs, strict=False):
            yield residual, gradient, positions[slice(*run)] - start, slice(*run)

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        for residual, gradient, at, run in self._by_piece(positions):
            gradient[at], rest = _hand_over(values[run], scale, gradient.dtype)
            residual[at] += rest

    def sign_zeros(self) -> None:
        last = self._edge_tensor.unique()[1:] - 1
        self.scatter(last, torch.rsub(self.gather(last), 0).neg_())

    def gather(self, positions: Tensor) -> Tensor:
        parts = (gradient[at].float() for _, gradient, at, _ in self._by_piece(positions))
        return torch.cat([self._residual[:0], *parts])

    def peaks(self, positions: Tensor) -> Tensor:
        """For each position, `sg_peak` of its piece."""
        spread = torch.arange(PEAK_SAMPLES, device=positions.device) * PEAK_STRIDE
        samples = [
            gradient[spread % len(gradient)].float() if len(gradient) else spread.float()
            for _, gradient in self._pieces
        ]
        least = torch.div(LEAST_NORM, _sqrt(self._edge_tensor.diff().float()))
        return torch.stack(samples).abs().amax(1).maximum(least)[self._piece_of(positions)]

    def scatter(self, positions: Tensor, values: Tensor) -> None:
        for _, gradient, at, run in self._by_piece(positions):
            gradient[at] = _narrow(values[run].float(), gradient.dtype)


def bind(residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> Model:
    return Model(residual, buckets, places)


def catch_up(tensors: Sequence[Any], positions: Tensor, rows: Tensor, table: Tensor) -> None:
    weights, momenta, *variances = tensors
    positions, rows = positions[rows >= 0], rows[rows >= 0]
    columns = table.to(rows.device).index_select(0, rows).unbind(1)
    kept, travel, rate, reach, spared, shrink, epsilon = columns
    momentum, weight = momenta.gather(positions), weights.gather(positions)
    # The step just taken is redone too: with Adam's corrected variance, or SGD's clipped momentum.
    if variances:
        before = variances[0].gather(positions)
        after = before * shrink
        variances[0].scatter(positions, after)
        travel = (travel + rate) / (_sqrt(after) + epsilon) - rate / (_sqrt(before) + epsilon)
    else:
        most = torch.fmax(weights.peaks(positions) * reach, momentum.abs() * spared)
        clipped = momentum.clamp(-most, most)
        momentum, weight = clipped, weight + (momentum - clipped) * rate
    momenta.scatter(positions, momentum * kept)
    weights.scatter(positions, weight - momentum * travel)


def _sqrt(values: Tensor) -> Tensor:
    """Correctly rounded, which PyTorch's is not on every CPU."""
    return values.double().sqrt().float()


def _owned(segments: Tensor, owner: int) -> Iterator[Segment]:
    return (row for row in map(Segment._make, segments.tolist()) if row.owner == owner)


def _keys(values: Tensor) -> Tensor:
    """Magnitudes as integers, which order NaN and denormals alike on every device."""
    if values.dtype == torch.float64:
        return values.view(torch.int64) & (2**63 - 1)
    return values.float().view(torch.int32) & (2**31 - 1)


def topk(values: Tensor, k: int) -> Tensor:
    if k == 0:
        return values.new_empty(0, dtype=torch.int64)
    keys = _keys(values.detach().reshape(-1))
    last = keys.topk(k, sorted=False).values.min()
    reaching = (keys >= last).nonzero().view(-1)
    ties = keys[reaching] == last
    return reaching[~ties | (ties.cumsum(0) <= k - (~ties).sum())]


def count_reaching(values: Tensor, thresholds: Tensor) -> Tensor:
    keys = _keys(values)
    return torch.stack([(keys >= floor).sum() for floor in _keys(thresholds).tolist()]).cpu()


def union(a: Tensor, b: Tensor) -> Tensor:
    positions: Tensor = torch.cat([a, b]).unique()
    return positions


def merge(a: Sparse, b: Sparse) -> Sparse:
    positions = union(a.positions, b.positions)
    sums = torch.zeros_like(positions, dtype=torch.float32)
    for term in (a, b):
        sums[torch.searchsorted(positions, term.positions)] += term.values.float()
    return Sparse(positions, sums)


def average(rows: Tensor) -> tuple[Tensor, Tensor]:
    total = torch.zeros_like(rows[0], dtype=torch.float32)
    for row in rows:  # in rank order, which `sum` does not promise
        total += row
    exact = total / len(rows)
    mean = _narrow(exact, rows.dtype)
    return mean, (exact - mean) * len(rows)


# The Elias-Fano code of csrc/codec.c.


def _fields(segment: Segment) -> tuple[int, int, int]:
    """The low bits of a position, and the bytes of the low and of the high field."""
    quota, skipped = segment.quota, segment.length - segment.quota
    if quota == 0 or skipped == 0:
        return 0, 0, 0
    low_bits = (skipped // (2 * quota + 1)).bit_length()
    return low_bits, (quota * low_bits + 7) // 8, (quota + (skipped >> low_bits) + 7) // 8


def _to_bits(numbers: Tensor, width: int) -> Tensor:
    return (numbers[:, None] >> torch.arange(width, device=numbers.device) & 1).view(-1)


def _from_bits(bits: Tensor, count: int, width: int) -> Tensor:
    return (bits.view(count, width) << torch.arange(width, device=bits.device)).sum(1)


def encode(segments: Tensor, owner: int, positions: Tensor, size: int) -> Tensor:
    bits = positions.new_zeros(8 * size, dtype=torch.uint8)
    field = bits
    for segment in _owned(segments, owner):
        own, positions = positions[: segment.quota], positions[segment.quota :]
        low_bits, low_bytes, high_bytes = _fields(segment)
        if high_bytes:
            order = torch.arange(segment.quota, device=own.device)
            skipped = own - segment.start - order
            field[: segment.quota * low_bits] = _to_bits(skipped, low_bits)
            field[8 * low_bytes + (skipped >> low_bits) + order] = 1
            field = field[8 * (low_bytes + high_bytes) :]
    return _from_bits(bits, size, 8).to(torch.uint8)


def _decode_segment(segment: Segment, code: Tensor) -> Tensor:
    low_bits, low_bytes, high_bytes = _fields(segment)
    order = torch.arange(segment.quota, device=code.device)
    if not high_bytes:
        return segment.start + order
    bits = _to_bits(code, 8)
    ones = bits[8 * low_bytes :].nonzero().view(-1)
    if len(ones) == segment.quota:
        low = _from_bits(bits[: segment.quota * low_bits], segment.quota, low_bits)
        offsets = ((ones - order) << low_bits | low) + order
        if (offsets.diff() > 0).all() and offsets[-1] < segment.length:
            return segment.start + offsets
    raise ValueError("damaged message: its positions do not fit their segment")


def decode(segments: Tensor, ranks: int, messages: Tensor) -> Tensor:
    sizes = plan.coded_sizes(segments, ranks)
    if len(messages) != sum(sizes):
        raise ValueError("damaged message: it has the wrong length")
    cursors = [0, *itertools.accumulate(sizes)]
    positions = [messages.new_empty(0, dtype=torch.int64)]
    for segment in map(Segment._make, segments.tolist()):
        start = cursors[segment.owner]
        cursors[segment.owner] += sum(_fields(segment)[1:])
        positions.append(_decode_segment(segment, messages[start : cursors[segment.owner]]))
    return torch.cat(positions)
