"""Checking and preparing the kernels' arguments."""

import torch
from torch import Tensor

from sparsegrad.ops.interface import GRADIENT_DTYPES


def dtype_code(values: Tensor) -> int:
    if values.dtype not in GRADIENT_DTYPES:
        raise TypeError("expected float32, bfloat16 or float16")
    return GRADIENT_DTYPES.index(values.dtype)


def exactly(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if tensor.dtype != dtype:
        raise TypeError(f"expected {dtype}".replace("torch.", ""))
    return tensor


def one_each(positions: Tensor, values: Tensor) -> int:
    if exactly(torch.int64, positions).numel() != values.numel():
        raise ValueError("expected one value for each position")
    return values.numel()


def sums_before(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts
