"""DEFT (Yoon and Oh, arXiv:2307.03500). The planning is in csrc/partition.c."""

from sparsegrad.methods.base import Method
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Sparse
from sparsegrad.step import Step


class DEFT(Method):
    """Layers get shares of k by their norms, and each is searched by one rank for all."""

    def reduce(self, step: Step) -> Sparse:
        segments = plan.deft(step.layer_sizes, step.layer_norms, step.k, step.owners)
        return step.average(step.share(segments, step.select(segments)))
