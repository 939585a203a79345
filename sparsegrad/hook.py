"""The communication hook. Only this file knows DDP.

DDP hands over one bucket at a time, but the methods select over the whole model. So each bucket
gets a pending future, and the step runs when the last parameter has arrived. Backward is over by
then: nothing is left to overlap with, and no thread or callback can deadlock.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.amp.grad_scaler import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparsegrad import checks, methods, ops, optim
from sparsegrad.averager import Averager, Gradients
from sparsegrad.exchange import GroupExchange
from sparsegrad.layout import Layout
from sparsegrad.methods import Method
from sparsegrad.ops.interface import GRADIENT_DTYPES
from sparsegrad.residual import Residual
from sparsegrad.settings import Settings
from sparsegrad.stats import Stats

# DDP replaces its buckets after the first backward, or the second with `static_graph`. Holding on
# to them until then would double their memory.
STEPS_BEFORE_BUCKETS_SETTLE = 2


class _Arrival(NamedTuple):
    buffer: Tensor
    parameters: list[Tensor]
    future: Future[Tensor]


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
    ) -> None:
        density = checks.fraction("density", density)
        optimizers = optim.unwrap(optimizer)
        settings = Settings(
            methods.resolve(method), warmup_steps, local_clip, wire_dtype, bool(optimizers)
        )
        if not isinstance(grad_scaler, GradScaler | None):
            raise TypeError(f"grad_scaler must be a GradScaler, got {type(grad_scaler).__name__}")
        ddp = _supported(ddp)
        layers, self._always_dense = _reduced_parameters(ddp)
        parameters = [*layers.values(), *self._always_dense.values()]
        self._device = _only_device(parameters)

        self._averager = Averager(GroupExchange(ddp.process_group, self._device), settings, density)
        self._averager.stats.dense_parameters = tuple(self._always_dense)
        self._residual = Residual(layers, self._device)
        self._scaler = grad_scaler
        self._expected = self._missing = len(parameters)
        self._arrivals: list[_Arrival] = []
        self._settled: tuple[list[int], Layout] | None = None
        self._sparse = False  # whether the last finite step was
        self._used: set[int] | None = None
        if ddp.find_unused_parameters or ddp.static_graph:
            self._used = _track_use(self._residual)
        optim.damp(optimizers, list(layers.values()), lambda: self._sparse)

    @property
    def density(self) -> float:
        """The share of the model's entries in a step. Set it between steps, alike on all ranks."""
        return self._averager.density

    @density.setter
    def density(self, density: float) -> None:
        self._averager.density = checks.fraction("density", density)

    @property
    def stats(self) -> Stats:
        return self._averager.stats

    def residual(self, parameter: Tensor) -> Tensor:
        """A copy of what this rank still owes for a parameter: float32, free of any loss scale."""
        if id(parameter) in self._residual.index:
            return self._residual.of(parameter).clone()
        if any(parameter is dense for dense in self._always_dense.values()):
            return torch.zeros_like(parameter, dtype=torch.float32)
        raise ValueError("this tensor is not a parameter whose gradient the DDP model averages")

    def _receive(self, bucket: GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:  # any others are from a backward that raised
            self._arrivals, self._missing = [], self._expected
        future: Future[Tensor] = Future(
            devices=None if self._device.type == "cpu" else [self._device]
        )
        arrival = _Arrival(bucket.buffer(), bucket.parameters(), future)
        self._arrivals.append(arrival)
        self._missing -= len(arrival.parameters)
        if self._missing == 0:  # `is_last` is never true in the first step of a static graph
            self._finish()
        elif self._missing < 0 or bucket.is_last():
            raise RuntimeError(_CHANGED_PARAMETERS)
        return future

    def _finish(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        joined = torch._C._current_graph_task_id() == -1  # Join calls us outside any backward
        addresses = [0 if a.buffer.is_sparse else a.buffer.data_ptr() for a in arrivals]
        if self._settled is None or self._settled[0] != addresses:
            self._settled = addresses, self._lay_out(arrivals)
        layout = self._settled[1]
        if joined or self.stats.total.steps < STEPS_BEFORE_BUCKETS_SETTLE:
            self._settled = None

        gradients = Gradients(
            layout,
            always_dense=[a.buffer for a in arrivals if not self._has_residual(a)],
            used=self._take_used(),
            loss_scale=self._scaler.get_scale() if self._scaler else 1.0,
            joined=joined,
        )
        self._averager.average(gradients)
        if not self.stats.last.nonfinite_steps:
            self._sparse = not self.stats.last.dense_steps
        for arrival in arrivals:
            arrival.future.set_result(arrival.buffer)

    def _has_residual(self, arrival: _Arrival) -> bool:
        """A bucket has one dtype, and a sparse gradient has a bucket to itself."""
        return id(arrival.parameters[0]) in self._residual.index

    def _lay_out(self, arrivals: list[_Arrival]) -> Layout:
        residual = self._residual
        buckets: list[Tensor] = []
        places: dict[int, tuple[int, int, int, int]] = {}
        for arrival in filter(self._has_residual, arrivals):
            offset = 0
            for parameter in arrival.parameters:
                if (layer := residual.index.get(id(parameter))) is None:
                    raise RuntimeError(_CHANGED_PARAMETERS)
                places[layer] = parameter.numel(), residual.offsets[layer], len(buckets), offset
                offset += parameter.numel()
            buckets.append(arrival.buffer)
        if len(places) != len(residual.layers):
            raise RuntimeError(_CHANGED_PARAMETERS)
        rows = [places[layer] for layer in range(len(places))]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, 4)
        return Layout(ops.for_device(self._device), residual.flat, buckets, table)

    def _take_used(self) -> Tensor | None:
        if self._used is None:
            return None
        flags = torch.zeros(len(self._residual.layers), dtype=torch.bool, device="cpu")
        flags[list(self._used)] = True
        self._used.clear()
        return flags


_CHANGED_PARAMETERS = (
    "sparsegrad: the model's trainable parameters are not those that DDP was built with. "
    "Freeze, unfreeze or replace parameters before wrapping the model in DDP."
)


def _supported(ddp: Any) -> Any:
    ddp = getattr(ddp, "_orig_mod", ddp)  # torch.compile wraps the module that it is given
    if not isinstance(ddp, DistributedDataParallel):
        raise TypeError(
            "sparsegrad needs a model wrapped in torch.nn.parallel.DistributedDataParallel, "
            f"got {type(ddp).__name__}"
        )
    # Each of these can keep a bucket from arriving, and a pending future has no timeout.
    refused = {
        "skip_all_reduce_unused_params=True": ddp.skip_all_reduce_unused_params,
        "the compiler's optimize_ddp='python_reducer'": ddp._use_python_reducer,
        "delay_all_reduce_named_params for every parameter": ddp._delay_all_reduce_all_params,
    }
    for mode, is_on in refused.items():
        if is_on:
            raise ValueError(f"sparsegrad cannot work with {mode}")
    if ddp._comm_hooks:
        raise ValueError(
            "this DDP model already has a communication hook, and it can have only one"
        )
    return ddp


def _reduced_parameters(
    ddp: DistributedDataParallel,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By name: the parameters that get a residual, and those that the kernels do not take."""
    layers: dict[str, Tensor] = {}
    always_dense: dict[str, Tensor] = {}
    seen: set[int] = set()
    for prefix, module in ddp.module.named_modules():
        sparse_gradient = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for short_name, parameter in module.named_parameters(recurse=False):
            name = f"{prefix}.{short_name}"  # as DDP spells it: with a leading dot at the top level
            if not parameter.requires_grad or name in ddp.parameters_to_ignore:
                continue
            if id(parameter) not in seen:  # tied weights count once
                seen.add(id(parameter))
                taken = parameter.dtype in GRADIENT_DTYPES and not sparse_gradient
                (layers if taken else always_dense)[name.removeprefix(".")] = parameter
    return layers, always_dense


def _only_device(parameters: list[Tensor]) -> torch.device:
    devices = {parameter.device for parameter in parameters}
    if len(devices) != 1:
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"sparsegrad needs trainable parameters on one device, found {found}")
    return devices.pop()


def _track_use(residual: Residual) -> set[int]:
    """A set that gains each layer when it gets a gradient. Asking DDP instead would deadlock."""
    used: set[int] = set()

    def note(parameter: Tensor) -> None:
        if parameter.grad is not None:
            used.add(residual.index[id(parameter)])

    for parameter in residual.layers.values():
        parameter.register_post_accumulate_grad_hook(note)
    return used


def hook(state: HookState, bucket: GradBucket) -> Future[Tensor]:
    """For `ddp.register_comm_hook(state, sparsegrad.hook)`."""
    return state._receive(bucket)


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
) -> HookState:
    """Makes `ddp` send only a sparse part of each gradient, and keep the rest for later steps.

    Call it on every rank, with the same arguments.

    Args:
        ddp: The model.
        optimizer: One or a list, so that SGD's momentum can be damped while steps are sparse.
            `None` gives the papers' plain recipe.
        method: "auto", "deft", "exdyna", "spardl", "topk", "cltk", "threshold" or a `Method`.
        density: The share of the model's entries to send in a step, in (0, 1].
        warmup_steps: How many steps to average densely first.
        local_clip: A cap on the norm of each rank's own gradient, before it enters the residual.
        grad_scaler: The script's `GradScaler`, if it has one.
        wire_dtype: `torch.bfloat16` or `torch.float32`. What it rounds off stays owed.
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
    )
    _supported(ddp).register_comm_hook(state, hook)
    return state
