"""The choice of back end for a device, and the public top-k."""

import operator

import torch
from torch import Tensor

from sparsegrad.ops import cpu, pytorch
from sparsegrad.ops.interface import GRADIENT_DTYPES, Ops


def for_device(device: torch.device) -> Ops:
    return cpu if device.type == "cpu" else pytorch


def topk(tensor: Tensor, k: int) -> Tensor:
    """The flat int64 positions of the `k` largest magnitudes in `tensor`, ascending.

    Exact: ties go to the lower position, and NaN counts as larger than infinity.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"topk takes a tensor, got {type(tensor).__name__}")
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        raise TypeError(
            f"topk takes a dense floating-point tensor, got {tensor.dtype} in {tensor.layout}"
        )
    k = operator.index(k)
    if not 0 <= k <= tensor.numel():
        raise ValueError(f"k must be from 0 to the tensor's {tensor.numel()} entries, got {k}")
    ops = for_device(tensor.device) if tensor.dtype in GRADIENT_DTYPES else pytorch
    return ops.topk(tensor.detach().contiguous().view(-1), k)
