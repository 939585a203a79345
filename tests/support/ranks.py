"""One rank that is fed chosen gradients: under real DDP on a process, or in an Averager."""

import math

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsegrad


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


class AveragerRank:
    def __init__(self, link, shapes, dtype=torch.float32, device="cpu", **options):
        tensors = {str(i): torch.empty(s, dtype=dtype, device=device) for i, s in enumerate(shapes)}
        self.state = sparsegrad.Averager(tensors, group=link, **options)
        self.rank, self._shapes, self._dtype = self.state.exchange.rank, shapes, dtype

    def step(self, gradient):
        gradient = gradient.to(self._dtype, copy=True)
        parts = gradient.split([math.prod(shape) for shape in self._shapes])
        self.state.average([part.view(s) for part, s in zip(parts, self._shapes, strict=True)])
        return gradient

    def residual(self):
        return flat(self.state.residual(str(i)) for i in range(len(self._shapes)))


def make_rank(link, shapes, **options):
    """`link` is what a test's function is given: a process group or an exchange."""
    kind = ProcessRank if isinstance(link, torch.distributed.ProcessGroup) else AveragerRank
    return kind(link, shapes, **options)
