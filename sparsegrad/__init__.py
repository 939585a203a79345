"""Sparse gradients for DistributedDataParallel: `state = sparsegrad.register(ddp, optimizer)`."""

from sparsegrad.core.averager import Averager
from sparsegrad.ddp.hook import HookState, hook, register
from sparsegrad.methods import DEFT, CLTk, ExDyna, Method, SparDL, SumTopK, Threshold, TopK
from sparsegrad.methods.step import Step
from sparsegrad.ops import topk
from sparsegrad.ops.interface import Segment, Sparse

__version__ = "0.3.0"

__all__ = [
    "DEFT",
    "Averager",
    "CLTk",
    "ExDyna",
    "HookState",
    "Method",
    "Segment",
    "SparDL",
    "Sparse",
    "Step",
    "SumTopK",
    "Threshold",
    "TopK",
    "hook",
    "register",
    "topk",
]
