"""The memory that one step works on."""

from collections.abc import Sequence

from torch import Tensor

from sparsegrad.ops.interface import FlatView, Ops
from sparsegrad.ops.layout import Layout


class Buffers:
    """The residual and this step's buckets, which are vectors of gradients.

    It lasts for one step, so that it never keeps a bucket alive.
    """

    def __init__(self, ops: Ops, residual: Tensor, buckets: Sequence[Tensor]) -> None:
        self.ops, self.buckets = ops, buckets
        self.bucket_bytes = sum(bucket.nbytes for bucket in buckets)
        self._residual = residual
        self._views: dict[Layout, FlatView] = {}

    def view(self, layout: Layout) -> FlatView:
        if layout not in self._views:
            self._views[layout] = self.ops.bind(self._residual, self.buckets, layout.places)
        return self._views[layout]

    def gradients(self, layout: Layout) -> list[Tensor]:
        """Each piece in its bucket."""
        return [self.buckets[b][at : at + length] for length, _, b, at in layout.places.tolist()]
