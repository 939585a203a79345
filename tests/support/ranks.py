"""One rank that is fed chosen gradients: under real DDP on a process, or bare on a thread."""

import itertools
import math

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsegrad
from sparsegrad import methods, ops
from sparsegrad.averager import Averager, Gradients
from sparsegrad.layout import Layout
from sparsegrad.settings import Settings


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class Weights(nn.Module):
    """Its gradient is its input."""

    def __init__(self, shapes, dtype=torch.float32, start=0):
        super().__init__()
        self.weights = nn.ParameterList(torch.full(shape, start, dtype=dtype) for shape in shapes)

    def forward(self, gradient):
        parts = gradient.split([weight.numel() for weight in self.weights])
        # Last to first, so that DDP's regrouping reverses the order that it began with.
        pairs = reversed(list(zip(self.weights, parts, strict=True)))
        return sum((weight * part.view(weight.shape)).sum() for weight, part in pairs)


def wrap(module, group, bucket_cap_mb=0.002, **options):
    """With buckets so small that a test's model has several."""
    return DistributedDataParallel(
        module, process_group=group, bucket_cap_mb=bucket_cap_mb, **options
    )


class ProcessRank:
    def __init__(self, group, shapes, dtype=torch.float32, device="cpu", **options):
        self.rank, self._device = group.rank(), device
        self.ddp = wrap(Weights(shapes, dtype).to(device), group)
        self.state = sparsegrad.register(self.ddp, None, **options)

    def step(self, gradient):
        self.ddp.zero_grad()
        self.ddp(gradient.to(self._device)).backward()
        return flat(p.grad for p in self.ddp.parameters()).cpu()

    def residual(self):
        return flat(map(self.state.residual, self.ddp.parameters())).cpu()


class ThreadRank:
    def __init__(
        self,
        exchange,
        shapes,
        dtype=torch.float32,
        method="auto",
        density=0.01,
        backend=None,
        device=ops.cpu.CPU,
        **options,
    ):
        self.rank = exchange.rank
        self.state = Averager(exchange, Settings(methods.resolve(method), **options), density)
        sizes = [math.prod(shape) for shape in shapes]
        offsets = itertools.accumulate(sizes, initial=0)
        places = torch.tensor([(n, at, 0, at) for n, at in zip(sizes, offsets, strict=False)])
        bucket = torch.zeros(sum(sizes), dtype=dtype, device=device)
        residual = torch.zeros(sum(sizes), device=device)
        self._layout = Layout(backend or ops.for_device(device), residual, [bucket], places)

    def step(self, gradient):
        self._layout.buckets[0].copy_(gradient)
        self.state.average(Gradients(self._layout))
        return self._layout.buckets[0].clone()

    def residual(self):
        return self._layout.residual.clone()


def make_rank(link, shapes, **options):
    """`link` is what a test's function is given: a process group or an exchange."""
    kind = ProcessRank if isinstance(link, torch.distributed.ProcessGroup) else ThreadRank
    return kind(link, shapes, **options)
