"""Bytes that a rank sends in a step, counted at its network interface. Needs root on Linux:

python benchmarks/wire.py
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from common import print_header, print_row
from contenders import Contender
from network import INTERFACE, is_rank, launch
from workloads import GivenGradients, Source, heavy_tailed, shapes_of

METHODS = ["auto", "deft", "exdyna", "cltk", "spardl"]
WARM_UP, STEPS = 3, 8


def interface_bytes() -> int:
    dist.barrier()
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


def measure(method: str, density: float, source: Source) -> None:
    contender = Contender(GivenGradients(shapes_of("resnet18")), method, density)
    ddp, state = contender.ddp, contender.state

    def run(steps: int) -> torch.Tensor:
        for _ in range(steps):
            ddp.zero_grad(set_to_none=False)
            ddp(source()).backward()
        return torch.tensor([interface_bytes(), state.stats.total.bytes_sent])

    before = run(WARM_UP)
    own = (run(STEPS) - before) / STEPS
    ranks = dist.get_world_size()
    everyone = [torch.empty(2) for _ in range(ranks)]
    dist.all_gather(everyone, own)
    seen, counted = torch.stack(everyone).T
    unit = round(density * state.stats.last.entries) * (ranks - 1) / ranks
    contender.check()
    ratios = seen.mean() / unit, seen.max() / seen.mean(), counted.sum() / seen.sum()
    print_row(ranks, method, f"{seen.mean():,.0f}", *(f"{ratio:.3f}" for ratio in ratios))


def run_rank(arguments: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    source = heavy_tailed(shapes_of("resnet18"), dist.get_rank())
    for method in arguments.method:
        measure(method, arguments.density, source)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--method", nargs="+", default=METHODS)
    parser.add_argument("--density", type=float, default=0.01)
    arguments = parser.parse_args()
    if is_rank():
        run_rank(arguments)
        return
    print_header("P", "Method", "Bytes", "/ k(P-1)/P", "Busiest / mean", "stats / interface")
    for ranks in arguments.ranks:
        launch(ranks, sys.argv)


if __name__ == "__main__":
    main()
