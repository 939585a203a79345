"""The time that sparse all-reduces add to backward on a slow link. Needs root on Linux:

python benchmarks/link.py
"""

import argparse
import functools
import sys

import torch
import torch.distributed as dist

from common import interleaved, print_header, print_row
from contenders import FLOOR, Contender
from network import is_rank, launch
from workloads import GivenGradients, heavy_tailed, shapes_of

# isort: split
from ablations import GatherPairs

METHODS = {
    "SparDL": "spardl",
    "Top-k": "topk",
    "All-gather of pairs": GatherPairs(),
    "DEFT": "deft",
}
DENSITY, WARM_UP, REPEATS = 0.01, 2, 3


def run_rank(megabits: float) -> None:
    dist.init_process_group("gloo")
    shapes = shapes_of("resnet18")
    source = heavy_tailed(shapes, dist.get_rank())
    contenders = [Contender(GivenGradients(shapes), m, DENSITY) for m in (FLOOR, *METHODS.values())]
    trials = {one: functools.partial(one.time_backward, source) for one in contenders}
    interleaved(trials, WARM_UP)
    times = torch.tensor(list(interleaved(trials, REPEATS).values()))
    dist.all_reduce(times, dist.ReduceOp.MAX)
    for contender in contenders:
        contender.check()
    added = 1000 * (times[1:] - times[0])
    cells = (f"{ms:,.0f} ms ({ms / added[0]:.2f})" for ms in added)
    print_row(f"{megabits:g}", dist.get_world_size(), *cells)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 7])
    parser.add_argument("--megabits", type=float, nargs="+", default=[20])
    arguments = parser.parse_args()
    if is_rank():
        run_rank(arguments.megabits[0])
        return
    print_header("Mbit/s", "P", *METHODS)
    for megabits in arguments.megabits:
        for ranks in arguments.ranks:
            launch(ranks, [sys.argv[0], f"--megabits={megabits}"], megabits)


if __name__ == "__main__":
    main()
