"""The hook's own work on one rank, with one thread and with all: python benchmarks/threads.py"""

import functools
import os

import torch
import torch.distributed as dist

from common import interleaved, milliseconds, print_header, print_row
from contenders import Contender
from workloads import GivenGradients, Source, heavy_tailed, shapes_of


def work(contender: Contender, source: Source, threads: int) -> float:
    torch.set_num_threads(threads)
    contender.time_backward(source)
    return contender.state.stats.last.selection_seconds


def compare(model: str, density: float, counts: tuple[int, int]) -> None:
    shapes = shapes_of(model)
    contenders = {n: Contender(GivenGradients(shapes), "auto", density) for n in counts}
    trials = {
        n: functools.partial(work, one, heavy_tailed(shapes, 0), n) for n, one in contenders.items()
    }
    interleaved(trials, 3)
    alone, together = interleaved(trials, 11).values()
    layers = zip(*(one.ddp.parameters() for one in contenders.values()), strict=True)
    assert all(torch.equal(a.grad, b.grad) for a, b in layers)
    print_row(model, density, *map(milliseconds, (alone, together)), f"{alone / together:.2f}")


def main() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    threads = max(2, os.cpu_count() or 1)
    print_header("Shapes", "Density", "One thread", f"{threads} threads", "Speed-up")
    for model in ("resnet18", "2000-tensors"):
        for density in (0.01, 0.001):
            compare(model, density, (1, threads))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
