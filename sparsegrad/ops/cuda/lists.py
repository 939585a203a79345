"""Sums of what the ranks sent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegrad.ops.cuda import driver
from sparsegrad.ops.cuda.arguments import dtype_code, exactly, one_each
from sparsegrad.ops.interface import Sparse


def _merged(a: Tensor, b: Tensor, values: Sequence[Tensor] = ()) -> tuple[Tensor, Any]:
    program = driver.program_on(a.device)
    is_new = exactly(torch.int64, b).new_zeros(len(b) + 1)
    program.launch_threads("flag_new", len(b), exactly(torch.int64, a), len(a), b, len(b), is_new)
    new_before = is_new.cumsum(0)
    positions = a.new_empty(len(a) + int(new_before[-1]))
    sums = torch.empty_like(positions, dtype=torch.float32) if values else None
    terms: list[Any] = [a, None, 0, len(a), b, None, 0, len(b)]
    for first, term in zip((0, 4), values, strict=False):
        terms[first + 1 : first + 4] = term, dtype_code(term), one_each(terms[first], term)
    program.launch_threads("merge", len(a) + len(b), *terms, new_before, positions, sums)
    return positions, sums


def union(a: Tensor, b: Tensor) -> Tensor:
    return _merged(a, b)[0]


def merge(a: Sparse, b: Sparse) -> Sparse:
    return Sparse(*_merged(a.positions, b.positions, [a.values, b.values]))


def average(rows: Tensor) -> tuple[Tensor, Tensor]:
    count, columns = rows.shape
    mean, owed = rows.new_empty(columns), rows.new_empty(columns, dtype=torch.float32)
    matrix = rows, dtype_code(rows), count, columns
    driver.program_on(rows.device).launch_threads("average", columns, *matrix, mean, owed)
    return mean, owed
