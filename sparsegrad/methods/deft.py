"""DEFT (Yoon and Oh, arXiv:2307.03500). The planning is in csrc/partition.c."""

from torch import Tensor

from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Sparse


class DEFT(Method):
    """Layers get shares of k by their norms, and each is searched by one rank for all."""

    def reduce(self, step: Step) -> Sparse:
        segments = self.partition(step.layer_sizes, step.layer_norms, step.k, step.owners)
        return step.average(step.share(segments, step.select(segments)))

    def partition(self, sizes: Tensor, norms: Tensor, k: int, owners: list[int]) -> Tensor:
        """The segments for layers of these sizes and norms, as the rows of an int64 table."""
        return plan.deft(sizes, norms, k, owners)
