"""Selecting by magnitude."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsegrad.ops.interface import Segment


def owned(segments: Tensor, owner: int) -> Iterator[Segment]:
    return (row for row in map(Segment._make, segments.tolist()) if row.owner == owner)


def _keys(values: Tensor) -> Tensor:
    """Magnitudes as integers, which order NaN and denormals alike on every device."""
    if values.dtype == torch.float64:
        return values.view(torch.int64) & (2**63 - 1)
    return values.float().view(torch.int32) & (2**31 - 1)


def topk(values: Tensor, k: int) -> Tensor:
    if k == 0:
        return values.new_empty(0, dtype=torch.int64)
    keys = _keys(values.detach().reshape(-1))
    last = keys.topk(k, sorted=False).values.min()
    reaching = (keys >= last).nonzero().view(-1)
    ties = keys[reaching] == last
    return reaching[~ties | (ties.cumsum(0) <= k - (~ties).sum())]


def count_reaching(values: Tensor, thresholds: Tensor) -> Tensor:
    keys = _keys(values)
    return torch.stack([(keys >= floor).sum() for floor in _keys(thresholds).tolist()]).cpu()
