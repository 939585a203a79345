"""The choice of back end for a device, model-sized vectors, and the public top-k."""

import operator
import os

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops import cpu, cuda, pytorch
from sparsegrad.ops.interface import GRADIENT_DTYPES, Ops


def for_device(device: torch.device) -> Ops:
    if device == cpu.CPU:
        return cpu
    if device.type != "cuda":
        return pytorch
    choice = os.environ.get("SPARSEGRAD_CUDA") or "pytorch"
    if choice not in ("kernels", "pytorch"):
        raise ValueError(f"SPARSEGRAD_CUDA must be kernels or pytorch, got {choice!r}")
    return cuda if choice == "kernels" else pytorch


def zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector with an entry for each of the model's."""
    with torch.inference_mode(False):  # or a later step could not change it
        vector = torch.empty(count, dtype=dtype, device=device)
    if vector.is_cpu and count:
        _core.prefer_huge_pages(cpu.raw(vector.view(torch.uint8)))
    return vector.zero_()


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
    return ops.topk(tensor.contiguous(), k)
