"""Passes over the residual and the buckets, and changes at listed positions."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparsegrad.ops import masked
from sparsegrad.ops.interface import Search, Sparse
from sparsegrad.ops.layout import Layout
from sparsegrad.ops.pytorch.selection import count_reaching, owned, topk
from sparsegrad.ops.rounding import narrow

CHUNK = 2**24  # the entries that are widened to float64 at once


def _hand_over(values: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`scale * values` as nearly as `dtype` can hold it, and the part of `values` left over."""
    wanted = values.float() * scale
    held = narrow(wanted, dtype)
    return held, torch.where(held == wanted, 0, values.float() - held.float() / scale)


class FlatView:
    def __init__(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> None:
        rows = places.tolist()
        self._residual = residual
        self.pieces = [
            (residual[offset : offset + length], buckets[bucket][at : at + length])
            for length, offset, bucket, at in rows
        ]
        self._edges = [0, *itertools.accumulate(length for length, *_ in rows)]
        self.layout = Layout(places, residual.device)

    def _values(self, start: int, stop: int) -> Tensor:
        """The residual at a run of positions: a view, unless it spans pieces."""
        first, end = bisect_right(self._edges, start) - 1, bisect_left(self._edges, stop)
        spanned = zip(self.pieces[first:end], self._edges[first:end], strict=True)
        parts = [residual[max(0, start - at) : stop - at] for (residual, _), at in spanned]
        return parts[0] if len(parts) == 1 else torch.cat([self._residual[:0], *parts])

    def measure(self, turn: int | None = None) -> Tensor:
        moments = self._residual.new_zeros(len(self.pieces), 3, dtype=torch.float64)
        for row, piece in zip(moments, self.pieces, strict=True):
            for residual, gradient in zip(*(half.split(CHUNK) for half in piece), strict=True):
                r, g = residual.double(), gradient.double()
                row += torch.stack([r @ r, r @ g, g @ g])
        return moments.cpu()

    def accumulate(self, factor: float) -> None:
        for residual, gradient in self.pieces:
            residual += gradient.float() * factor
            gradient.zero_()

    def release(self, scale: float) -> None:
        for residual, gradient in self.pieces:
            gradient[:], residual[:] = _hand_over(residual, scale, gradient.dtype)

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        if factor is not None:
            self.accumulate(factor)
        chosen = [
            start + topk(self._values(start, start + length), quota)
            for start, length, quota, _ in owned(segments, owner)
        ]
        return torch.cat([self.layout.edges[:0], *chosen])

    def select_among(self, searches: Sequence[Search], factor: float | None = None) -> list[Sparse]:
        if factor is not None:
            self.accumulate(factor)
        return [
            masked.select_among(bind, self._residual, self.layout.places, one) for one in searches
        ]

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        return count_reaching(self._values(0, self._edges[-1]), thresholds)

    def read(self, positions: Tensor) -> Tensor:
        return self._residual[self.layout.offsets(positions)]

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        values = narrow(self.read(positions), dtype)
        self.add(positions, -values)
        return values

    def write(self, positions: Tensor, values: Tensor) -> None:
        self._residual[self.layout.offsets(positions)] = values.float()

    def add(self, positions: Tensor, values: Tensor) -> None:
        self._residual[self.layout.offsets(positions)] += values.float()

    def add_and_read(self, positions: Tensor, values: Tensor) -> None:
        self.add(positions, values)
        values.copy_(self.read(positions))

    def _by_piece(self, positions: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, slice]]:
        """Each piece's residual and gradient, the positions within it, and which those are."""
        runs = itertools.pairwise(torch.searchsorted(positions, self.layout.edges).tolist())
        for (residual, gradient), start, run in zip(self.pieces, self._edges, runs, strict=False):
            yield residual, gradient, positions[slice(*run)] - start, slice(*run)

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        for residual, gradient, at, run in self._by_piece(positions):
            gradient[at], rest = _hand_over(values[run], scale, gradient.dtype)
            residual[at] += rest

    def gather(self, positions: Tensor) -> Tensor:
        parts = (gradient[at].float() for _, gradient, at, _ in self._by_piece(positions))
        return torch.cat([self._residual[:0], *parts])

    def scatter(self, positions: Tensor, values: Tensor) -> None:
        for _, gradient, at, run in self._by_piece(positions):
            gradient[at] = narrow(values[run].float(), gradient.dtype)


def bind(residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> FlatView:
    return FlatView(residual, buckets, places)
