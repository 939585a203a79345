"""The time that each hook adds to backward, in passes of `r.add_(g); g.zero_()`:

torchrun --nproc-per-node 2 benchmarks/hook.py [TABLE ...] [--data DIR]

Each table varies one thing. With --data, the table of gradients has real ones from CIFAR-10 too.
"""

import argparse
import contextlib
import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import workloads
from common import interleaved, milliseconds, print_header, print_once, print_row
from contenders import FLOOR, PEERS, Contender, on_backend, on_own_core, one_pass
from sparsegrad import ops
from workloads import GivenGradients, Source, entries_of, shapes_of

WARM_UP = 5  # past DDP's regrouping, and until residuals have built up
MAIN = {"auto": "SumTopK", "deft": "DEFT", "exdyna": "ExDyna", "spardl": "SparDL"}
BASELINES = {"topk": "Top-k", "cltk": "CLT-k", "threshold": "Hard threshold"}
OURS = MAIN | BASELINES


class Hook(NamedTuple):
    method: str
    density: float = 0.01
    kernels: str = ""  # an instruction set or "PyTorch", if not the usual

    def __str__(self) -> str:
        name = PEERS.get(self.method) or f"{OURS[self.method]} {self.density}"
        return f"{name}, {self.kernels}" if self.kernels else name


class Load(NamedTuple):
    model: str = "resnet18"
    gradients: str = "heavy-tailed"
    dtype: torch.dtype = torch.float32

    def source(self, data: Path | None) -> Source:
        make = {
            "heavy-tailed": workloads.heavy_tailed,
            "97% zeros": functools.partial(workloads.heavy_tailed, filled=0.03),
            "jumping scale": workloads.jumping,
            "real": lambda _, *rest: workloads.real(data, *rest),
        }[self.gradients]
        return make(shapes_of(self.model), dist.get_rank(), self.dtype)

    def __str__(self) -> str:
        changes = (value for value, usual in zip(self, Load(), strict=True) if value != usual)
        return ", ".join(map(str, changes)).removeprefix("torch.") or self.model


class Table(NamedTuple):
    runs: Sequence[Sequence[Load]]  # the loads of one run take turns, and fit in memory together
    hooks: Sequence[Hook]
    repeats: int = 11


DENSE, POWERSGD = Hook("dense"), Hook("powersgd")
USUAL = [DENSE, POWERSGD, *(Hook(m, density) for m in MAIN for density in (0.01, 0.001))]
TABLES = {
    "methods": Table(
        [[Load()]],
        [*map(Hook, PEERS), *(Hook(m, d) for m in OURS for d in (0.1, 0.01, 0.001))],
    ),
    "kernels": Table(
        [[Load()]],
        [Hook(m, kernels=k) for m in MAIN for k in (*ops.cpu.supported_isas(), "PyTorch")],
        repeats=3,
    ),
    "gradients": Table(
        [
            [Load(dtype=torch.bfloat16)],
            *([Load(gradients=kind)] for kind in ("real", "97% zeros", "jumping scale")),
        ],
        USUAL,
    ),
    "tensors": Table([[Load("11m"), Load("2000-tensors")]], [DENSE, *map(Hook, MAIN)]),
    "tiny": Table([[Load("tiny")]], [DENSE, POWERSGD, *map(Hook, MAIN)], repeats=201),
    "sizes": Table([[Load("1m"), Load("11m"), Load("112m")]], [*map(Hook, MAIN)], repeats=5),
    # No choice in the code was made by looking at these.
    "held-out": Table(
        [[Load(m)] for m in ("vgg16", "lstm", "bert-base")], [POWERSGD, *map(Hook, MAIN)], 5
    ),
}


def with_kernels(kernels: str, trial: Callable[[], float]) -> float:
    if kernels == "PyTorch":
        return on_backend(ops.pytorch, trial)
    ops.cpu.use_isa(kernels or ops.cpu.supported_isas()[0])
    return trial()


def run(table: Table, loads: Sequence[Load], data: Path | None) -> dict[str, list[str]]:
    """For each load, a pass's time and then what each hook adds."""
    trials, contenders = {}, {}
    for load in loads:
        # One model serves all hooks, to save memory: a DDP acts only after its own forward.
        model, source = GivenGradients(shapes_of(load.model), load.dtype), load.source(data)
        trials[load, None] = one_pass(entries_of(load.model), load.dtype)
        for hook in (Hook(FLOOR), *table.hooks):
            contender = contenders[load, hook] = Contender(model, hook.method, hook.density)
            trial = functools.partial(contender.time_backward, source)
            trials[load, hook] = functools.partial(with_kernels, hook.kernels, trial)
    interleaved(trials, WARM_UP - 1)
    for key, contender in contenders.items():
        trials[key]()
        contender.check()
    times = interleaved(trials, table.repeats)

    def cells(load: Load) -> list[str]:
        unit, floor = times[load, None], times[load, Hook(FLOOR)]
        added = (times[load, hook] - floor for hook in table.hooks)
        return [milliseconds(unit), *(f"{milliseconds(t)} ({t / unit:.2f})" for t in added)]

    return {str(load): cells(load) for load in loads}


def print_table(name: str, data: Path | None) -> None:
    table, columns = TABLES[name], {}
    for loads in table.runs:
        if data or loads[0].gradients != "real":
            columns |= run(table, loads, data)
            gc.collect()
    print_once()
    print_header(name.capitalize(), *columns)
    for row in zip(["One pass", *table.hooks], *columns.values(), strict=True):
        print_row(*row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=TABLES, help=", ".join(TABLES))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--unpinned", action="store_true", help="let the ranks share all cores")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"no table is called {unknown.pop()}")
    dist.init_process_group("gloo")
    with contextlib.nullcontext() if arguments.unpinned else on_own_core():
        for name in arguments.tables:
            print_table(name, arguments.data)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
