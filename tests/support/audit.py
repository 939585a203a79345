"""Real models under the hook, with a twin outside DDP that tells what each rank fed it."""

import copy

import pytest
import torch
from torch import nn

import sparsegrad
from sparsegrad import SparDL, Threshold
from support.promises import Trace
from support.ranks import wrap

METHODS = {
    "sumtopk": "sumtopk",
    "deft": "deft",
    "exdyna": "exdyna",
    "spardl": "spardl",
    "r-sag": SparDL(2),
    "b-sag": SparDL(2, "bruck"),
    "topk": "topk",
    "cltk": "cltk",
    "threshold": Threshold(0.02),
}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
DENSITY = 0.05


def mlp():
    return nn.Sequential(
        nn.Linear(12, 40), nn.Tanh(), nn.Linear(40, 30), nn.Tanh(), nn.Linear(30, 12)
    )


def batch(rank, step, shape=(8, 12)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * step + rank))


def loss_of(model, inputs):
    return (model(inputs) - 1).square().mean()


def vector(tensors):
    """In float64, with a complex entry as two."""
    dense = (
        t.detach().to_dense().to(torch.complex128 if t.is_complex() else torch.float64)
        for t in tensors
    )
    return torch.cat([(torch.view_as_real(t) if t.is_complex() else t).reshape(-1) for t in dense])


def gradients(parameters):
    return vector(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)


class Audit:
    def __init__(self, group, model, method, optimizer=None, ddp_options=None, **options):
        self.rank, self.model, self.twin = group.rank(), model, copy.deepcopy(model)
        self.ddp = wrap(model, group, **ddp_options or {})
        options.setdefault("density", DENSITY)
        self.state = sparsegrad.register(self.ddp, optimizer, method=method, **options)
        ignored = self.ddp.parameters_to_ignore
        self._names = [
            n for n, p in model.named_parameters() if p.requires_grad and n not in ignored
        ]
        self.trace = Trace()

    def parameters(self, model=None):
        return [(model or self.model).get_parameter(name) for name in self._names]

    def owed(self):
        return vector(
            self.state.residual(p).to(torch.result_type(p, torch.ones(1)))
            for p in self.parameters()
        )

    def own_gradient(self, backward):
        self.twin.load_state_dict(self.model.state_dict())
        self.twin.zero_grad()
        backward(self.twin)
        return gradients(self.parameters(self.twin))

    def record(self, fed):
        self.trace.fed.append(fed)
        self.trace.delivered.append(gradients(self.parameters()))
        self.trace.residual.append(self.owed())
        self.trace.stats.append(self.state.stats.last)

    def step(self, backward, model=None):
        """`backward(model)` runs on the twin, then under DDP."""
        fed = self.own_gradient(backward)
        backward(self.ddp if model is None else model)
        self.record(fed)
