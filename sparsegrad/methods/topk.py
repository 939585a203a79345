"""The Top-k baseline."""

from torch import Tensor

from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.ops.interface import Segment, Sparse


class TopK(Method):
    """Every rank takes its own top k, so the union builds up with the number of ranks."""

    def reduce(self, step: Step) -> Sparse:
        return step.average(union_of_tops(step, dict.fromkeys(step.owners, step.k)))


def union_of_tops(step: Step, quotas: dict[int, int]) -> Tensor:
    """Each rank in `quotas` chooses that many from the whole model. All get the union."""
    segments = [Segment(0, step.entries, quota, rank) for rank, quota in quotas.items()]
    lists: list[Tensor] = list(
        step.share(segments, step.select(segments)).split(list(quotas.values()))
    )
    while len(lists) > 1:  # as a queue, so that a position is merged about log P times
        lists.append(step.ops.union(lists.pop(0), lists.pop(0)))
    return lists[0]
