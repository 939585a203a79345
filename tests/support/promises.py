"""Runs of a few steps, and the promises that every one of them must keep."""

import math
from dataclasses import dataclass, field

import torch

from support.ranks import make_rank

# A scalar, an empty tensor, odd lengths, and one layer that is over half of the model.
SHAPES = [(37, 19), (), (5,), (0, 3), (64, 71), (129,), (8, 3, 3, 3), (911,), (33, 20)]


def entries(shapes):
    return sum(math.prod(shape) for shape in shapes)


def noise(shapes, rank, step):
    random = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(entries(shapes), generator=random)


def layered(shapes, rank, step):
    """Scales that differ a hundredfold between layers."""
    scales = [torch.full((math.prod(s),), 10.0 ** -(i % 3)) for i, s in enumerate(shapes)]
    return noise(shapes, rank, step) * torch.cat(scales)


@dataclass
class Trace:
    """One rank's record, with an item for each step."""

    fed: list = field(default_factory=list)
    delivered: list = field(default_factory=list)
    residual: list = field(default_factory=list)
    stats: list = field(default_factory=list)

    def record(self, rank, gradient):
        self.fed.append(gradient)
        self.delivered.append(rank.step(gradient))
        self.residual.append(rank.residual())
        self.stats.append(rank.state.stats.last)


def trace(link, gradients=layered, shapes=SHAPES, steps=5, **options):
    rank, result = make_rank(link, shapes, **options), Trace()
    for step in range(steps):
        result.record(rank, gradients(shapes, rank.rank, step).to(options.get("dtype")))
    return result


def assert_nothing_lost(traces):
    """After every step and in every entry, to float32 rounding."""
    fed = torch.stack([torch.stack(t.fed) for t in traces]).double()
    owed = torch.stack([torch.stack(t.residual) for t in traces]).double()
    delivered = torch.stack(traces[0].delivered).double().cumsum(0)
    error = (fed.cumsum(1) - owed).mean(0) - delivered
    allowed = 1e-6 * fed.abs().mean(0).cumsum(0) + 1e-40
    assert (error.abs() <= allowed).all(), f"lost up to {error.abs().max()}"


def bits(tensors):
    return torch.stack(list(tensors)).view(torch.uint8)


def assert_same_bits(traces):
    for other in traces[1:]:
        assert torch.equal(bits(other.delivered), bits(traces[0].delivered))


def assert_kept(traces):
    assert_nothing_lost(traces)
    assert_same_bits(traces)
    for delivered, stats in zip(traces[0].delivered, traces[0].stats, strict=True):
        assert delivered.count_nonzero() <= stats.selected
