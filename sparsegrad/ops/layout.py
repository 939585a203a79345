"""Where gradients lie in the buckets, and the runs of positions that methods see instead."""

from functools import cached_property

import torch
from torch import Tensor

from sparsegrad.ops.interface import upload
from sparsegrad.ops.shares import Shares

LENGTH, RESIDUAL_OFFSET, BUCKET, BUCKET_OFFSET = range(4)


class Layout:
    """Pieces of the residual and of the buckets, put in a row and numbered from position 0.

    `places` has a row for each piece, with the four columns above. A layout holds no buffer, so it
    can be kept from step to step, with the layouts derived from it, while the buckets come and go.
    """

    def __init__(self, places: Tensor, device: torch.device) -> None:
        self.places, self.device = places, device
        self.sizes = places[:, LENGTH].contiguous()
        self.entries = int(self.sizes.sum())
        self._last_subset: tuple[Tensor, Layout] | None = None
        self._stripings: dict[int, Layout] = {}
        self._shares: dict[tuple[int, int], Shares] = {}

    @cached_property
    def edges(self) -> Tensor:
        """The first position of each piece, and then the number of entries."""
        return upload(torch.cat([self.sizes.new_zeros(1), self.sizes.cumsum(0)]), self.device)

    @cached_property
    def _shifts(self) -> Tensor | None:
        """From each piece's positions to its offsets in the residual. None if they are equal."""
        shifts = self.places[:, RESIDUAL_OFFSET] - (self.sizes.cumsum(0) - self.sizes)
        return upload(shifts, self.device) if shifts.any() else None

    @cached_property
    def _residual_order(self) -> Tensor | None:
        """The pieces as the residual has them. None if that is their order here."""
        offsets = self.places[:, RESIDUAL_OFFSET]
        return upload(offsets.argsort(), self.device) if (offsets.diff() < 0).any() else None

    def spread(self, by_piece: Tensor, positions: Tensor) -> Tensor:
        """For each of these ascending positions, its piece's value."""
        counts = torch.searchsorted(positions, self.edges).diff()
        return by_piece.repeat_interleave(counts, output_size=len(positions))  # sized: no GPU wait

    def offsets(self, positions: Tensor) -> Tensor:
        """Where each of these ascending positions lies in the residual."""
        if self._shifts is None:
            return positions
        return positions + self.spread(self._shifts, positions)

    def sorted_offsets(self, positions: Tensor) -> Tensor:
        """The same, in ascending order."""
        offsets, pieces = self.offsets(positions), self._residual_order
        if pieces is None:
            return offsets
        bounds = torch.searchsorted(positions, self.edges)
        counts, lasts = bounds.diff()[pieces], bounds[1:][pieces]
        order = (lasts - counts.cumsum(0)).repeat_interleave(counts, output_size=len(positions))
        return offsets.index_select(0, order.add_(torch.arange(len(order), device=self.device)))

    def subset(self, kept: Tensor) -> Layout:
        """Only the pieces that a mask keeps."""
        if self._last_subset is None or not torch.equal(self._last_subset[0], kept):
            self._last_subset = kept, Layout(self.places[kept], self.device)
        return self._last_subset[1]

    def shares(self, rank: int, ranks: int) -> Shares:
        if (rank, ranks) not in self._shares:
            self._shares[rank, ranks] = Shares(self.sizes, rank, ranks)
        return self._shares[rank, ranks]

    def striped(self, blocks: int) -> Layout:
        """The same entries as `blocks` blocks in a row, each with a slice of every piece.

        The blocks have the lengths `plan.even_shares(entries, blocks)`.
        """
        if blocks not in self._stripings:
            # A slice is as long as if the model's entries were dealt to the blocks like cards.
            stops = self.sizes.cumsum(0)
            later = torch.arange(blocks - 1, -1, -1, device="cpu")[:, None]
            lengths = (stops + later) // blocks - (stops - self.sizes + later) // blocks
            skipped = lengths.cumsum(0) - lengths
            places = self.places.repeat(blocks, 1, 1)
            places[..., LENGTH] = lengths
            places[..., RESIDUAL_OFFSET] += skipped
            places[..., BUCKET_OFFSET] += skipped
            self._stripings[blocks] = Layout(places[lengths > 0], self.device)
        return self._stripings[blocks]
