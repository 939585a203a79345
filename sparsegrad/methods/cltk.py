"""CLT-k, the cyclic local top-k baseline."""

from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.ops.interface import Segment, Sparse


class CLTk(Method):
    """One rank, in rotation, takes its top k for everyone."""

    def reduce(self, step: Step) -> Sparse:
        segments = [Segment(0, step.entries, step.k, owner=step.owners[0])]
        return step.average(step.share(segments, step.select(segments)))
