"""Sums of what the ranks sent."""

import torch
from torch import Tensor

from sparsegrad.ops.interface import Sparse
from sparsegrad.ops.rounding import narrow


def union(a: Tensor, b: Tensor) -> Tensor:
    positions: Tensor = torch.cat([a, b]).unique()
    return positions


def merge(a: Sparse, b: Sparse) -> Sparse:
    positions = union(a.positions, b.positions)
    sums = torch.zeros_like(positions, dtype=torch.float32)
    for term in (a, b):
        sums[torch.searchsorted(positions, term.positions)] += term.values.float()
    return Sparse(positions, sums)


def average(rows: Tensor) -> tuple[Tensor, Tensor]:
    total = torch.zeros_like(rows[0], dtype=torch.float32)
    for row in rows:  # in rank order, which `sum` does not promise
        total += row
    exact = total / len(rows)
    mean = narrow(exact, rows.dtype)
    return mean, (exact - mean) * len(rows)
