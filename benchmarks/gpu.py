"""The hook and top-k on one GPU, for BERT-base's 109 M entries: python benchmarks/gpu.py

It has one NCCL rank, which selects from the whole model and sends nothing.
"""

import argparse
import functools

import torch
import torch.distributed as dist

from common import interleaved, milliseconds, print_header, print_row, seconds
from contenders import FLOOR, Contender, on_backend, one_pass
from sparsegrad import ops
from workloads import GivenGradients, entries_of, heavy_tailed, shapes_of

WARM_UP, REPEATS = 4, 11


def compare_hooks(name: str, density: float, device: torch.device, kernels: ops.Ops) -> None:
    model = GivenGradients(shapes_of(name)).to(device)
    source = heavy_tailed(shapes_of(name), 0, device=device)
    entrants = {
        FLOOR: (FLOOR, kernels),
        "auto, kernels": ("auto", kernels),
        "auto, plain PyTorch": ("auto", ops.pytorch),
        "DEFT, kernels": ("deft", kernels),
        "DEFT, plain PyTorch": ("deft", ops.pytorch),
        "PowerSGD, rank 1": ("powersgd", kernels),
    }
    trials = {"pass": one_pass(entries_of(name), device=device)}
    for label, (method, backend) in entrants.items():
        contender = Contender(model, method, density)
        trial = functools.partial(contender.time_backward, source)
        trials[label] = functools.partial(on_backend, backend, trial)
        interleaved({label: trials[label]}, WARM_UP)
        contender.check()
    unit, floor, *times = interleaved(trials, REPEATS).values()
    print_row(density, "One pass", milliseconds(unit), "1.00")
    print_row(density, "Backward with no exchange", milliseconds(floor), "")
    for label, time in zip(list(entrants)[1:], times, strict=True):
        print_row(density, label, milliseconds(time - floor), f"{(time - floor) / unit:.2f}")


def compare_topk(name: str, density: float, device: torch.device, kernels: ops.Ops) -> None:
    values = torch.randn(entries_of(name), device=device)
    k = round(density * len(values))
    actions = {
        "top-k, kernels": lambda: kernels.topk(values, k),
        "torch.topk": lambda: values.abs().topk(k, sorted=False).indices,
    }
    assert torch.equal(*(values[action()].abs().sort().values for action in actions.values()))
    trials = {label: functools.partial(seconds, action) for label, action in actions.items()}
    for label, time in interleaved(trials, REPEATS).items():
        print_row(density, label, milliseconds(time), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert-base")
    parser.add_argument("--cpu", action="store_true", help="the same rows for the C core")
    arguments = parser.parse_args()
    if not (arguments.cpu or torch.cuda.is_available()):
        print("No GPU, so no GPU rows.")
        return
    device, kernels, backend = torch.device("cuda", 0), ops.cuda, "cpu:gloo,cuda:nccl"
    if arguments.cpu:
        device, kernels, backend = torch.device("cpu"), ops.cpu, "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if not arguments.cpu:
        print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}\n")
    print_header("Density", "What", "Time, or time added to backward", "In passes")
    for density in (0.01, 0.001):
        compare_hooks(arguments.model, density, device, kernels)
        compare_topk(arguments.model, density, device, kernels)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
