"""A DDP model under one of our methods or one of PyTorch's hooks, with a check of its results."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as powersgd
from torch.nn.parallel import DistributedDataParallel
from torch.types import Device

import sparsegrad
from common import seconds, start_together
from sparsegrad import ops
from sparsegrad.comm import gloo
from workloads import Source

FLOOR = "no exchange"
PEERS = {"dense": "Dense DDP", "fp16": "fp16 hook", "powersgd": "PowerSGD, rank 1"}


@contextlib.contextmanager
def on_own_core() -> Iterator[None]:
    """As if on a machine of its own: Linux likes to wake a rank on the core of its busy peer.

    PyTorch's hooks also get the protection from Gloo's spinning that ours gives itself.
    """
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(
            int(thread), [cores[dist.get_rank() * len(cores) // dist.get_world_size()]]
        )
    with gloo.not_preempting(gloo.socket_threads()):
        yield


def on_backend(backend: ops.Ops, trial: Callable[[], float]) -> float:
    with mock.patch.object(ops, "for_device", return_value=backend):
        return trial()


class Contender:
    def __init__(
        self,
        model: nn.Module,
        method: str | sparsegrad.Method,
        density: float = 0.01,
        optimizer: Any = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.ddp = DistributedDataParallel(
            model,
            process_group=group,
            bucket_cap_mb=1000 if method == "powersgd" else None,  # or its hook can hang on Gloo
            init_sync=False,  # the ranks' weights start alike, and a slow link would take long
        )
        self.method, self.state = method, None
        if method == FLOOR:
            self.ddp.register_comm_hook(None, debugging_hooks.noop_hook)
        elif method == "fp16":
            self.ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif method == "powersgd":
            state = powersgd.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
            self.ddp.register_comm_hook(state, powersgd.powerSGD_hook)
        elif method != "dense":
            self.state = sparsegrad.register(self.ddp, optimizer, method=method, density=density)

    def time_backward(self, source: Source) -> float:
        self.ddp.zero_grad(set_to_none=False)  # fresh memory would add the noise of page faults
        loss = self.ddp(source())
        start_together(self.ddp.process_group)
        return seconds(loss.backward)

    def check(self) -> None:
        """The ranks hold one gradient. Ours has as many entries as were selected, or fewer."""
        if self.method == FLOOR:
            return
        gradients: list[Tensor] = [p.grad.contiguous() for p in self.ddp.parameters()]
        if self.state:
            nonzero = sum(int(gradient.count_nonzero()) for gradient in gradients)
            selected = self.state.stats.last.selected
            assert min(1, selected) <= nonzero <= selected
        digest = 0
        for gradient in gradients:
            digest = zlib.crc32(gradient.view(torch.uint8).cpu().numpy(), digest)
        digests = [None] * self.ddp.process_group.size()
        dist.all_gather_object(digests, digest, self.ddp.process_group)
        assert len(set(digests)) == 1


def one_pass(
    entries: int, dtype: torch.dtype = torch.float32, device: Device = "cpu"
) -> Callable[[], float]:
    """The unit of cost, on all ranks at once."""
    residual = torch.zeros(entries, device=device)
    gradient = torch.zeros_like(residual, dtype=dtype)

    def trial() -> float:
        start_together()
        return seconds(lambda: (residual.add_(gradient), gradient.zero_()))

    return trial
