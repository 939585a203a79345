"""One sparse step, as a method sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegrad.comm.exchange import Exchange
from sparsegrad.ops import plan
from sparsegrad.ops.buffers import Buffers
from sparsegrad.ops.interface import FlatView, Ops, Search, Segment, Sparse, as_table
from sparsegrad.ops.layout import Layout
from sparsegrad.profiling import stage


class DenseIsCheaper(Exception):
    """Raised on all ranks alike to make the step dense. A method lets it pass."""


@dataclass(eq=False)
class Step:
    """The parameters that some rank used, as one vector of `entries` positions.

    On each rank its values are residual + gradient. Everything else here is the same on all ranks.
    """

    number: int  # of steps taken before this one
    k: int
    layer_sizes: Tensor
    layer_norms: Tensor  # the root mean square over the ranks, if the method `pools_norms`
    owners: list[int]  # the ranks that have fresh gradients, in an order that rotates each step
    wire_dtype: torch.dtype
    exact_values: bool  # the script chose that dtype, so no value may be sent more coarsely
    memory: dict[str, Any]  # numbers and CPU tensors that the method keeps between steps
    exchange: Exchange
    layout: Layout  # which numbers the positions
    whole_layout: Layout  # with the unused layers too
    used: Tensor | None  # a flag for each of its layers, unless all were used
    _buffers: Buffers
    _gradient_factor: float | None  # until the gradient has been added to the residual
    most_chosen: int = 0  # positions, by any one rank
    _bytes_planned: int = 0
    _values_moved: bool = False

    @property
    def rank(self) -> int:
        return self.exchange.rank

    @property
    def ranks(self) -> int:
        return self.exchange.ranks

    @property
    def entries(self) -> int:
        return self.layout.entries

    @property
    def ops(self) -> Ops:
        return self._buffers.ops

    @property
    def residual(self) -> FlatView:
        """Direct access to this rank's values."""
        view = self._buffers.view(self.layout)
        if self._gradient_factor is not None:
            view.accumulate(self._gradient_factor)
            self._gradient_factor = None
        return view

    def select(self, segments: Sequence[Segment] | Tensor) -> Tensor:
        """The positions of the `quota` largest magnitudes in each segment that this rank owns."""
        # The gradient is added late, so that the first selection can share that pass.
        factor, self._gradient_factor = self._gradient_factor, None
        with stage("select"):
            return self.residual.select(as_table(segments), self.rank, factor)

    def select_among(self, searches: Sequence[Search]) -> list[Sparse]:
        """The entries that one or two searches find in one pass, with their values."""
        factor, self._gradient_factor = self._gradient_factor, None
        with stage("select"):
            return self.residual.select_among(searches, factor)

    def share(self, segments: Sequence[Segment] | Tensor, positions: Tensor) -> Tensor:
        """Tells all ranks the positions chosen here. Returns those of every segment, in turn."""
        table = as_table(segments)
        sizes, chosen = plan.loads(table, self.ranks)
        self.most_chosen += max(chosen)
        most_values = min(self.entries, sum(chosen))
        self.plan_to_send((self.ranks - 1) * sum(sizes), and_later=self._value_bytes(most_values))
        message = self.ops.encode(table, self.rank, positions, sizes[self.rank])
        return self.ops.decode(table, self.ranks, self.exchange.all_gather(message, sizes))

    def average(self, positions: Tensor) -> Sparse:
        """Takes every rank's values at the same ascending positions, and returns their mean."""
        self.plan_to_send(self._value_bytes(len(positions)))
        self._values_moved = True
        slices = plan.even_shares(len(positions), self.ranks)
        count, first = slices[self.rank], sum(slices[: self.rank])
        own = slice(first, first + count)
        values = self.residual.take(positions, self.wire_dtype)
        if self.ranks == 2:  # swapping all the values is the same bytes in one round
            rows = self.exchange.all_gather(values).view(2, len(values))
            mean, rounded_off = self.ops.average(rows)
            self.residual.add(positions[own], rounded_off[own])
            return Sparse(positions, mean)
        rows = self.exchange.all_to_all(values, slices, [count] * self.ranks)
        mean, rounded_off = self.ops.average(rows.view(self.ranks, count))
        self.residual.add(positions[own], rounded_off)
        return Sparse(positions, self.exchange.all_gather(mean, slices))

    def agree(self, numbers: Tensor) -> Tensor:
        """Every rank's vector of a few numbers, such as counts, as the rows of a matrix."""
        before = self.exchange.bytes_sent
        rows = self.exchange.all_gather(numbers).view(self.ranks, -1)
        self.exchange.agreement_bytes += self.exchange.bytes_sent - before
        return rows

    def stripe(self, blocks: int) -> list[int]:
        """Renumbers the positions as `blocks` blocks that each have a slice of every layer.

        Returns the blocks' lengths. Positions from before, and the layers' order, no longer apply.
        """
        self.layout = self.layout.striped(blocks)
        return plan.even_shares(self.entries, blocks)

    def renumber(self, layout: Layout) -> None:
        """Positions from before no longer apply. An unused layer's gradient is never added."""
        if layout is not self.layout:
            _ = self.residual  # which adds the gradient
            self.layout = layout

    def plan_to_send(self, size: int, and_later: int = 0) -> None:
        """Announces bytes that the ranks will send between them.

        Makes the step dense if all-reduce would send less, unless `average` has already run.
        """
        self._bytes_planned += size
        dense = 2 * (self.ranks - 1) * self._buffers.bucket_bytes
        if self._bytes_planned + and_later > dense and not self._values_moved:
            raise DenseIsCheaper

    def _value_bytes(self, count: int) -> int:
        return 2 * (self.ranks - 1) * count * self.wire_dtype.itemsize
