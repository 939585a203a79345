"""What a training script calls: `register`, and the state that it returns."""

import math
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

from sparsegrad import checkpoint, checks, methods, optim
from sparsegrad.averager import Averager, Gradients
from sparsegrad.buckets import Collector, supported
from sparsegrad.exchange import GroupExchange
from sparsegrad.guards import LoopGuard
from sparsegrad.methods import Method
from sparsegrad.settings import Settings
from sparsegrad.stats import Stats


class HookState:
    """One rank's state for `hook`. `register` describes the arguments."""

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
        wire_dtype: torch.dtype = torch.bfloat16,
        allow_cleared_gradients: bool = False,
    ) -> None:
        density = checks.fraction("density", density)
        passed = optim.parameters_of(optimizer)
        method = methods.resolve(method, for_sgd=optim.is_all_sgd(optimizer))
        settings = Settings(method, warmup_steps, local_clip, wire_dtype, bool(passed))
        ddp = supported(ddp)
        settings.method.check(ddp.process_group.size())

        self._collector = Collector(ddp)
        self._residual = self._collector.residual
        self._exchange = GroupExchange(ddp.process_group, self._collector.device)
        self._averager = Averager(self._exchange, settings, density)
        self._averager.stats.dense_parameters = tuple(self._collector.always_dense)
        layers = list(self._residual.layers.values())
        self._guard = LoopGuard([] if allow_cleared_gradients else layers)
        self.grad_scaler = grad_scaler
        self._follower = optim.Follower(self._residual, passed, self._guard)
        ddp.register_forward_pre_hook(self._guard)

    @property
    def density(self) -> float:
        """The share of the model's entries in a step. Set it between steps, alike on all ranks."""
        return self._averager.density

    @density.setter
    def density(self, density: float) -> None:
        self._averager.density = checks.fraction("density", density)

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
        """A copy of what this rank still owes for a parameter: float32, free of any loss scale."""
        if id(parameter) in self._residual.index:
            return self._residual.of(parameter).clone()
        if any(parameter is dense for dense in self._collector.always_dense.values()):
            return torch.zeros_like(parameter, dtype=torch.float32)
        raise ValueError("this tensor is not a parameter whose gradient the DDP model averages")

    def residual_norm(self) -> float:
        """The L2 norm of all that this rank still owes. It reads the residual once."""
        parts = self._residual.flat.split(2**30)  # a GPU's dot product takes under 2^31 entries
        return math.sqrt(sum(float(part.dot(part)) for part in parts))

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, which resumes bit for bit. It does not communicate."""
        return self._pack(self._exchange.rank, self._residual.flat, self._averager.memory)

    def full_state_dict(self, timeout: float = 30) -> dict[str, Any]:
        """One state for all ranks, which resumes at any world size and keeps all that is owed.

        Every rank must call it. It raises if any comes over `timeout` seconds after rank 0.
        """
        if not self._exchange.everyone_came(f"full state {self._averager.steps}", timeout):
            raise RuntimeError(
                "sparsegrad: full_state_dict() must be called on every rank, even if only one "
                "saves the result. Rank 0 gave up waiting for the others; if they are only slow, "
                "pass a longer timeout."
            )
        mean = self._residual.flat / self._exchange.ranks
        self._exchange.all_reduce([mean])
        return self._pack(None, mean, memory={})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` or `full_state_dict` gave. Call it on every rank.

        A state that does not fit raises ValueError and changes nothing.
        """
        saved, averager = checkpoint.unpack(state, self._residual.layers), self._averager
        for name, owed in self._residual.by_name(self._residual.flat).items():
            owed.copy_(saved.residual[name].detach())
        ours = self._exchange.rank, self._exchange.ranks, averager.settings.method.describe()
        is_ours = (saved.rank, saved.ranks, saved.method) == ours
        self._restart(saved.steps, saved.memory if is_ours else {}, saved.waits)
        self.density = saved.density

    def reset(self) -> None:
        """Drops all that is owed and goes back to step 0, as for new weights. On every rank."""
        self._residual.flat.zero_()
        self._restart(steps=0, memory={}, waits={})

    def _restart(self, steps: int, memory: dict[str, Any], waits: Mapping[str, Tensor]) -> None:
        averager = self._averager
        averager.steps, averager.memory, averager.forgot = steps, memory, not memory
        self._follower.forget_delivery()
        self._follower.waits.load(waits)
        self._guard.forget()

    def _pack(self, rank: int | None, residual: Tensor, memory: dict[str, Any]) -> dict[str, Any]:
        saved = checkpoint.Saved(
            rank=rank,
            ranks=self._exchange.ranks,
            method=self._averager.settings.method.describe(),
            steps=self._averager.steps,
            density=self.density,
            residual=self._residual.by_name(residual),
            memory=memory,
            waits=self._follower.waits.by_name(),
        )
        return checkpoint.pack(saved)

    # DDP lists its hook's state among its attributes, so copying or pickling the model comes here.

    def __deepcopy__(self, memo: dict[int, Any]) -> HookState:
        return self  # the copy of the model has no hook, and needs no residual

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (self.state_dict(),)

    def _average(self, gradients: Gradients) -> None:
        self._follower.start()
        self._follower.forget_delivery()
        scale = self._guard.loss_scale()
        used, delivered = self._averager.average(gradients._replace(loss_scale=scale))
        if self.stats.last.nonfinite_steps:
            self._guard.note_nonfinite_step()
            return
        sparse = not self.stats.last.dense_steps
        if delivered is None:
            self._follower.waits.clear()
        else:
            self._follower.note_delivery(delivered, self.density, gradients.joined)
        if sparse and not gradients.joined:
            self._guard.note_sparse_step(compress(self._residual.index, used), scale)


def hook(state: HookState, bucket: GradBucket) -> Future[Tensor]:
    """For `ddp.register_comm_hook(state, sparsegrad.hook)`."""
    return state._collector.receive(bucket, state._average)


def register(
    ddp: DistributedDataParallel,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    *,
    method: str | Method = "auto",
    density: float = 0.01,
    warmup_steps: int = 0,
    local_clip: float | None = None,
    grad_scaler: GradScaler | None = None,
    wire_dtype: torch.dtype = torch.bfloat16,
    allow_cleared_gradients: bool = False,
) -> HookState:
    """Makes `ddp` send only a sparse part of each gradient, and keep the rest for later steps.

    Call it on every rank, with the same arguments.

    Args:
        ddp: The model.
        optimizer: One or a list, so that late entries can catch up with SGD's or Adam's momentum.
            `None` gives the papers' plain recipe.
        method: "auto", "deft", "exdyna", "spardl", "topk", "cltk", "threshold" or a `Method`.
            "auto" is DEFT, with quotas by the squared norms if every optimizer is an SGD.
        density: The share of the model's entries to send in a step, in (0, 1].
        warmup_steps: How many steps to average densely first.
        local_clip: A cap on the norm of each rank's own gradient, before it enters the residual.
        grad_scaler: The script's `GradScaler`, if it has one.
        wire_dtype: `torch.bfloat16` or `torch.float32`. What it rounds off stays owed.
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
