"""Where gradients lie in the buckets, and the runs of positions that methods see instead."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from sparsegrad.ops.interface import Ops, upload

_LENGTH, _RESIDUAL_OFFSET, _BUCKET, _BUCKET_OFFSET = range(4)


class Layout:
    """Pieces of the residual and of the buckets, put in a row and numbered from position 0.

    `places` has a row for each piece: length, residual offset, bucket, bucket offset. DDP keeps
    its buckets from step to step, so a layout is kept too, with the layouts derived from it.
    """

    def __init__(
        self, ops: Ops, residual: Tensor, buckets: Sequence[Tensor], places: Tensor
    ) -> None:
        self.ops, self.residual, self.buckets = ops, residual, buckets
        self.model = ops.bind(residual, buckets, places)
        self.sizes = places[:, _LENGTH].contiguous()
        self.entries = int(self.sizes.sum())
        self._places = places
        self._last_subset: tuple[Tensor, Layout] | None = None
        self._stripings: dict[int, Layout] = {}

    @cached_property
    def bucket_bytes(self) -> int:
        return sum(bucket.nbytes for bucket in self.buckets)

    def gradients(self) -> list[Tensor]:
        """A view of each piece in its bucket."""
        return [self.buckets[b][at : at + length] for length, _, b, at in self._places.tolist()]

    @cached_property
    def _pieces_in_residual(self) -> Tensor | None:
        """Starts, stops and residual offsets, in the residual's order. None if nothing moves."""
        stops, offsets = self.sizes.cumsum(0), self._places[:, _RESIDUAL_OFFSET]
        if torch.equal(stops - self.sizes, offsets):
            return None
        pieces = torch.stack([stops - self.sizes, stops, offsets])
        return upload(pieces[:, offsets.argsort()], self.residual.device)

    def in_residual(self, positions: Tensor) -> Tensor:
        """Where ascending positions lie in the residual, in ascending order again."""
        if self._pieces_in_residual is None:
            return positions
        starts, _, offsets = self._pieces_in_residual
        firsts, lasts = torch.searchsorted(positions, self._pieces_in_residual[:2])
        counts = lasts - firsts
        # With the size given, a GPU need not be asked for it.
        spread = partial(torch.repeat_interleave, repeats=counts, output_size=len(positions))
        order = spread(lasts - counts.cumsum(0))
        order += torch.arange(len(order), device=order.device)
        return positions.index_select(0, order).add_(spread(offsets - starts))

    def _with_places(self, places: Tensor) -> Layout:
        return Layout(self.ops, self.residual, self.buckets, places)

    def subset(self, kept: Tensor) -> Layout:
        """Only the pieces that a mask keeps."""
        if self._last_subset is None or not torch.equal(self._last_subset[0], kept):
            self._last_subset = kept, self._with_places(self._places[kept])
        return self._last_subset[1]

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
            places = self._places.repeat(blocks, 1, 1)
            places[..., _LENGTH] = lengths
            places[..., _RESIDUAL_OFFSET] += skipped
            places[..., _BUCKET_OFFSET] += skipped
            self._stripings[blocks] = self._with_places(places[lengths > 0])
        return self._stripings[blocks]
