"""Whether it pays to keep Gloo's socket threads from preempting a rank. Needs Linux:

torchrun --nproc-per-node 2 benchmarks/preemption.py

A stall is rare but long, so this compares the mean times of backward as well as the medians.
"""

import contextlib
import statistics
from unittest import mock

import torch.distributed as dist

from common import milliseconds, print_header, print_row
from contenders import Contender
from sparsegrad.comm import gloo
from workloads import GivenGradients, heavy_tailed, shapes_of

REPEATS = {"tiny": 500, "resnet18": 100}
WARM_UP = 5


def compare(model: str) -> None:
    source = heavy_tailed(shapes_of(model), dist.get_rank())
    contender = Contender(GivenGradients(shapes_of(model)), "auto")

    def unprotected() -> float:
        with mock.patch.object(gloo, "not_preempting", contextlib.nullcontext):
            return contender.time_backward(source)

    pairs = [
        (contender.time_backward(source), unprotected()) for _ in range(WARM_UP + REPEATS[model])
    ]
    contender.check()
    for name, times in zip(("on", "off"), zip(*pairs[WARM_UP:], strict=True), strict=True):
        print_row(
            model, name, *map(milliseconds, (statistics.fmean(times), statistics.median(times)))
        )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print_header("Model", "Protection", "Mean", "Median")
    for name in REPEATS:
        compare(name)
    dist.destroy_process_group()
