"""What the benchmarks share: interleaved timing, and models whose backward costs almost nothing."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from models.resnet import resnet18


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def interleaved(trials: dict[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of what each trial returns. They take turns, so that drift hits all alike."""
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in trials}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


SHAPES: dict[str, Callable[[], list[tuple[int, ...]]]] = {
    "resnet18": lambda: [tuple(p.shape) for p in resnet18().parameters()],
    "2000-tensors": lambda: [(56, 100)] * 2000,
    "50-tensors": lambda: [(448, 500)] * 50,
    "tiny": lambda: [(64, 100), (64,), (48, 64), (48,), (10, 48)],
    "bert-base": lambda: (
        [(30522, 768), (512, 768)]
        + ([(768, 768), (768,)] * 4 + [(3072, 768), (3072,), (768, 3072), (768,)]) * 12
    ),
}


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *_parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.gradients


class GivenGradients(nn.Module):
    """`model(gradients).backward()` gives each parameter its gradient."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)

    def forward(self, gradients: list[Tensor]) -> Tensor:
        return _Inject.apply(gradients, *self.weights)


class GradientSource:
    """Heavy-tailed gradients whose scale differs 30-fold between layers, and that never repeat."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, rank: int) -> None:
        scales = 30 ** torch.rand(len(shapes), generator=torch.Generator().manual_seed(0)) / 3e4
        self._random = torch.Generator().manual_seed(1 + rank)
        self._layers = []
        for shape, scale in zip(shapes, scales, strict=True):
            normal, spread = torch.randn(2, 2 * torch.Size(shape).numel(), generator=self._random)
            self._layers.append((shape, (scale * normal * (spread / 2).exp()).to(dtype)))

    def draw(self) -> list[Tensor]:
        where = float(torch.rand((), generator=self._random))
        return [
            pool[int(where * len(pool) / 2) :][: len(pool) // 2].view(shape)
            for shape, pool in self._layers
        ]
