"""Train a model with sparse or dense gradients. For example:

torchrun --nproc-per-node 2 examples/train.py --task resnet18-cifar10 --data DIR --method deft
"""

import argparse
import dataclasses
import inspect
import os
import sys

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from hooks import BASELINES, BaselineHook, Hook, SparseHook
from loaders.download import Archive, download
from loop import Run
from options import OPTIMIZER_OPTIONS, given, method_of, method_options, parse_arguments
from peers import DeMoHook, DiLoCoHook, demo_in_place_of
from records import Records
from tasks import TASKS, Recipe, Task, archive_of

# What may differ between a run and its resumption.
NOT_SETTINGS = ("data", "download", "output", "resume", "max_steps", "tensorboard")


def join_ranks() -> torch.device:
    """NCCL if this node has a GPU for each of its ranks, or else Gloo on the CPU."""
    if "LOCAL_RANK" not in os.environ:
        sys.exit("error: start this script with torchrun --nproc-per-node RANKS")
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def download_on_each_node(archive: Archive, arguments: argparse.Namespace) -> None:
    """Rank 0 goes first, in case the nodes share a disk."""
    is_first, leads_node = dist.get_rank() == 0, os.environ["LOCAL_RANK"] == "0"
    for is_turn in (is_first, leads_node and not is_first):
        if is_turn:
            download(archive, arguments.data)
        dist.barrier()


def make_task(arguments: argparse.Namespace) -> Task:
    small = arguments.preset == "small"
    if arguments.download:
        download_on_each_node(archive_of(arguments.task, small), arguments)
    torch.manual_seed(arguments.seed)
    task = TASKS[arguments.task](arguments.data, small)
    changes = given(arguments, (field.name for field in dataclasses.fields(Recipe)))
    if arguments.steps:
        changes["epochs"] = 0
    task.recipe = dataclasses.replace(task.recipe, **changes)
    return task


def make_optimizer(task: Task, arguments: argparse.Namespace) -> Optimizer:
    changes = given(arguments, OPTIMIZER_OPTIONS)
    for name in changes.keys() - inspect.signature(task.make_optimizer).parameters.keys():
        raise ValueError(f"the optimizer of {arguments.task} has no --{name}")
    optimizer = task.make_optimizer(lr=task.recipe.lr, **changes)
    if arguments.method == "demo":
        return demo_in_place_of(optimizer, **method_options(arguments))
    return optimizer


def make_hook(task: Task, optimizer: Optimizer, arguments: argparse.Namespace) -> Hook:
    local_clip = task.recipe.local_clip or None
    if arguments.method in BASELINES:
        return BaselineHook(task.model, arguments.method, arguments.powersgd_rank, local_clip)
    if arguments.method == "demo":
        return DeMoHook(task.model, optimizer, local_clip)
    if arguments.method == "diloco":
        options = method_options(arguments)
        return DiLoCoHook(task.model, optimizer, local_clip, task.steps, **options)
    return SparseHook(
        task.model,
        None if arguments.plain else optimizer,
        method=method_of(arguments),
        density=task.recipe.density,
        local_clip=local_clip,
    )


def prepare(arguments: argparse.Namespace, device: torch.device) -> Run:
    task = make_task(arguments)
    task.model.to(device)
    optimizer = make_optimizer(task, arguments)
    scheduler = task.make_scheduler(optimizer)
    hook = make_hook(task, optimizer, arguments)

    settings = {
        **{name: value for name, value in vars(arguments).items() if name not in NOT_SETTINGS},
        **dataclasses.asdict(task.recipe),
        "ranks": dist.get_world_size(),
        "steps": task.steps,
        "parameters": sum(parameter.numel() for parameter in task.model.parameters()),
        "training_examples": len(task.train_set),
    }
    records = Records(arguments.output, settings, arguments.resume)
    run = Run(task, hook, optimizer, scheduler, records, arguments.seed)
    if saved := records.start(arguments.tensorboard):
        run.restore(saved)
    return run


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    try:
        run = prepare(arguments, device)
    except (OSError, ValueError) as error:
        sys.exit(f"train.py: error: {error}")
    if dist.get_rank() == 0:
        print(
            f"{arguments.task}: {len(run.task.train_set):,} training examples, on "
            f"{dist.get_world_size()} {device.type} ranks, from step {run.step} of {run.task.steps}"
        )
    scores = run.train(min(run.task.steps, arguments.max_steps or run.task.steps))
    if dist.get_rank() == 0:
        if isinstance(run.hook, SparseHook):
            print(run.hook.state.stats)
        for name, score in scores.items():
            print(f"test {name}: {score:{'.2f' if name == 'perplexity' else '.2%'}}")
        print(f"records: {arguments.output}", flush=True)


if __name__ == "__main__":
    train(parse_arguments(), join_ranks())
    dist.destroy_process_group()
