"""Train a model with sparse or dense gradients. For example:

torchrun --nproc-per-node 2 examples/train.py --task resnet18-cifar10 --data DIR --method deft
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset
from tqdm import tqdm

import sparsegrad
from tasks import TASKS, Task


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--task", required=True, choices=TASKS)
    add("--data", required=True, type=Path, help="the folder that holds the unpacked data sets")
    add("--method", default="auto", help="a sparsegrad method, or 'dense' for plain DDP")
    add("--density", default=0.01, type=float, help="the share of the gradient to send")
    add("--epochs", type=positive, help="the length of the run; the schedule scales with it")
    add("--max-steps", type=positive, help="stop early, leaving the schedule as it is")
    add("--seed", default=0, type=int)
    return parser.parse_args()


def endless_batches(loader: DataLoader, sampler: DistributedSampler) -> Iterator[list[Tensor]]:
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def traffic(state: sparsegrad.HookState | None, dense_bytes: float) -> dict[str, str]:
    """The progress bar's density and bytes. Plain DDP keeps no count, so we work its bytes out."""
    density = state.stats.last.density if state else 1
    sent = state.stats.total.bytes_sent if state else dense_bytes
    return {"density": f"{density:.3g}", "sent": tqdm.format_sizeof(sent, "B")}


def train(
    task: Task,
    ddp: DistributedDataParallel,
    state: sparsegrad.HookState | None,
    arguments: argparse.Namespace,
) -> None:
    sampler: DistributedSampler = DistributedSampler(task.train_set, seed=arguments.seed)
    loader = DataLoader(task.train_set, task.batch_size, sampler=sampler)
    planned = (arguments.epochs or task.epochs) * len(loader)
    milestones = [round(fraction * planned) for fraction in task.decay_at]
    scheduler = torch.optim.lr_scheduler.MultiStepLR(task.optimizer, milestones)
    steps = min(planned, arguments.max_steps or planned)
    ranks = dist.get_world_size()
    all_reduce_bytes = 2 * (ranks - 1) / ranks * sum(p.nbytes for p in ddp.parameters())

    batches = itertools.islice(endless_batches(loader, sampler), steps)
    progress = tqdm(batches, total=steps, unit="step", disable=dist.get_rank() != 0)
    for step, (inputs, labels) in enumerate(progress, start=1):
        task.optimizer.zero_grad()
        loss = functional.cross_entropy(ddp(inputs), labels)
        loss.backward()
        task.optimizer.step()
        scheduler.step()
        shown = {"loss": f"{loss.item():.3f}", **traffic(state, step * all_reduce_bytes)}
        progress.set_postfix(shown, refresh=False)


@torch.no_grad()
def test_accuracy(task: Task) -> float:
    """The ranks share the test set, and each example counts once."""
    for buffer in task.model.buffers():  # each rank has its own batch-norm statistics
        dist.broadcast(buffer, src=0)
    task.model.eval()
    examples = len(task.test_set)
    share = Subset(task.test_set, range(dist.get_rank(), examples, dist.get_world_size()))
    correct = torch.tensor(0)
    for inputs, labels in DataLoader(share, task.batch_size):
        correct += (task.model(inputs).argmax(1) == labels).sum()
    dist.all_reduce(correct)
    return int(correct) / examples


def main(arguments: argparse.Namespace) -> None:
    torch.manual_seed(arguments.seed + dist.get_rank())  # DDP starts all from rank 0's weights
    try:
        task = TASKS[arguments.task](arguments.data)
        ddp = DistributedDataParallel(task.model)
        state = None
        if arguments.method != "dense":
            state = sparsegrad.register(
                ddp, task.optimizer, method=arguments.method, density=arguments.density
            )
    except (OSError, ValueError) as error:
        sys.exit(f"train.py: error: {error}")

    train(task, ddp, state, arguments)
    accuracy = test_accuracy(task)
    if dist.get_rank() == 0:
        if state:
            print(state.stats)
        print(f"test accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    parsed = parse_arguments()
    dist.init_process_group("gloo")
    main(parsed)
    dist.destroy_process_group()
