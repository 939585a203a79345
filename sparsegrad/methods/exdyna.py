"""ExDyna (Yoon and Oh, arXiv:2402.13781)."""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsegrad import checks
from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment, Sparse, upload

BLOCK_MULTIPLE = 32

# Multiples of the predicted threshold: under 1% apart near it, up to 16-fold either way, and zero.
LADDER = [0.0] + [2 ** (rung**3 / 1024) for rung in range(-16, 17)]

# Every rank hears every other's counts. With many ranks they are small, and so is their dtype.
COUNT_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)

# The threshold is kept as a multiple of the values' root mean square, so it follows their scale.
FIRST_RATIO = 2.5
LEAST_RATIO = 2**-8  # where most values are zero, the threshold must not sink beyond recall

# A block's load is a moving average of its selections, in fixed point so that all ranks agree.
LOAD_UNIT = 1024
LOAD_MEMORY = 4  # steps

# How far beyond its expected share of k a partition looks for candidates.
HEADROOM = 2

# A rank that is a little over this multiple of the mean load is trimmed to it. One that is far over
# is not: that is skew, which the allocation has to see.
MOST_LOAD = 1.125
MOST_TRIMMED = 1.1


@dataclass(frozen=True)
class ExDyna(Method):
    """Each rank takes what reaches one shared threshold in its own run of `blocks` blocks."""

    blocks: int = 1024

    def __post_init__(self) -> None:
        checks.whole_number("blocks", self.blocks, least=1)

    def reduce(self, step: Step) -> Sparse:
        edges = _block_edges(step.entries, self.blocks)
        partitions = self._allocate(step, edges)

        candidates = step.select(partitions)
        values = step.residual.read(candidates)
        quotas = _scale_threshold(step, values, max(part.quota for part in partitions))
        chosen = candidates.index_select(0, step.ops.topk(values, quotas[step.rank]))
        partitions = [part._replace(quota=quotas[part.owner]) for part in partitions]
        positions = step.share(partitions, chosen)

        loads = (
            LOAD_UNIT * torch.searchsorted(positions, upload(edges, positions.device)).diff().cpu()
        )
        earlier = step.memory.get("loads", loads)
        step.memory["loads"] = earlier + (loads - earlier) // LOAD_MEMORY
        return step.average(positions)

    def cut(self, loads: Tensor, parts: int) -> Tensor:
        """The `parts + 1` block numbers that bound the partitions, given each block's load."""
        return plan.balance_blocks(loads, parts)

    def _allocate(self, step: Step, edges: Tensor) -> list[Segment]:
        """The partitions. Their quotas are the most that each may put forward."""
        known = step.memory.get("loads")
        loads = edges.diff() if known is None else known
        cuts = self.cut(loads, len(step.owners))
        starts = edges[cuts].tolist()
        load_before = torch.cat([loads.new_zeros(1), loads.cumsum(0)])[cuts].tolist()

        unlimited, limited = [], []
        for i, owner in enumerate(step.owners):
            length = starts[i + 1] - starts[i]
            load = max(load_before[i + 1] - load_before[i], load_before[-1] // len(step.owners))
            expected = step.k * load // max(1, load_before[-1]) + 1
            whole = Segment(starts[i], length, min(length, step.k), owner)
            unlimited.append(whole)
            limited.append(whole._replace(quota=min(whole.quota, HEADROOM * expected)))
        enough = sum(part.quota for part in limited) >= step.k
        return limited if known is not None and enough else unlimited


@functools.lru_cache(maxsize=8)
def _block_edges(entries: int, blocks: int) -> Tensor:
    units = math.ceil(entries / BLOCK_MULTIPLE)
    edges = torch.arange(blocks + 1, device="cpu") * units // blocks * BLOCK_MULTIPLE
    return edges.clamp_(max=entries)


def _scale_threshold(step: Step, values: Tensor, most_candidates: int) -> list[int]:
    """Finds the threshold that k of all ranks' candidates reach. Returns each rank's share."""
    rms = float(step.layer_norms.double().norm()) / math.sqrt(step.entries)
    ratio = step.memory.get("threshold_ratio", FIRST_RATIO)
    rungs = torch.tensor([ratio * rms * x for x in LADDER], dtype=torch.float32, device="cpu")
    dtype = next(d for d in COUNT_DTYPES if most_candidates <= torch.iinfo(d).max)
    counts = step.agree(step.ops.count_reaching(values, rungs).to(dtype)).long()

    rung, shares = _shares_at_threshold(counts, step.k)
    if rms > 0:
        step.memory["threshold_ratio"] = max(LEAST_RATIO, ratio * LADDER[max(1, rung)])

    # Even a balanced partition's count scatters by its square root, which no cut can foresee.
    most = max(math.ceil(step.k / len(step.owners)), int(MOST_LOAD * step.k / len(step.owners)))
    trimmed = counts.clamp(max=most)
    if most < max(shares) <= MOST_TRIMMED * most and int(trimmed[:, 0].sum()) >= step.k:
        _, shares = _shares_at_threshold(trimmed, step.k)
    return shares


def _shares_at_threshold(counts: Tensor, k: int) -> tuple[int, list[int]]:
    """The highest rung that k entries reach, and how many of those each rank takes.

    The threshold lies between that rung and the next. All above it are taken, and the rest of k is
    shared in proportion to what the ranks have between the two.
    """
    rung = int((counts.sum(0) >= k).sum()) - 1
    above = counts[:, rung + 1].tolist() if rung + 1 < len(LADDER) else [0] * len(counts)
    between = [reach - sure for reach, sure in zip(counts[:, rung].tolist(), above, strict=True)]
    rest, undecided = k - sum(above), sum(between)
    dealt = [rest * upto // undecided for upto in itertools.accumulate(between, initial=0)]
    return rung, [sure + dealt[rank + 1] - dealt[rank] for rank, sure in enumerate(above)]
