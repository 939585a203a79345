"""Sparse gradients for DistributedDataParallel: `state = sparsegrad.register(ddp, optimizer)`."""

from sparsegrad.hook import HookState, hook, register
from sparsegrad.methods import DEFT, CLTk, ExDyna, Method, SparDL, Threshold, TopK
from sparsegrad.ops import topk
from sparsegrad.ops.interface import Segment, Sparse
from sparsegrad.step import Step

__version__ = "0.3.0"

__all__ = [
    "DEFT",
    "CLTk",
    "ExDyna",
    "HookState",
    "Method",
    "Segment",
    "SparDL",
    "Sparse",
    "Step",
    "Threshold",
    "TopK",
    "hook",
    "register",
    "topk",
]
