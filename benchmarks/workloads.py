"""Models whose backward costs almost nothing, and the gradients to feed them."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

import common  # noqa: F401 (it adds examples/ to the path)
from models.lstm import LanguageModel
from models.ncf import NCF
from models.resnet import resnet18
from models.vgg import vgg
lazy from tasks import resnet18_cifar10  # only `real` needs the examples' packages

type Shapes = Sequence[tuple[int, ...]]
type Source = Callable[[], list[Tensor]]  # each call gives a gradient for each parameter

WORDS, USERS, ITEMS = 33_278, 138_493, 26_744  # of WikiText-2 and MovieLens-20M
MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": resnet18,
    "lstm": lambda: LanguageModel(WORDS, width=650, layers=3, dropout=0.4),
    "ncf": lambda: NCF(USERS, ITEMS, dropout=0),
    "vgg16": lambda: vgg(16, classes=10),
}
_ENCODER_LAYER = [(768, 768), (768,)] * 4 + [(3072, 768), (3072,), (768, 3072), (768,)]
_LISTED: dict[str, Shapes] = {
    "tiny": [(64, 100), (64,), (48, 64), (48,), (10, 48)],
    "1m": [(224, 100)] * 50,
    "11m": [(448, 500)] * 50,
    "112m": [(4480, 500)] * 50,
    "2000-tensors": [(56, 100)] * 2000,
    "bert-base": [(30522, 768), (512, 768), *_ENCODER_LAYER * 12],
}
ROW = 64


@functools.cache
def shapes_of(model: str) -> Shapes:
    return _LISTED.get(model) or [tuple(p.shape) for p in MODELS[model]().parameters()]


def entries_of(model: str) -> int:
    return sum(map(math.prod, shapes_of(model)))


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

    def __init__(self, shapes: Shapes, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)
        for weight in self.weights:  # or backward would adopt the given tensors, and change them
            weight.grad = torch.zeros_like(weight)

    def forward(self, gradients: list[Tensor]) -> Tensor:
        return _Inject.apply(gradients, *self.weights)


def heavy_tailed(
    shapes: Shapes,
    rank: int,
    dtype: torch.dtype = torch.float32,
    filled: float = 1,
    device: Device = "cpu",
) -> Source:
    """Scales differ 30-fold between layers. Only `filled` of the rows of 64 are not zeros."""
    scales = 30 ** torch.rand(len(shapes), generator=torch.Generator().manual_seed(0)) / 3e4
    random = torch.Generator().manual_seed(1 + rank)
    pools = []
    for shape, scale in zip(shapes, scales, strict=True):
        rows = math.prod(shape) * 5 // 4 // ROW + 4
        normal, spread = torch.randn(2, rows, ROW, generator=random)
        row_scales = scale * (torch.rand(rows, 1, generator=random) < filled)
        values = spread.div_(2).exp_().mul_(normal).mul_(row_scales) + 0  # no zero is negative
        pools.append(values.to(device, dtype).view(-1))

    def draw() -> list[Tensor]:
        where = float(torch.rand((), generator=random))
        windows = []
        for shape, pool in zip(shapes, pools, strict=True):
            size = math.prod(shape)
            windows.append(pool[int(where * (len(pool) - size)) // ROW * ROW :][:size].view(shape))
        return windows

    return draw


def jumping(shapes: Shapes, rank: int, dtype: torch.dtype) -> Source:
    """Each step's scale is 1, 1,000 or a million, at random."""
    draw, random = heavy_tailed(shapes, rank, dtype), torch.Generator().manual_seed(0)
    return lambda: torch._foreach_mul(draw(), 1000 ** int(torch.randint(3, (), generator=random)))


def real(data: Path, rank: int, dtype: torch.dtype, steps: int = 6) -> Source:
    """Those of ResNet-18's first steps on CIFAR-10, in random order."""
    torch.manual_seed(0)
    task = resnet18_cifar10(data, small=False)
    optimizer, random = task.make_optimizer(lr=0.01), torch.Generator().manual_seed(rank)
    recorded = []
    for batch in torch.randint(len(task.train_set), (steps, 16), generator=random):
        inputs, targets = task.train_set[batch]
        optimizer.zero_grad()
        task.objective.loss(task.model(inputs), targets).backward()
        recorded.append([p.grad.to(dtype, copy=True).contiguous() for p in task.model.parameters()])
        optimizer.step()
    return lambda: recorded[torch.randint(steps, (), generator=random)]
