"""From DDP's buckets to whole steps. Only this file knows how DDP works inside.

DDP hands over one bucket at a time, but the methods select over the whole model. So each bucket
gets a pending future, and the step runs when the last parameter has arrived. The model's backward
is over by then, so the step can be synchronous, with no threads or callbacks.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from sparsegrad.core.stepper import Gradients
from sparsegrad.core.tensors import only_device
from sparsegrad.ops.interface import GRADIENT_DTYPES
from sparsegrad.ops.layout import Layout


class _Arrival(NamedTuple):
    buffer: Tensor
    parameters: list[Tensor]
    future: Future[Tensor]
    stream: torch.Stream | None  # that filled it, on a GPU


class Collector:
    """Gathers the buckets of each backward."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.layers, self.always_dense = _reduced_parameters(ddp)
        self.parameters = [*self.layers.values(), *self.always_dense.values()]
        self.device = only_device(self.parameters)
        self._layer_of = {id(layer): i for i, layer in enumerate(self.layers.values())}
        self._arrivals: list[_Arrival] = []
        self._missing = len(self.parameters)
        self._last_layout: tuple[list[list[int]], Layout] | None = None
        self._used: set[int] | None = None  # indices into `parameters`
        if ddp.find_unused_parameters or ddp.static_graph:
            self._used = self._track_use(ddp)
        self._used_by_ddp: Tensor | None = None
        if ddp.find_unused_parameters:
            self._used_by_ddp = ddp.reducer._get_local_used_map()

    def receive(self, bucket: GradBucket, average: Callable[[Gradients], None]) -> Future[Tensor]:
        if bucket.index() == 0:  # any others are from a backward that raised
            self._arrivals, self._missing = [], len(self.parameters)
        stream = (
            None if self.device.type == "cpu" else torch.accelerator.current_stream(self.device)
        )
        # A future that knows its device makes DDP's stream wait for ours.
        future: Future[Tensor] = Future(devices=None if stream is None else [self.device])
        arrival = _Arrival(bucket.buffer(), bucket.parameters(), future, stream)
        self._arrivals.append(arrival)
        self._missing -= len(arrival.parameters)
        if self._missing == 0:  # `is_last` is never true in the first step of a static graph
            arrivals, self._arrivals = self._arrivals, []
            _wait_for_other_streams(arrivals)
            gradients = self._gradients(arrivals)
            average(gradients)
            if gradients.joined:
                self._report_no_use()
            for arrival in arrivals:
                arrival.future.set_result(arrival.buffer)
        elif self._missing < 0 or bucket.is_last():
            raise RuntimeError(_CHANGED_PARAMETERS)
        return future

    def _gradients(self, arrivals: list[_Arrival]) -> Gradients:
        joined = torch._C._current_graph_task_id() == -1  # Join calls us outside any backward
        taken = list(filter(self._has_residual, arrivals))
        # DDP regroups its buckets after the first backward, or the second with `static_graph`.
        grouping = [list(map(id, arrival.parameters)) for arrival in taken]
        if self._last_layout is None or self._last_layout[0] != grouping:
            self._last_layout = grouping, self._lay_out(grouping)
        dense = [arrival for arrival in arrivals if not self._has_residual(arrival)]
        return Gradients(
            layout=self._last_layout[1],
            buckets=[arrival.buffer for arrival in taken],
            dense_buckets=[arrival.buffer for arrival in dense],
            dense_layers=self._dense_layers(dense),
            used=self._take_used(),
            joined=joined,
        )

    def _dense_layers(self, arrivals: list[_Arrival]) -> list[Tensor]:
        views: dict[int, Tensor] = {}
        for buffer, parameters, *_ in arrivals:
            # Counted in bytes, because DDP may hand over complex numbers as pairs of reals.
            sizes = [p.nbytes // buffer.element_size() for p in parameters]
            parts = [buffer] if buffer.is_sparse else buffer.view(-1).split(sizes)
            views.update(zip(map(id, parameters), parts, strict=True))
        if views.keys() != set(map(id, self.always_dense.values())):
            raise RuntimeError(_CHANGED_PARAMETERS)
        return [views[id(parameter)] for parameter in self.always_dense.values()]

    def _has_residual(self, arrival: _Arrival) -> bool:
        """A bucket has one dtype, and a sparse gradient has a bucket to itself."""
        return id(arrival.parameters[0]) in self._layer_of

    def _lay_out(self, grouping: list[list[int]]) -> Layout:
        if sorted(itertools.chain(*grouping)) != sorted(self._layer_of):
            raise RuntimeError(_CHANGED_PARAMETERS)
        sizes = [layer.numel() for layer in self.layers.values()]
        offsets = list(itertools.accumulate(sizes, initial=0))
        places = {}
        for bucket, members in enumerate(grouping):
            at = 0
            for layer in map(self._layer_of.__getitem__, members):
                places[layer] = sizes[layer], offsets[layer], bucket, at
                at += sizes[layer]
        rows = [places[layer] for layer in range(len(sizes))]
        return Layout(torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, 4), self.device)

    def _track_use(self, ddp: DistributedDataParallel) -> set[int]:
        """A set that gains each parameter when it gets a gradient. Asking DDP would deadlock."""
        used: set[int] = set()

        def note(index: int, parameter: Tensor) -> None:
            if parameter.grad is not None:
                used.add(index)

        for index, parameter in enumerate(self.parameters):
            handle = parameter.register_post_accumulate_grad_hook(functools.partial(note, index))
            weakref.finalize(self, handle.remove)
            if not ddp.require_forward_param_sync:  # gradients are waiting under no_sync
                note(index, parameter)
        return used

    def _take_used(self) -> Tensor | None:
        if self._used is None:
            return None
        flags = torch.zeros(len(self.parameters), dtype=torch.bool, device="cpu")
        flags[list(self._used)] = True
        self._used.clear()
        return flags

    def _report_no_use(self) -> None:
        """A joined rank adds its map of used parameters to the others' without ever filling it in.

        What it holds, the last sum or uninitialized memory, can cancel a real use, and DDP then
        drops that gradient. Join never waits for the last sum, which may be using the map until
        our step has heard from the other ranks.
        """
        if self._used_by_ddp is not None:
            self._used_by_ddp.zero_()


def _wait_for_other_streams(arrivals: list[_Arrival]) -> None:
    """A model that ran on several streams has its buckets filled on several."""
    *earlier, current = (arrival.stream for arrival in arrivals)
    for stream in earlier:
        if stream is not None and current is not None and stream != current:
            current.wait_stream(stream)


_CHANGED_PARAMETERS = (
    "sparsegrad: the model's trainable parameters are not those that DDP was built with. "
    "Freeze, unfreeze or replace parameters before wrapping the model in DDP."
)


def supported(ddp: Any) -> Any:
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
