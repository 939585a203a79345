"""The operations of `interface.py` in plain PyTorch.

This is the path for devices without kernels, and the reference that the kernels are tested against.
"""

from sparsegrad.ops.pytorch.catchup import catch_up
from sparsegrad.ops.pytorch.codec import decode, encode
from sparsegrad.ops.pytorch.flat import bind
from sparsegrad.ops.pytorch.lists import average, merge, union
from sparsegrad.ops.pytorch.selection import count_reaching, topk

__all__ = [
    "average",
    "bind",
    "catch_up",
    "count_reaching",
    "decode",
    "encode",
    "merge",
    "topk",
    "union",
]
