"""The hard-threshold baseline."""

import math
from dataclasses import dataclass

import torch

from sparsegrad import checks
from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.methods.topk import union_of_tops
from sparsegrad.ops.interface import Sparse


@dataclass(frozen=True)
class Threshold(Method):
    """Every rank takes what reaches `value`, by default 1 / (2 sqrt(k)), so density drifts."""

    value: float | None = None

    def __post_init__(self) -> None:
        if self.value is not None:
            checks.positive("the threshold's value", self.value)

    def reduce(self, step: Step) -> Sparse:
        value = self.value or 1 / (2 * math.sqrt(step.k))
        threshold = torch.tensor([value], dtype=torch.float32, device="cpu")
        counts = step.agree(step.residual.count_reaching(threshold)).view(-1)
        return step.average(union_of_tops(step, dict(enumerate(counts.tolist()))))
