"""What `train.py --task` can train: a model, its data and its recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

from loaders.cifar import cifar10
from models.resnet import resnet18


@dataclass
class Task:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    train_set: Dataset
    test_set: Dataset
    batch_size: int  # on each rank
    epochs: int
    decay_at: tuple[float, ...]  # fractions of the run at which the learning rate falls tenfold


def resnet18_cifar10(data: Path) -> Task:
    """The recipe of the DEFT paper."""
    train_set, test_set = cifar10(data)
    model = resnet18().to(memory_format=torch.channels_last)
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for module in model.modules():
        groups[isinstance(module, nn.BatchNorm2d)] += module.parameters(recurse=False)
    optimizer = torch.optim.SGD(
        [{"params": groups[False], "weight_decay": 1e-4}, {"params": groups[True]}],
        lr=0.05,
        momentum=0.9,
        nesterov=True,
    )
    return Task(model, optimizer, train_set, test_set, batch_size=32, epochs=200, decay_at=(0.75,))


TASKS: dict[str, Callable[[Path], Task]] = {"resnet18-cifar10": resnet18_cifar10}
