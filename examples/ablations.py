"""The methods with a part taken out, and a naive one to compare with. `train.py` runs them all."""

import functools

import torch
from torch import Tensor

from sparsegrad import DEFT, ExDyna, Method, Segment, SparDL, Sparse, Step
from sparsegrad.ops.interface import LENGTH, OWNER, QUOTA


class UniformQuotas(DEFT):
    """Every layer gets the same density, whatever its norm."""

    def partition(self, sizes: Tensor, norms: Tensor, k: int, owners: list[int]) -> Tensor:
        return super().partition(sizes, sizes.float(), k, owners)


class WholeLayers(DEFT):
    """No second partition stage: the bins are packed with whole layers, at DEFT's prices."""

    def partition(self, sizes: Tensor, norms: Tensor, k: int, owners: list[int]) -> Tensor:
        layers = super().partition(sizes, norms, k, owners[:1])
        costs = layers[:, LENGTH] * k + 3 * layers[:, QUOTA] * sizes.sum()
        loads = dict.fromkeys(owners, 0)
        for layer in costs.argsort(descending=True, stable=True):
            layers[layer, OWNER] = owner = min(loads, key=loads.__getitem__)
            loads[owner] += int(costs[layer])
        return layers


class RoundRobin(DEFT):
    """No bin-packing: the segments are dealt to the ranks in turn."""

    def partition(self, sizes: Tensor, norms: Tensor, k: int, owners: list[int]) -> Tensor:
        segments = super().partition(sizes, norms, k, owners)
        segments[:, OWNER] = torch.tensor(owners)[torch.arange(len(segments)) % len(owners)]
        return segments


class FixedPartitions(ExDyna):
    """No dynamic allocation: every partition has the same number of blocks."""

    def cut(self, loads: Tensor, parts: int) -> Tensor:
        return torch.arange(parts + 1) * len(loads) // parts


class NoInProcedureResiduals(SparDL):
    """Forgets what was dropped on the way at positions that reached the result."""

    def reduce(self, step: Step) -> Sparse:
        result = super().reduce(step)
        step.residual.write(result.positions, torch.zeros_like(result.values))
        return result


class GatherPairs(Method):
    """Every rank sends all others its top k, as int32 positions with their values."""

    def reduce(self, step: Step) -> Sparse:
        positions = step.select([Segment(0, step.entries, step.k, step.rank)])
        pair_bytes = 4 + step.wire_dtype.itemsize
        step.plan_to_send(step.ranks * (step.ranks - 1) * step.k * pair_bytes)
        halves = positions.int(), step.residual.take(positions, step.wire_dtype)
        message = torch.cat([half.view(torch.uint8) for half in halves])
        rows = step.exchange.all_gather(message).view(step.ranks, -1)
        everyones = map(
            Sparse,
            rows[:, : 4 * step.k].reshape(-1).view(torch.int32).long().split(step.k),
            rows[:, 4 * step.k :].reshape(-1).view(step.wire_dtype).split(step.k),
            strict=True,
        )
        positions, sums = functools.reduce(step.ops.merge, everyones)
        return Sparse(positions, sums.float() / step.ranks)


ABLATIONS: dict[str, type[Method]] = {
    "deft-uniform-quotas": UniformQuotas,
    "deft-whole-layers": WholeLayers,
    "deft-round-robin": RoundRobin,
    "exdyna-fixed-partitions": FixedPartitions,
    "spardl-no-in-procedure": NoInProcedureResiduals,
    "gather-pairs": GatherPairs,
}
