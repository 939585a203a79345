"""The time that catching up adds to an optimizer's step, in passes of `r.add_(g); g.zero_()`:

torchrun --nproc-per-node 2 benchmarks/catchup.py
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sparsegrad
from common import (
    SHAPES,
    GivenGradients,
    GradientSource,
    interleaved,
    print_header,
    print_row,
    seconds,
)
from hook import WARM_UP, one_pass

OPTIMIZERS = {"SGD": partial(torch.optim.SGD, momentum=0.9), "AdamW": torch.optim.AdamW}


def step_timer(
    model: GivenGradients, source: GradientSource, kind: str, density: float, passed: bool
) -> Callable[[], float]:
    ddp = DistributedDataParallel(model)
    optimizer = OPTIMIZERS[kind](ddp.parameters(), lr=0.001, fused=True)
    sparsegrad.register(ddp, optimizer if passed else None, density=density)

    def trial() -> float:
        optimizer.zero_grad(set_to_none=False)
        ddp(source.draw()).backward()
        return seconds(optimizer.step)

    return trial


def compare(name: str, kind: str, density: float, repeats: int) -> None:
    shapes = SHAPES[name]()
    source = GradientSource(shapes, torch.float32, dist.get_rank())
    models = {passed: GivenGradients(shapes, torch.float32) for passed in (False, True)}
    trials = {f"{p}": step_timer(model, source, kind, density, p) for p, model in models.items()}
    trials["pass"] = one_pass(sum(p.numel() for p in models[True].parameters()), torch.float32)
    interleaved(trials, WARM_UP)
    plain, caught_up, unit = interleaved(trials, repeats).values()
    assert not torch.equal(models[False].weights[0], models[True].weights[0])
    if dist.get_rank() == 0:
        times = (f"{1000 * time:.3g} ms" for time in (plain, caught_up - plain))
        print_row(name, kind, density, *times, f"{(caught_up - plain) / unit:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=["resnet18"])
    parser.add_argument("--density", nargs="+", type=float, default=[0.01, 0.001])
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print_header("Shapes", "Optimizer", "Density", "Its fused step", "Added", "In passes")
    for name in arguments.model:
        for kind in OPTIMIZERS:
            for density in arguments.density:
                compare(name, kind, density, arguments.repeats)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
