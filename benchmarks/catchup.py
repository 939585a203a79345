"""The time that catching up adds to an optimizer's step, in passes of `r.add_(g); g.zero_()`:

torchrun --nproc-per-node 2 benchmarks/catchup.py
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from common import interleaved, milliseconds, print_header, print_row, seconds
from contenders import Contender, one_pass
from workloads import GivenGradients, Source, entries_of, heavy_tailed, shapes_of

OPTIMIZERS = {"SGD": partial(torch.optim.SGD, momentum=0.9), "AdamW": torch.optim.AdamW}
WARM_UP, REPEATS = 4, 11


def step_timer(
    model: GivenGradients, source: Source, kind: str, density: float, passed: bool
) -> Callable[[], float]:
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=0.001, fused=True)
    contender = Contender(model, "auto", density, optimizer if passed else None)

    def trial() -> float:
        contender.time_backward(source)
        return seconds(optimizer.step)

    return trial


def compare(name: str, kind: str, density: float) -> None:
    source = heavy_tailed(shapes_of(name), dist.get_rank())
    models = {passed: GivenGradients(shapes_of(name)) for passed in (False, True)}
    trials = {f"{p}": step_timer(model, source, kind, density, p) for p, model in models.items()}
    trials["pass"] = one_pass(entries_of(name))
    interleaved(trials, WARM_UP)
    plain, caught_up, unit = interleaved(trials, REPEATS).values()
    assert not torch.equal(models[False].weights[0], models[True].weights[0])
    added = caught_up - plain
    print_row(kind, density, milliseconds(plain), f"{milliseconds(added)} ({added / unit:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--density", nargs="+", type=float, default=[0.01, 0.001])
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    print_header("Optimizer", "Density", "Its fused step", "Added")
    for kind in OPTIMIZERS:
        for density in arguments.density:
            compare(arguments.model, kind, density)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
