"""What `train.py --task` can train: a model, its data and its recipe, at each preset."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from loaders import Examples, download
from loaders.cifar import cifar10, cifar100
from loaders.imdb import imdb_tokens
from loaders.movielens import movielens
from loaders.ratings import find_ratings
from loaders.wikitext import wikitext2
from models.cnn import cnn
from models.lstm import LanguageModel
from models.ncf import NCF
from models.resnet import resnet8, resnet18, resnet20
from models.sentiment import TextClassifier
from models.transformer import Transformer
from models.vgg import vgg
from objectives import CLASSIFICATION, NEXT_WORD, RANKING, Objective

TESTS = 10  # in a run that is measured in steps
SMALL_WORDS = 5000
SMALL_TEST_TOKENS = 20_000


@dataclass(frozen=True)
class Recipe:
    """A paper's run lasts `epochs`. A small one lasts `steps`, however much data there is."""

    batch_size: int  # on each rank
    lr: float
    epochs: int = 0
    steps: int = 0
    schedule: str = "stairs"  # or "linear", which falls to zero, or PyTorch's "onecycle"
    decay_at: tuple[float, ...] = ()  # fractions of the run at which the stairs fall tenfold
    warmup: float = 0  # the fraction over which it first rises from lr / ranks
    density: float = 0.01
    local_clip: float | None = None  # on each rank's own gradient
    clip: float | None = None  # on the average, after backward


@dataclass
class Task:
    model: nn.Module
    make_optimizer: Callable[..., Optimizer]  # from `lr`
    train_set: Examples
    test_set: Examples
    objective: Objective
    recipe: Recipe

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train_set) / (self.recipe.batch_size * dist.get_world_size()))

    @property
    def steps(self) -> int:
        return (
            self.recipe.epochs * self.steps_per_epoch if self.recipe.epochs else self.recipe.steps
        )

    @property
    def test_every(self) -> int:
        return self.steps_per_epoch if self.recipe.epochs else math.ceil(self.steps / TESTS)

    def make_scheduler(self, optimizer: Optimizer) -> LRScheduler:
        if self.recipe.schedule == "onecycle":
            has_momentum = optimizer.defaults.get("momentum") != 0
            return OneCycleLR(optimizer, self.recipe.lr, self.steps, cycle_momentum=has_momentum)
        return LambdaLR(optimizer, self._lr_factor)

    def _lr_factor(self, step: int) -> float:
        recipe, done, start = self.recipe, step / self.steps, 1 / dist.get_world_size()
        if done < recipe.warmup:
            return start + (1 - start) * done / recipe.warmup
        if recipe.schedule == "linear":
            return 1 - done
        return 0.1 ** sum(done >= fraction for fraction in recipe.decay_at)


def _images(model: nn.Module, sets: tuple[Examples, Examples], recipe: Recipe, **sgd: Any) -> Task:
    model = model.to(memory_format=torch.channels_last)
    sgd = {"params": model.parameters(), "momentum": 0.9, "weight_decay": 1e-4, **sgd}
    return Task(model, partial(SGD, **sgd), *sets, CLASSIFICATION, recipe)


def resnet18_cifar10(data: Path, small: bool) -> Task:
    if small:
        model, recipe = (
            resnet18(width=16, stem_stride=2),
            Recipe(32, 0.05, steps=800, decay_at=(0.75,)),
        )
    else:
        model, recipe = resnet18(), Recipe(32, lr=0.05, epochs=200, decay_at=(0.75,))
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for module in model.modules():
        groups[isinstance(module, nn.BatchNorm2d)] += module.parameters(recurse=False)
    params = [{"params": groups[False]}, {"params": groups[True], "weight_decay": 0}]
    return _images(model, cifar10(data), recipe, params=params, nesterov=True)


def lstm_wikitext2(data: Path, small: bool) -> Task:
    decay_at = (45 / 90, 80 / 90)
    if small:
        *sets, words = wikitext2(data, 20, SMALL_WORDS, SMALL_TEST_TOKENS)
        model = LanguageModel(words, width=64, layers=1, dropout=0)
        recipe = Recipe(16, lr=15, steps=1000, decay_at=decay_at, local_clip=0.4)
    else:
        *sets, words = wikitext2(data, 30)
        model = LanguageModel(words, width=650, layers=3, dropout=0.4)
        recipe = Recipe(32, lr=15, epochs=90, decay_at=decay_at, density=0.001, local_clip=0.4)
    return Task(model, partial(SGD, model.parameters()), *sets, NEXT_WORD, recipe)


def ncf_movielens(data: Path, small: bool) -> Task:
    *sets, users, items = movielens(find_ratings(data, "ml-latest-small" if small else "ml-20m"))
    if small:
        model, recipe = NCF(users, items, factors=16), Recipe(1024, lr=0.0045, steps=1000)
    else:
        model = NCF(users, items)
        recipe = Recipe(2**20 // dist.get_world_size(), lr=0.0045, epochs=30, density=0.1)
    return Task(model, partial(Adam, model.parameters(), betas=(0.25, 0.5)), *sets, RANKING, recipe)


def _spardl_recipe(epochs: int, small: bool, small_lr: float, small_steps: int) -> Recipe:
    decay_at = tuple(epoch / epochs for epoch in (81, 122, 155) if epoch < epochs)
    recipe = Recipe(16, lr=0.1, epochs=epochs, decay_at=decay_at, warmup=10 / epochs)
    return (
        replace(recipe, batch_size=32, lr=small_lr, epochs=0, steps=small_steps)
        if small
        else recipe
    )


def vgg16_cifar10(data: Path, small: bool) -> Task:
    model = vgg(16, classes=10, width=8 if small else 64)
    return _images(model, cifar10(data), _spardl_recipe(121, small, 0.02, 1000))


def resnet20_cifar10(data: Path, small: bool) -> Task:
    model = resnet20(stem_stride=2 if small else 1)
    return _images(model, cifar10(data), _spardl_recipe(121, small, 0.05, 600))


def vgg19_cifar100(data: Path, small: bool) -> Task:
    model = vgg(19, classes=100, width=8 if small else 64)
    return _images(model, cifar100(data), _spardl_recipe(161, small, 0.02, 300))


def lstm_imdb(data: Path, small: bool) -> Task:
    if small:
        sets, model = imdb_tokens(data, SMALL_WORDS, 100), TextClassifier(SMALL_WORDS, 32, 1)
        recipe = Recipe(16, lr=1.5, steps=1500)
    else:
        sets, model = imdb_tokens(data, 25_000, 500), TextClassifier(25_000, 256, 2)
        recipe = Recipe(1, lr=0.3, epochs=31)
    return Task(model, partial(SGD, model.parameters()), *sets, CLASSIFICATION, recipe)


# The next three are in none of the papers, and have one size. docs/quality.md uses them.


def transformer_wikitext2(data: Path, small: bool) -> Task:
    *sets, words = wikitext2(data, 20, SMALL_WORDS, SMALL_TEST_TOKENS)
    model = Transformer(words, 20, width=64, layers=2, dropout=0)
    recipe = Recipe(16, lr=0.004, steps=1000, decay_at=(0.8,), warmup=0.05, clip=1)
    adamw = partial(AdamW, model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    return Task(model, adamw, *sets, NEXT_WORD, recipe)


def resnet8_cifar10(data: Path, small: bool) -> Task:
    recipe = Recipe(32, lr=0.08, steps=2200, schedule="linear")
    return _images(resnet8(stem_stride=2), cifar10(data), recipe, weight_decay=5e-4, nesterov=True)


def cnn_cifar10(data: Path, small: bool) -> Task:
    return _images(cnn(), cifar10(data), Recipe(32, lr=0.1, steps=400, schedule="linear"))


TASKS: dict[str, Callable[[Path, bool], Task]] = {
    "resnet18-cifar10": resnet18_cifar10,
    "lstm-wikitext2": lstm_wikitext2,
    "ncf-movielens": ncf_movielens,
    "vgg16-cifar10": vgg16_cifar10,
    "resnet20-cifar10": resnet20_cifar10,
    "vgg19-cifar100": vgg19_cifar100,
    "lstm-imdb": lstm_imdb,
    "transformer-wikitext2": transformer_wikitext2,
    "resnet8-cifar10": resnet8_cifar10,
    "cnn-cifar10": cnn_cifar10,
}


def archive_of(task: str, small: bool) -> download.Archive:
    return {
        "cifar10": download.CIFAR10,
        "cifar100": download.CIFAR100,
        "wikitext2": download.WIKITEXT2,
        "imdb": download.IMDB,
        "movielens": download.MOVIELENS_SMALL if small else download.MOVIELENS_20M,
    }[task.split("-")[1]]
