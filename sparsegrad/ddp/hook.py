"""What a training script calls: `register`, and the state that it returns."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparsegrad import methods
from sparsegrad.core.averager import Averager
from sparsegrad.core.stats import Stats
from sparsegrad.core.stepper import Gradients
from sparsegrad.ddp.buckets import Collector, supported
from sparsegrad.methods import Method
from sparsegrad.optimizers.follower import Follower
from sparsegrad.optimizers.groups import is_all_sgd, parameters_of
from sparsegrad.optimizers.guards import LoopGuard


class HookState:
    """One rank's state for `hook`, which feeds an `Averager`. `register` has the arguments."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        method: str | Method = "auto",
        density: float = 0.01,
        warmup_steps: int = 0,
        local_clip: float | None = None,
        grad_scaler: GradScaler | None = None,
        wire_dtype: torch.dtype | None = None,
        allow_cleared_gradients: bool = False,
    ) -> None:
        passed = parameters_of(optimizer)
        ddp = supported(ddp)
        self._collector = collector = Collector(ddp)
        named = collector.layers | collector.always_dense
        self._averager = Averager(
            named,
            group=ddp.process_group,
            method=methods.resolve(method, for_sgd=is_all_sgd(optimizer)),
            density=density,
            warmup_steps=warmup_steps,
            local_clip=local_clip,
            wire_dtype=wire_dtype,
            always_dense=collector.always_dense,
            context=f"optimizer={'given' if passed else None}",
        )
        self._name_of = {id(parameter): name for name, parameter in named.items()}
        self._has_optimizer = bool(passed)
        layers = list(collector.layers.values())
        self._guard = LoopGuard([] if allow_cleared_gradients else layers)
        self.grad_scaler = grad_scaler
        self._follower = Follower(self._averager, layers, passed, self._guard)
        ddp.register_forward_pre_hook(self._guard)

    @property
    def density(self) -> float:
        """The share of the model's entries in a step. Set it between steps, alike on all ranks."""
        return self._averager.density

    @density.setter
    def density(self, density: float) -> None:
        self._averager.density = density

    @property
    def grad_scaler(self) -> GradScaler | None:
        """The script's scaler. Set it between steps if the script makes a new one."""
        return self._guard.scaler

    @grad_scaler.setter
    def grad_scaler(self, scaler: GradScaler | None) -> None:
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"grad_scaler must be a GradScaler, got {type(scaler).__name__}")
        self._guard.scaler = scaler

    @property
    def stats(self) -> Stats:
        return self._averager.stats

    def residual(self, parameter: Tensor) -> Tensor:
        """A copy of this rank's residual for a parameter: float32, free of any loss scale."""
        if id(parameter) not in self._name_of:
            raise ValueError("this tensor is not a parameter whose gradient the DDP model averages")
        return self._averager.residual(self._name_of[id(parameter)])

    def residual_norm(self) -> float:
        """As `Averager.residual_norm`."""
        return self._averager.residual_norm()

    def state_dict(self) -> dict[str, Any]:
        """As `Averager.state_dict`: this rank's own state, with no communication."""
        return self._averager.state_dict()

    def full_state_dict(self, timeout: float = 30) -> dict[str, Any]:
        """As `Averager.full_state_dict`: one state for all ranks, which all must ask for."""
        return self._averager.full_state_dict(timeout)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Averager.load_state_dict`. Call it on every rank."""
        self._averager.load_state_dict(state)
        self._forget_last_step()

    def reset(self) -> None:
        """As `Averager.reset`. Call it on every rank."""
        self._averager.reset()
        self._forget_last_step()

    def receive(self, bucket: GradBucket) -> Future[Tensor]:
        """What `hook` does."""
        return self._collector.receive(bucket, self._average)

    def _forget_last_step(self) -> None:
        self._follower.forget_delivery()
        self._guard.forget()

    # DDP lists its hook's state among its attributes, so copying or pickling the model comes here.

    def __deepcopy__(self, memo: dict[int, Any]) -> HookState:
        return self  # the copy of the model has no hook, and needs no residual

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (self.state_dict(),)

    def _average(self, gradients: Gradients) -> None:
        self._follower.start()
        self._follower.forget_delivery()
        scale = self._guard.loss_scale()
        outcome = self._averager.average_buckets(gradients._replace(loss_scale=scale))
        if self.stats.last.nonfinite_steps:
            self._guard.note_nonfinite_step()
            return
        if outcome.positions is None or not self._has_optimizer:
            self._averager.delays.clear()
        else:
            delivered = outcome.layout.sorted_offsets(outcome.positions)
            self._follower.note_delivery(delivered, self.density, gradients.joined)
        if outcome.positions is not None:
            self._guard.mark(gradients.buckets, gradients.layout)
            if not gradients.joined:
                used = compress(self._collector.layers.values(), outcome.used)
                self._guard.note_sparse_step(map(id, used), scale)


def hook(state: HookState, bucket: GradBucket) -> Future[Tensor]:
    """For `ddp.register_comm_hook(state, sparsegrad.hook)`."""
    return state.receive(bucket)


def register(
    ddp: DistributedDataParallel,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    *,
    method: str | Method = "auto",
    density: float = 0.01,
    warmup_steps: int = 0,
    local_clip: float | None = None,
    grad_scaler: GradScaler | None = None,
    wire_dtype: torch.dtype | None = None,
    allow_cleared_gradients: bool = False,
) -> HookState:
    """Makes `ddp` send only a sparse part of each gradient, and keep the rest for later steps.

    Call it on every rank, with the same arguments.

    Args:
        ddp: The model.
        optimizer: One or a list, so that delayed entries catch up with SGD's or Adam's momentum.
            `None` gives the papers' recipe, which is error feedback alone.
        method: "auto", "sumtopk", "deft", "exdyna", "spardl", "topk", "cltk", "threshold" or a
            `Method`. "auto" is SumTopK, with squared quotas if every optimizer is an SGD.
        density: The share of the model's entries to send in a step, in (0, 1].
        warmup_steps: How many steps to average densely first.
        local_clip: A cap on the norm of each rank's own gradient, before it enters the residual.
        grad_scaler: The script's `GradScaler`, if it has one.
        wire_dtype: `torch.bfloat16` or `torch.float32`, or `None` to leave it to the method. What
            is rounded off stays in the residual.
        allow_cleared_gradients: Do not stop a script that clears gradients without an optimizer
            step. Most of such a backward stays in the residual, and is delivered later.
    """
    state = HookState(
        ddp,
        optimizer,
        method=method,
        density=density,
        warmup_steps=warmup_steps,
        local_clip=local_clip,
        grad_scaler=grad_scaler,
        wire_dtype=wire_dtype,
        allow_cleared_gradients=allow_cleared_gradients,
    )
    supported(ddp).register_comm_hook(state, hook)
    return state
