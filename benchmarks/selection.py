"""The slowest rank's selection time, for DEFT and for whole-model Top-k, timed one rank at a time:

python benchmarks/selection.py --data DIR

The values are real gradients of the DEFT paper's full-size models, summed over their first steps.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from common import interleaved, print_header, print_row, seconds  # it adds examples/ to the path

# isort: split
from ablations import RoundRobin, WholeLayers
from sparsegrad import DEFT
from sparsegrad.ops import cpu
from sparsegrad.ops.interface import OWNER
from tasks import TASKS, Task

WORLDS = (1, 2, 4, 8, 16, 32, 64)
STEPS, REPEATS = 4, 3
PLANNING = "Norms and plan"


def summed_gradients(task: Task) -> dict[str, Tensor]:
    optimizer = task.make_optimizer(lr=task.recipe.lr)
    sums = {name: torch.zeros(p.numel()) for name, p in task.model.named_parameters()}
    for _ in range(STEPS):
        inputs, targets = task.train_set[
            torch.randint(len(task.train_set), [task.recipe.batch_size])
        ]
        optimizer.zero_grad()
        task.objective.loss(task.model(inputs), targets).backward()
        if task.recipe.local_clip:
            torch.nn.utils.clip_grad_norm_(task.model.parameters(), task.recipe.local_clip)
        for total, parameter in zip(sums.values(), task.model.parameters(), strict=True):
            total += parameter.grad.reshape(-1)
        optimizer.step()
    return sums


def by_torch(values: Tensor, segments: Tensor, owner: int) -> Tensor:
    rows = segments[segments[:, OWNER] == owner].tolist()
    tops = [at + values[at : at + n].abs().topk(k, sorted=False).indices for at, n, k, _ in rows]
    return torch.cat(tops)


def by_kernel(values: Tensor, segments: Tensor, owner: int) -> Tensor:
    return cpu.bind(values, [values], torch.tensor([[len(values), 0, 0, 0]])).select(
        segments, owner
    )


def planning_trials(values: Tensor, sizes: Tensor, k: int) -> dict[tuple, Callable[[], float]]:
    """What each DEFT rank does before it selects, at the largest world size."""
    starts = sizes.cumsum(0) - sizes
    model = cpu.bind(values, [values.clone()], torch.stack([sizes, starts, 0 * sizes, starts], 1))
    ways = {
        by_torch: lambda: torch.stack([layer.norm() for layer in values.split(sizes.tolist())]),
        by_kernel: lambda: model.measure()[:, 0].sqrt().float(),
    }

    def plan(way: Callable) -> float:
        return seconds(lambda: DEFT().partition(sizes, ways[way](), k, list(range(WORLDS[-1]))))

    return {(PLANNING, way): functools.partial(plan, way) for way in ways}


def compare(name: str, layers: dict[str, Tensor], density: float) -> None:
    values = torch.cat(list(layers.values()))
    sizes = torch.tensor([len(layer) for layer in layers.values()])
    norms = torch.stack([layer.norm() for layer in layers.values()])
    k = round(density * len(values))
    plans = {"Top-k": torch.tensor([[0, len(values), k, 0]])}
    for method, ranks in [*((DEFT(), p) for p in WORLDS), (WholeLayers(), 16), (RoundRobin(), 16)]:
        label = f"{type(method).__name__}, P = {ranks}"
        plans[label] = method.partition(sizes, norms, k, list(range(ranks)))

    trials: dict[tuple, Callable[[], float]] = {}
    for plan, segments in plans.items():
        for owner in segments[:, OWNER].unique().tolist():
            chosen = [values[way(values, segments, owner)].abs() for way in (by_torch, by_kernel)]
            assert torch.equal(*(magnitudes.sort().values for magnitudes in chosen))
            for way in (by_torch, by_kernel):
                action = functools.partial(way, values, segments, owner)
                trials[plan, way, owner] = functools.partial(seconds, action)
    trials |= planning_trials(values, sizes, k)
    times = interleaved(trials, REPEATS)

    def slowest(*plan_and_way: object) -> float:
        return 1000 * max(time for key, time in times.items() if key[:2] == plan_and_way)

    for plan in (*plans, PLANNING):
        cells = (f"{slowest(plan, way):.3g}" for way in (by_torch, by_kernel))
        print_row(name, plan, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    data = parser.parse_args().data
    torch.manual_seed(0)
    tasks = {name: TASKS[name](data, False) for name in ("resnet18-cifar10", "lstm-wikitext2")}
    gradients = {name: summed_gradients(task) for name, task in tasks.items()}

    torch.set_num_threads(1)
    print_header("Task", "Selection", "torch.topk, ms", "Our kernel, ms")
    for name, layers in gradients.items():
        compare(name, layers, tasks[name].recipe.density)
    print()
    print_header("Task", "Layer", "Entries", "Norm")
    for name, layers in gradients.items():
        for layer, values in layers.items():
            print_row(name, layer, len(values), f"{values.norm():.4g}")


if __name__ == "__main__":
    main()
