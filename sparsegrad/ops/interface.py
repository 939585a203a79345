"""The few buffer operations that methods are written on. Each back end is a module of them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

GRADIENT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Segment(NamedTuple):
    """Rank `owner` chooses `quota` of the positions [start, start + length).

    Operations take many at once: an int64 table on the CPU, with a row for each.
    """

    start: int
    length: int
    quota: int
    owner: int


START, LENGTH, QUOTA, OWNER = range(4)


def as_table(segments: Sequence[Segment] | Tensor) -> Tensor:
    return torch.as_tensor(segments, dtype=torch.int64, device="cpu").view(-1, 4)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, with no wait for the work that a GPU has queued."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Sparse(NamedTuple):
    """A sparse vector: int64 positions that ascend strictly, and a value for each."""

    positions: Tensor
    values: Tensor

    def first(self, count: int) -> Sparse:
        if count == self.positions.numel():
            return self
        return Sparse(self.positions[:count], self.values[:count])

    def to(self, device: torch.device) -> Sparse:
        if device == self.positions.device:
            return self
        return Sparse(upload(self.positions, device), upload(self.values, device))


class Mask(NamedTuple):
    """A set of positions that repeats every `period`."""

    packed: Tensor  # a bit for each position, as `sg_mask` in csrc/flat.h has them, on the CPU
    period: int

    def has(self, positions: Tensor) -> Tensor:
        """For positions on the CPU."""
        bits = positions % self.period
        return self.packed[bits // 8] >> bits % 8 & 1 == 1

    def scale_outside(self, vector: Tensor, factor: float) -> None:
        """In place, for a finite vector that starts at position 0."""
        inside = self.has(torch.arange(self.period, device="cpu"))
        factors = upload(torch.where(inside, 1.0, factor), vector.device)
        rest = len(vector) % self.period
        periods, last = vector.split([len(vector) - rest, rest])
        periods.view(-1, self.period).mul_(factors)
        last.mul_(factors[:rest])


class Search(NamedTuple):
    """In segments of owner 0, the top-k among a mask's entries that are not zero."""

    segments: Tensor
    mask: Mask


class FlatView(Protocol):
    """One run of positions over pieces of the residual and of the buckets."""

    def measure(self, turn: int | None = None) -> Tensor:
        """For each piece, the sums of r*r, r*g and g*g: float64, on the CPU. Changes nothing.

        A `turn` allows estimates of the first two, from a sample that moves on with each turn.
        """

    def accumulate(self, factor: float) -> None:
        """residual += factor * gradient, and gradient = 0."""

    def release(self, scale: float) -> None:
        """gradient = scale * residual. The residual keeps what the gradient cannot hold."""

    def select(self, segments: Tensor, owner: int, factor: float | None = None) -> Tensor:
        """The residual's exact top-k in each of the owner's segments, as ascending positions.

        With a `factor`, it does the work of `accumulate` first, in the same pass if it can.
        """

    def select_among(self, searches: Sequence[Search], factor: float | None = None) -> list[Sparse]:
        """As `select`, for one or two searches whose segments differ only in their quotas.

        A segment with fewer entries to offer than its quota gives them all.
        """

    def count_reaching(self, thresholds: Tensor) -> Tensor:
        """How many of the residual's magnitudes reach each float32 threshold, on the CPU."""

    def read(self, positions: Tensor) -> Tensor:
        """The residual's values."""

    def take(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """The residual's values in `dtype`. It keeps only what that rounds off."""

    def write(self, positions: Tensor, values: Tensor) -> None:
        """residual[positions] = values."""

    def add(self, positions: Tensor, values: Tensor) -> None:
        """residual[positions] += values."""

    def add_and_read(self, positions: Tensor, values: Tensor) -> None:
        """The same, and then float32 values = residual[positions]."""

    def deliver(self, positions: Tensor, values: Tensor, scale: float) -> None:
        """gradient[positions] = scale * values. The residual gains what does not fit."""


class Ops(Protocol):
    def bind(self, residual: Tensor, buckets: Sequence[Tensor], places: Tensor) -> FlatView:
        """`places` has a row for each piece: length, residual offset, bucket, bucket offset."""

    def catch_up(
        self, tensors: Sequence[FlatView], positions: Tensor, rows: Tensor, table: Tensor
    ) -> None:
        """`tensors` have the weights, the momentum and, for Adam, the variance as their buckets.

        Each position has an int32 row of `table`, or a negative one to be skipped. The table is on
        the CPU, with the columns of `sg_coefficients` in csrc/catchup.h.
        """

    def topk(self, values: Tensor, k: int) -> Tensor:
        """Ascending positions of a contiguous tensor's k largest magnitudes; ties go lower."""

    def count_reaching(self, values: Tensor, thresholds: Tensor) -> Tensor:
        """How many of a vector's magnitudes reach each float32 threshold."""

    def union(self, a: Tensor, b: Tensor) -> Tensor:
        """The positions in either of two ascending lists."""

    def merge(self, a: Sparse, b: Sparse) -> Sparse:
        """The sum of two sparse vectors, in float32."""

    def average(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of a matrix's rows in its dtype, and what that rounding takes from their sum."""

    def encode(self, segments: Tensor, owner: int, positions: Tensor, size: int) -> Tensor:
        """The owner's positions as `size` bytes, which is its entry in `plan.coded_sizes`."""

    def decode(self, segments: Tensor, ranks: int, messages: Tensor) -> Tensor:
        """The positions of every segment in turn, from all ranks' messages laid end to end."""
