"""The planning that every rank repeats on small CPU tensors, whatever the model's device.

It is in C so that it gives the same bits on every CPU: ranks that planned differently would send
messages of unexpected sizes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.cpu import empty, raw


def even_shares(total: int, parts: int) -> list[int]:
    share, extra = divmod(total, parts)
    return [share + 1] * extra + [share] * (parts - extra)


def norms(moments: Tensor, factor: float, limit: float) -> Tensor:
    """Of residual + factor * gradient, from `FlatView.measure`. They are inf from `limit` up."""
    result = empty(moments.numel() // 3, dtype=torch.float32)
    _core.norms(raw(moments), factor, limit, raw(result))
    return result


def pool_norms(norms: Tensor, divisor: int) -> Tensor:
    """Each column's sqrt(sum of squares / divisor); negative, for unused, where all rows are."""
    rows, columns = norms.shape
    pooled = empty(columns, dtype=torch.float32)
    _core.pool_norms(raw(norms.float().contiguous()), rows, divisor, raw(pooled))
    return pooled


def deft(sizes: Tensor, norms: Tensor, k: int, owners: Sequence[int]) -> Tensor:
    """DEFT's table of segments for layers of these sizes and norms, with a bin for each owner."""
    problem = raw(sizes), raw(norms), raw(torch.tensor(owners, device="cpu")), k
    most, scratch_words = _core.plan_deft(*problem)
    segments = empty(most, 4)
    count, _ = _core.plan_deft(*problem, raw(segments), raw(empty(scratch_words)))
    return segments[:count]


def apportion(edges: Tensor, weights: Tensor, rooms: Tensor, total: int, seed: int) -> Tensor:
    """The segments between the edges, with `total` shared by float64 weights, up to their rooms.

    Fractions of a quota are met on average over successive seeds.
    """
    segments = empty(rooms.numel(), 4)
    _core.apportion(raw(edges), raw(weights), raw(rooms), total, seed, raw(segments))
    return segments


def balance_blocks(loads: Tensor, parts: int) -> Tensor:
    """The `parts + 1` edges that cut a row of blocks into runs of near-equal load."""
    edges = empty(parts + 1)
    _core.balance_blocks(raw(loads), raw(edges))
    return edges


def loads(segments: Tensor, ranks: int) -> tuple[list[int], list[int]]:
    """For each rank, the bytes that its positions take on the wire, and their number."""
    sizes, counts = empty(ranks), empty(ranks)
    _core.coded_sizes(raw(segments), raw(sizes), raw(counts))
    return sizes.tolist(), counts.tolist()


def coded_sizes(segments: Tensor, ranks: int) -> list[int]:
    return loads(segments, ranks)[0]
