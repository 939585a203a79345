"""DeMo and DiLoCo, which save bytes without DDP: each rank keeps its own gradient."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.optim import SGD, Optimizer
lazy from pytorch_optimizer import DeMo

from hooks import Hook, clock

PEERS = ("demo", "diloco")
VALUE_BITS = 16


class Peer(Hook):
    """Backward sends nothing. The optimizer's state differs between ranks, so each saves it."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, local_clip: float | None) -> None:
        self.ddp, self._optimizer, self._local_clip = model, optimizer, local_clip
        self._weights = [parameter.detach() for parameter in model.parameters()]
        self._entries = sum(weight.numel() for weight in self._weights)
        for weight in self._weights:
            dist.broadcast(weight, src=0)

    def last_step(self) -> dict[str, Any]:
        return {"density": 0.0, "bytes": 0, "selection_seconds": 0.0, "exchange_seconds": 0.0}

    def update(self, optimizer: Optimizer, step: int) -> dict[str, Any]:
        if self._local_clip:
            clip_grad_norm_(self.ddp.parameters(), self._local_clip)
        return super().update(optimizer, step)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(saved["optimizer"])


def demo_in_place_of(optimizer: Optimizer, topk: int = 32, chunk: int = 64) -> Optimizer:
    """DeMo with that optimizer's rates and weight decay, which it always decouples."""
    kept = ("params", "lr", "weight_decay")
    groups = [{name: group[name] for name in kept} for group in optimizer.param_groups]
    if any(parameter.dim() > 2 for group in groups for parameter in group["params"]):
        raise ValueError("DeMo transforms only vectors and matrices, so it cannot train a CNN")
    try:
        return DeMo(groups, compression_top_k=topk, compression_chunk=chunk)
    except ImportError as error:
        raise ValueError("--method demo needs: pip install pytorch-optimizer einops") from error


class DeMoHook(Peer):
    """The optimizer all-gathers by itself, and its whole step counts as exchange time.

    It sends 64-bit indices and 32-bit values. This counts what they would take if packed.
    """

    def __init__(self, model: nn.Module, optimizer: Any, local_clip: float | None) -> None:
        super().__init__(model, optimizer, local_clip)
        entries = bits = 0
        for weight in self._weights:
            chunk = math.prod(optimizer.transform.shape_dict[side] for side in weight.shape)
            chosen = weight.numel() // chunk * min(optimizer.compression_top_k, chunk)
            entries += chosen
            bits += chosen * ((chunk - 1).bit_length() + VALUE_BITS)
        sent = math.ceil(bits / 8) * (dist.get_world_size() - 1)
        self._traffic = {"density": entries / self._entries, "bytes": sent}

    def update(self, optimizer: Optimizer, step: int) -> dict[str, Any]:
        started = clock()
        super().update(optimizer, step)
        return {**self._traffic, "exchange_seconds": clock() - started}

    def residual_norm(self) -> float:
        return float(get_total_norm([state["delta"] for state in self._optimizer.state.values()]))


class DiLoCoHook(Peer):
    """Rounds of local steps. The mean change of the weights is an outer optimizer's gradient."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        local_clip: float | None,
        steps: int,
        inner_steps: int = 50,
        outer_lr: float = 0.7,
    ) -> None:
        super().__init__(model, optimizer, local_clip)
        self._steps, self._inner_steps = steps, inner_steps
        self._agreed = self._flat_weights()  # the same on all ranks
        self._outer = SGD([self._agreed], lr=outer_lr, momentum=0.9, nesterov=True)

    def _flat_weights(self) -> Tensor:
        return torch.cat([weight.flatten() for weight in self._weights])

    def _set_weights(self, flat: Tensor) -> None:
        parts = flat.split([weight.numel() for weight in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.copy_(part.view(weight.shape))

    def update(self, optimizer: Optimizer, step: int) -> dict[str, Any]:
        super().update(optimizer, step)
        if step % self._inner_steps and step < self._steps:  # the last round may be short
            return {}
        started, ranks = clock(), dist.get_world_size()
        change = (self._agreed - self._flat_weights()).bfloat16()
        dist.all_reduce(change)
        self._agreed.grad = change.float() / ranks
        self._outer.step()
        self._set_weights(self._agreed)
        sent = 2 * change.nbytes * (ranks - 1) // ranks
        return {"density": 1.0, "bytes": sent, "exchange_seconds": clock() - started}

    @contextmanager
    def agreed_weights(self) -> Iterator[None]:
        """Those of the last whole round: ending a round early for a test would change the run."""
        own = self._flat_weights()
        self._set_weights(self._agreed)
        yield
        self._set_weights(own)

    def residual_norm(self) -> float:
        return float((self._agreed - self._flat_weights()).norm())

    def state_dict(self) -> dict[str, Any]:
        own = {"weights": self._flat_weights(), "outer": self._outer.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._outer.load_state_dict(saved["outer"])
        self._agreed.copy_(self._flat_weights())  # the checkpoint's model, which is loaded first
        self._set_weights(saved["weights"])
