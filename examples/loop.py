"""The one training loop, and the test."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from hooks import Hook, clock
from records import Records
from tasks import Task

TEST_BATCH = 32


@dataclass
class Run:
    task: Task
    hook: Hook
    optimizer: Optimizer
    scheduler: LRScheduler
    records: Records
    seed: int
    step: int = 0  # the number taken

    def train(self, last_step: int) -> dict[str, float]:
        """Trains up to that step, with a test and a checkpoint now and then. Returns the scores."""
        scores, sent, rank = {}, 0, dist.get_rank()
        progress = tqdm(
            itertools.islice(self._batches(), max(0, last_step - self.step)),
            initial=self.step,
            total=last_step,
            unit="step",
            disable=rank != 0,
        )
        for indices in progress:
            # Seeded by the step, so that a resumed run draws the same crops and dropout.
            torch.manual_seed(hash((self.seed, rank, self.step)))
            metrics = self._take_step(indices)
            self.step += 1
            is_due = self.step % self.task.test_every == 0 or self.step == last_step
            if is_due:
                scores = self._test()
            self.records.log(self.step, metrics | scores if is_due else metrics)
            if is_due:
                self._save()
            sent += metrics["bytes"]
            shown = {"loss": metrics["loss"], "density": metrics["density"], **scores}
            progress.set_postfix(shown, sent=tqdm.format_sizeof(sent, "B"), refresh=False)
        return scores or self._test()

    def _test(self) -> dict[str, float]:
        with self.hook.agreed_weights():
            return evaluate(self.task)

    def _batches(self) -> Iterator[Tensor]:
        """This rank's examples from the current step on. An epoch's last batch wraps around."""
        examples, ranks = len(self.task.train_set), dist.get_world_size()
        together = ranks * self.task.recipe.batch_size
        own = torch.arange(dist.get_rank(), together, ranks)
        first_epoch, skipped = divmod(self.step, self.task.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            shuffler = torch.Generator().manual_seed(hash((self.seed, epoch)))
            order = torch.randperm(examples, generator=shuffler, dtype=torch.int32)
            for batch in range(skipped, self.task.steps_per_epoch):
                yield order[(batch * together + own) % examples].long()
            skipped = 0

    def _backward(self, indices: Tensor) -> Tensor:
        inputs, targets = (part.to(self.task.device) for part in self.task.train_set[indices])
        self.optimizer.zero_grad()
        loss = self.task.objective.loss(self.hook.ddp(inputs), targets)
        loss.backward()
        return loss

    def _take_step(self, indices: Tensor) -> dict[str, float]:
        started = clock()
        loss = self._backward(indices)
        traffic = self.hook.last_step()
        if self.task.recipe.clip:
            clip_grad_norm_(self.task.model.parameters(), self.task.recipe.clip)
        traffic |= self.hook.update(self.optimizer, self.step + 1)
        self.scheduler.step()
        compute = clock() - started - traffic["selection_seconds"] - traffic["exchange_seconds"]
        owed = self.hook.residual_norm()
        return {"loss": loss.item(), "residual_norm": owed, **traffic, "compute_seconds": compute}

    def _shared_parts(self) -> dict[str, Any]:
        return {"model": self.task.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def _save(self) -> None:
        own = {"hook": self.hook.state_dict()}
        with self.hook.agreed_weights():
            shared = {name: part.state_dict() for name, part in self._shared_parts().items()}
            self.records.save({"step": self.step, **shared}, own)

    def restore(self, saved: dict[str, Any]) -> None:
        # DDP regroups its buckets after the first backward, and PowerSGD's state is by bucket.
        self._backward(next(self._batches()))
        for name, part in (self._shared_parts() | {"hook": self.hook}).items():
            part.load_state_dict(saved[name])
        self.step = saved["step"]


@torch.no_grad()
def evaluate(task: Task) -> dict[str, float]:
    """The ranks take turns at the test set's batches, so each example counts once."""
    for buffer in task.model.buffers():  # each rank has its own batch-norm statistics
        dist.broadcast(buffer, src=0)
    task.model.eval()
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    batches = torch.arange(len(task.test_set)).split(TEST_BATCH)
    for indices in batches[dist.get_rank() :: dist.get_world_size()]:
        inputs, targets = (part.to(task.device) for part in task.test_set[indices])
        for name, scores in task.objective.scores(task.model(inputs), targets).items():
            sums[name] += sums[name].new_tensor([scores.double().sum().item(), len(scores)])
    task.model.train()

    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, dict(sums))
    totals = {name: sum(one.get(name, 0) for one in everyone) for name in everyone[0]}
    return {name: float(task.objective.report(x / count)) for name, (x, count) in totals.items()}
