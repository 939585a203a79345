"""What the benchmarks share: interleaved timing, tables, and the examples' modules."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(action: Callable[[], object]) -> float:
    started = _clock()
    action()
    return _clock() - started


def start_together(group: dist.ProcessGroup | None = None) -> None:
    """A barrier alone can let the ranks go a scheduler tick apart, which would be timed too."""
    moment = torch.tensor(time.time() + 0.006, dtype=torch.float64)
    dist.all_reduce(moment, dist.ReduceOp.MAX, group)
    start = float(moment)
    while time.time() < start:
        pass


def interleaved[Key](trials: Mapping[Key, Callable[[], float]], repeats: int) -> dict[Key, float]:
    """The median of what each trial returns. They take turns, so that drift hits all alike."""
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in trials}


def milliseconds(time: float) -> str:
    return f"{1000 * time:.3g} ms" if time < 0.1 else f"{1000 * time:,.0f} ms"


def print_once(text: str = "") -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def print_row(*cells: object) -> None:
    print_once("| " + " | ".join(map(str, cells)) + " |")


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
