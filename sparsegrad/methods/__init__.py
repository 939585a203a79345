"""The methods, by the names that `register` takes."""

from collections.abc import Callable

from sparsegrad.methods.base import Method
from sparsegrad.methods.cltk import CLTk
from sparsegrad.methods.deft import DEFT
from sparsegrad.methods.exdyna import ExDyna
from sparsegrad.methods.spardl import SparDL
from sparsegrad.methods.sumtopk import SumTopK
from sparsegrad.methods.threshold import Threshold
from sparsegrad.methods.topk import TopK

__all__ = ["DEFT", "CLTk", "ExDyna", "Method", "SparDL", "SumTopK", "Threshold", "TopK"]

BY_NAME: dict[str, Callable[[], Method]] = {
    "auto": SumTopK,
    "sumtopk": SumTopK,
    "deft": DEFT,
    "exdyna": ExDyna,
    "spardl": SparDL,
    "topk": TopK,
    "cltk": CLTk,
    "threshold": Threshold,
}


def resolve(method: str | Method, for_sgd: bool = False) -> Method:
    if isinstance(method, Method):
        return method
    choices = f"one of {', '.join(map(repr, BY_NAME))}, or an instance of sparsegrad.Method"
    if not isinstance(method, str):
        raise TypeError(f"method must be {choices}, got {method!r}")
    if method not in BY_NAME:
        raise ValueError(f"unknown method {method!r}: use {choices}")
    return SumTopK(squared=True) if method == "auto" and for_sgd else BY_NAME[method]()
