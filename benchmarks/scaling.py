"""Checks the model of costs.py on 2 to 8 ranks, then projects it to 1,024. Needs root on Linux:

python benchmarks/scaling.py
"""

import argparse
import math
import statistics
import sys

import torch
import torch.distributed as dist

from common import milliseconds, print_header, print_once, print_row, seconds
from contenders import Contender
from costs import METHODS, Job, Link
from network import is_rank, launch
from sparsegrad.ops import plan
from workloads import GivenGradients, Source, entries_of, heavy_tailed, shapes_of

MODEL, DENSITY, MOST_RANKS, STEPS = "resnet18", 0.01, 8, 2
CHECKED_LINK = Link(megabits=40)
PROJECTED_RANKS = (2, 16, 128, 1024)


def job(ranks: int, density: float = DENSITY) -> Job:
    return Job(entries_of(MODEL), len(shapes_of(MODEL)), density, ranks)


def check(method: str, group: dist.ProcessGroup, source: Source) -> tuple[str, float]:
    """How the measurement compares with the model, and the hook's own work in a step."""
    contender = Contender(GivenGradients(shapes_of(MODEL)), method, DENSITY, group=group)
    steps = []
    for _ in range(1 + STEPS):
        contender.time_backward(source)
        last = contender.state.stats.last
        steps.append([last.bytes_sent, last.exchange_seconds, last.selection_seconds])
    contender.check()
    means = torch.tensor(steps[1:]).mean(0) / group.size()
    dist.all_reduce(means, group=group)
    size, time, work = means.tolist()

    rounds = job(group.size()).sparse(method)
    assert last.rounds == len(rounds)
    ratios = size / sum(one.bytes for one in rounds), time / CHECKED_LINK.seconds(rounds)
    return " / ".join(f"{ratio:.2f}" for ratio in ratios), work


def check_all() -> dict[str, float]:
    """Returns each method's own work on two ranks, where each has a core to itself."""
    source, work = heavy_tailed(shapes_of(MODEL), dist.get_rank()), {}
    print_once(f"Measured / modelled, at {CHECKED_LINK.megabits} Mbit/s: bytes / time\n")
    print_header("P", *METHODS)
    for ranks in range(2, MOST_RANKS + 1):
        group = dist.new_group(range(ranks))
        if dist.get_rank() < ranks:
            cells, times = zip(*(check(m, group, source) for m in METHODS), strict=True)
            work = work or dict(zip(METHODS, times, strict=True))
            print_row(ranks, *cells)
        dist.barrier()
    return work


def planning_seconds(ranks: int, k: int) -> float:
    sizes = torch.tensor(list(map(math.prod, shapes_of(MODEL))))
    problem = sizes, sizes.sqrt(), k, range(ranks)
    return statistics.median(seconds(lambda: plan.deft(*problem)) for _ in range(5))


def break_even(one: Job, method: str, work: float) -> str:
    """The speed at which an all-reduce's bytes take as long as the hook's bytes and work.

    All-reduce is spared its latencies, as if it went by the best algorithm for its size.
    """
    rounds, dense = one.sparse(method), [r._replace(messages=0) for r in one.dense()]
    fixed = work + Link(math.inf).seconds(rounds)
    saved = Link(1, 0, 0).seconds(dense) - Link(1, 0, 0).seconds(rounds)
    return f"{saved / fixed / 1000:.2g} Gbit/s" if saved > 0 else "never pays"


def project(work: dict[str, float], link: Link) -> None:
    print_once(f"\nProjected: the exchange at {link.megabits:g} Mbit/s, and the break-even speed\n")
    print_header("Density", "P", *METHODS, "DEFT's agreement", "DEFT's plan, measured")
    for density in (0.01, 0.001):
        for ranks in PROJECTED_RANKS:
            one = job(ranks, density)
            planning = planning_seconds(ranks, one.k)
            cells = (
                f"{milliseconds(link.seconds(one.sparse(m)))}, {break_even(one, m, work[m])}"
                for m in METHODS
            )
            share = link.seconds(one.agreement("deft")) / link.seconds(one.sparse("deft"))
            print_row(density, f"{ranks:,}", *cells, f"{share:.0%}", milliseconds(planning))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=1000, help="of the projected links")
    parser.add_argument("--latency", type=float, default=Link(0).latency, help="seconds a round")
    arguments = parser.parse_args()
    if not is_rank():
        launch(MOST_RANKS, sys.argv, CHECKED_LINK.megabits)
        return
    dist.init_process_group("gloo")
    work = check_all()
    if dist.get_rank() == 0:
        project(work, Link(arguments.megabits, arguments.latency))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
