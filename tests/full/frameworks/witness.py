"""What the scripts here share. Each runs its scenarios and saves what it saw, for the tests."""

import io
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

FOLDER = Path(sys.argv[1])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, ACCUMULATED = 4, 2
OPTIONS = {"density": 0.05}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))


def examples():
    inputs = torch.randn(192, 16, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :4].argmax(1))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


class Witness:
    """Makes the optimizer, and notes each gradient that it applies."""

    def __init__(self, model):
        self.model, self.first_weights, self.applied = model, flat(model.parameters()), []

    def sgd(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        optimizer.register_step_post_hook(self._note_gradient)
        return optimizer

    def _note_gradient(self, optimizer, args, kwargs):
        trainable = (p for p in self.model.parameters() if p.requires_grad)
        self.applied.append(flat(p.grad for p in trainable))

    def report(self, state):
        saved = state.state_dict()
        return {
            "first_weights": self.first_weights,
            "sizes": [p.numel() for p in self.model.parameters()],
            "weights": flat(self.model.parameters()),
            "applied": list(self.applied),
            "residual": flat(saved[f"rank{RANK}"]["residual"].values()),
            "steps": saved["steps"],
            "has_waits": bool(torch.load(io.BytesIO(*saved[f"rank{RANK}"]["memory"]))["waits"]),
        }


def run_scenarios(*scenarios):
    seen = {scenario.__name__: scenario() for scenario in scenarios}
    torch.save(seen, FOLDER / f"seen-{RANK}-of-{RANKS}.pt")
