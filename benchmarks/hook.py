"""The time that each hook adds to backward, in passes of `r.add_(g); g.zero_()`:

torchrun --nproc-per-node 2 benchmarks/hook.py
"""

import argparse
import hashlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as powersgd
from torch.nn.parallel import DistributedDataParallel

import sparsegrad
from common import (
    SHAPES,
    GivenGradients,
    GradientSource,
    interleaved,
    print_header,
    print_row,
    seconds,
)

PEERS = ["dense", "fp16", "powersgd"]
WARM_UP = 10  # past DDP's regrouping, and until residuals have built up


class Contender:
    """A DDP model under one hook. Calling it times a backward."""

    def __init__(
        self,
        name: str | sparsegrad.Method,
        density: float,
        model: GivenGradients,
        source: GradientSource,
    ) -> None:
        # PyTorch's PowerSGD hook can hang on Gloo with several buckets.
        cap = 1000 if name == "powersgd" else None
        # The weights are all zeros, and broadcasting them would take long on a slow link.
        self.ddp = DistributedDataParallel(model, bucket_cap_mb=cap, init_sync=False)
        self.source, self.state = source, None
        if name == "no exchange":
            self.ddp.register_comm_hook(None, debugging_hooks.noop_hook)
        elif name == "fp16":
            self.ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif name == "powersgd":
            state = powersgd.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
            self.ddp.register_comm_hook(state, powersgd.powerSGD_hook)
        elif name != "dense":
            self.state = sparsegrad.register(self.ddp, None, method=name, density=density)

    def __call__(self) -> float:
        self.ddp.zero_grad(set_to_none=False)  # fresh memory would add the noise of page faults
        loss = self.ddp(self.source.draw())
        dist.barrier()
        return seconds(loss.backward)

    def check(self) -> None:
        """The ranks have the same gradient, with about as many entries as were selected."""
        if self.state:
            gradient = torch.cat([p.grad.view(-1) for p in self.ddp.parameters()]).float()
            assert 0.9 <= gradient.count_nonzero() / self.state.stats.last.selected <= 1
            digests = [None] * dist.get_world_size()
            dist.all_gather_object(digests, hashlib.sha256(gradient.numpy()).digest())
            assert len(set(digests)) == 1


def one_pass(entries: int, dtype: torch.dtype) -> Callable[[], float]:
    residual, gradient = torch.zeros(entries), torch.zeros(entries, dtype=dtype)

    def trial() -> float:
        dist.barrier()
        return seconds(lambda: (residual.add_(gradient), gradient.zero_()))

    return trial


def compare(model_name: str, arguments: argparse.Namespace) -> None:
    shapes, dtype = SHAPES[model_name](), getattr(torch, arguments.dtype)
    source = GradientSource(shapes, dtype, dist.get_rank())
    entrants = {name: (name, 1.0) for name in ["no exchange", *arguments.peers]}
    entrants |= {f"{m} {d}": (m, d) for m in arguments.method for d in arguments.density}
    contenders = {
        label: Contender(*entrant, GivenGradients(shapes, dtype), source)
        for label, entrant in entrants.items()
    }
    entries = sum(torch.Size(shape).numel() for shape in shapes)
    trials = {"one pass": one_pass(entries, dtype), **contenders}
    interleaved(trials, WARM_UP)
    times = interleaved(trials, arguments.repeats)
    for contender in contenders.values():
        contender.check()

    floor, unit = times.pop("no exchange"), times.pop("one pass")
    if dist.get_rank() == 0:
        print(f"\n{model_name}: {entries:,} entries, one pass takes {1000 * unit:.3g} ms\n")
        print_header("Hook", "Added to backward", "In passes")
        for label, time in times.items():
            print_row(label, f"{1000 * (time - floor):.3g} ms", f"{(time - floor) / unit:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", choices=SHAPES, default=["resnet18"])
    parser.add_argument("--method", nargs="+", default=["deft"])
    parser.add_argument("--density", nargs="+", type=float, default=[0.01, 0.001])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=41)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for model_name in arguments.model:
        compare(model_name, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
