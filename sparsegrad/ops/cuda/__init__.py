"""The operations of `interface.py` on the kernels in csrc/cuda/, with memory from PyTorch.

Only `measure`, `count_reaching`, `union` and `merge` wait for the GPU. So bad positions and damaged
messages, which the kernels skip, raise at the next `measure`.
"""

from sparsegrad.ops.cuda.codec import decode, encode
from sparsegrad.ops.cuda.flat import bind, catch_up, count_reaching, topk
from sparsegrad.ops.cuda.lists import average, merge, union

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
