"""Whole training steps of the three full-size models, on links of several speeds. Needs root:

python benchmarks/steps.py

The inputs are random, which changes no step's work.
"""

import argparse
import functools
import gc
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.optim import SGD, Adam, Optimizer

from common import interleaved, milliseconds, print_header, print_row, seconds, start_together
from contenders import FLOOR, PEERS, Contender
from network import is_rank, launch, limit_own_link
from workloads import ITEMS, MODELS, USERS, WORDS

METHODS = {FLOOR: "No exchange", **PEERS, "auto": "sparsegrad 0.01"}
WARM_UP = 3  # past DDP's regrouping and PowerSGD's dense start


class Training(NamedTuple):
    make_optimizer: Callable[..., Optimizer]
    make_batch: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor]
    repeats: int


def _ratings(count: int) -> tuple[Tensor, Tensor]:
    pairs = torch.stack([torch.randint(USERS, [count]), torch.randint(ITEMS, [count])], 1)
    return pairs, torch.rand(count).round()


TRAININGS = {
    "resnet18": Training(
        functools.partial(SGD, lr=0.01, momentum=0.9, fused=True),
        lambda: (torch.randn(16, 3, 32, 32), torch.randint(10, [16])),
        cross_entropy,
        repeats=3,
    ),
    "lstm": Training(
        functools.partial(SGD, lr=1, fused=True),
        lambda: (torch.randint(WORDS, [4, 30]), torch.randint(WORDS, [4 * 30])),
        lambda scores, words: cross_entropy(scores.flatten(0, 1), words),
        repeats=3,
    ),
    "ncf": Training(
        functools.partial(Adam, fused=True),
        lambda: _ratings(4096),
        binary_cross_entropy_with_logits,
        repeats=5,
    ),
}


class Trainer:
    def __init__(self, name: str, method: str) -> None:
        torch.manual_seed(0)
        model, self._training = MODELS[name](), TRAININGS[name]
        self._optimizer = self._training.make_optimizer(model.parameters())
        self.contender = Contender(model, method, optimizer=self._optimizer)

    def time_step(self) -> float:
        batch = self._training.make_batch()
        start_together()
        slowest = torch.tensor(seconds(lambda: self._step(*batch)))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    def _step(self, inputs: Tensor, targets: Tensor) -> None:
        self._optimizer.zero_grad()
        self._training.loss(self.contender.ddp(inputs), targets).backward()
        self._optimizer.step()


def compare(name: str, links: list[int]) -> None:
    trainers = {method: Trainer(name, method) for method in METHODS}
    trials = {method: trainer.time_step for method, trainer in trainers.items()}
    torch.manual_seed(dist.get_rank())
    interleaved(trials, WARM_UP)
    for megabits in links:
        with limit_own_link(megabits):
            # On the slowest links a dense step takes ten seconds, nearly all of it on the wire.
            times = interleaved(trials, 1 if 0 < megabits < 1000 else TRAININGS[name].repeats)
        cells = (f"{milliseconds(time)} ({time / times['auto']:.2f})" for time in times.values())
        print_row(name, f"{megabits:,}" if megabits else "no limit", *cells)
    for trainer in trainers.values():
        trainer.contender.check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=TRAININGS, default=list(TRAININGS))
    parser.add_argument("--megabits", type=int, nargs="+", default=[0, 10_000, 1000, 100])
    arguments = parser.parse_args()
    if not is_rank():
        print_header("Model", "Mbit/s", *METHODS.values())
        launch(2, sys.argv)
        return
    dist.init_process_group("gloo")
    for name in arguments.model:
        compare(name, arguments.megabits)
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
