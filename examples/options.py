"""`train.py`'s command line."""

import argparse
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import sparsegrad
from ablations import ABLATIONS
from hooks import BASELINES
from peers import PEERS
from tasks import TASKS

METHODS = ("auto", "sumtopk", "deft", "exdyna", "spardl", "topk", "cltk", "threshold", *ABLATIONS)

# The class that each option belongs to, by the method's name.
WITH_OPTIONS = {"exdyna": sparsegrad.ExDyna, "spardl": sparsegrad.SparDL, **ABLATIONS}
METHOD_OF_OPTION = {
    "blocks": "exdyna",
    "teams": "spardl",
    "demo_topk": "demo",
    "demo_chunk": "demo",
    "inner_steps": "diloco",
    "outer_lr": "diloco",
}
OPTIMIZER_OPTIONS = ("momentum", "nesterov", "betas")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and not negative, got {text}")
    return float(text)


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "train.py", description="Trains a model with sparse or dense gradients, under torchrun."
    )
    add = parser.add_argument
    add("--task", required=True, choices=TASKS)
    add("--preset", default="paper", choices=["paper", "small"], help="default: paper")
    add("--data", required=True, type=Path, help="the folder that holds the unpacked data sets")
    add("--download", action="store_true", help="first fetch the task's data into that folder")
    add("--seed", default=0, type=int)

    add = parser.add_argument_group("how gradients are exchanged").add_argument
    add("--method", default="auto", choices=[*BASELINES, *PEERS, *METHODS])
    add("--density", type=float, help="the share of the gradient to send")
    add("--plain", action="store_true", help="give the hook no optimizer, as in the papers")
    add("--teams", type=count, help="SparDL's")
    add("--blocks", type=count, help="ExDyna's")
    add("--powersgd-rank", default=1, type=count)
    add("--demo-topk", type=count, help="the entries that DeMo sends of a chunk; default: 32")
    add("--demo-chunk", type=count, help="the longest side of its chunks; default: 64")
    add("--inner-steps", type=count, help="DiLoCo's steps between exchanges; default: 50")
    add("--outer-lr", type=amount, help="DiLoCo's; default: 0.7")

    add = parser.add_argument_group("changes to the preset").add_argument
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=count, help="the length of the run; the schedule scales with it")
    length("--steps", type=count, help="the same, in steps")
    add("--batch-size", type=count, help="on each rank")
    add("--lr", type=amount)
    add("--schedule", choices=["stairs", "linear", "onecycle"])
    add("--warmup", type=amount, help="the fraction of the run in which the rate rises")
    add("--momentum", type=amount, help="SGD's")
    add("--nesterov", action=argparse.BooleanOptionalAction)
    add("--betas", type=amount, nargs=2, help="Adam's")
    add("--clip", type=amount, help="on the average's norm, after backward; 0 for none")
    add("--local-clip", type=amount, help="on the norm of each rank's own gradient; 0 for none")

    add = parser.add_argument_group("the run's folder").add_argument
    add("--output", type=Path, help="for settings, metrics and a checkpoint; default: under runs/")
    add("--resume", action="store_true", help="go on from that folder's checkpoint, if it has one")
    add("--max-steps", type=count, help="stop early, leaving the schedule as it is")
    add("--tensorboard", action="store_true", help="write the metrics for TensorBoard too")

    arguments = parser.parse_args(words)
    for option, method in METHOD_OF_OPTION.items():
        if getattr(arguments, option) is not None and not arguments.method.startswith(method):
            parser.error(f"--{option.replace('_', '-')} needs --method {method}")
    if arguments.method == "demo":
        for option in OPTIMIZER_OPTIONS:
            if getattr(arguments, option) is not None:
                parser.error(f"--method demo replaces the optimizer, so it has no --{option}")
    if arguments.schedule == "onecycle" and (arguments.momentum or arguments.betas):
        parser.error("--schedule onecycle sets the momentum itself")
    if arguments.resume and not arguments.output:
        parser.error("--resume needs the run's --output")
    new_folder = f"{arguments.task}-{arguments.method}-{time.strftime('%Y%m%d-%H%M%S')}"
    arguments.output = arguments.output or Path("runs", new_folder)
    return arguments


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: x for name in names if (x := getattr(arguments, name, None)) is not None}


def method_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name.removeprefix("demo_"): x for name, x in given(arguments, METHOD_OF_OPTION).items()}


def method_of(arguments: argparse.Namespace) -> str | sparsegrad.Method:
    if arguments.method not in WITH_OPTIONS:
        return arguments.method
    return WITH_OPTIONS[arguments.method](**method_options(arguments))
