"""The time that sparse all-reduces add to backward on a slow link. Needs root on Linux:

python benchmarks/link.py
"""

import argparse
import sys

import torch
import torch.distributed as dist

from common import SHAPES, GivenGradients, GradientSource, interleaved, print_header, print_row
from hook import Contender
from network import is_rank, launch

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
    shapes = SHAPES["resnet18"]()
    source = GradientSource(shapes, torch.float32, dist.get_rank())
    contenders = {}
    for label, method in {"floor": "no exchange", **METHODS}.items():
        model = GivenGradients(shapes, torch.float32)
        contenders[label] = Contender(method, DENSITY, model, source)
    interleaved(contenders, WARM_UP)
    times = torch.tensor(list(interleaved(contenders, REPEATS).values()))
    dist.all_reduce(times, dist.ReduceOp.MAX)
    for contender in contenders.values():
        contender.check()
    added = 1000 * (times[1:] - times[0])
    if dist.get_rank() == 0:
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
