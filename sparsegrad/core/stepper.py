"""The stages of a step, from this rank's gradients to the ranks' average."""

import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegrad.comm.exchange import Exchange, all_reduce_bytes, stored_bytes
from sparsegrad.core.agreement import Agreement, Report, agree, agree_briefly
from sparsegrad.core.settings import Settings
from sparsegrad.core.stats import Counts, Stats
from sparsegrad.methods.step import DenseIsCheaper, Step
from sparsegrad.ops import plan
from sparsegrad.ops.buffers import Buffers
from sparsegrad.ops.interface import Sparse
from sparsegrad.ops.layout import Layout
from sparsegrad.profiling import stage

FLOAT32_MAX = torch.finfo(torch.float32).max


class Gradients(NamedTuple):
    """One rank's input to a step. The average replaces it in the same buffers."""

    layout: Layout  # a piece for each layer
    buckets: Sequence[Tensor]
    dense_buckets: Sequence[Tensor] = ()  # those that the kernels do not take
    dense_layers: Sequence[Tensor] = ()  # a view of each gradient in them
    used: Tensor | None = None  # a flag for each layer and dense layer, if some may be unused
    joined: bool = False  # this rank has run out of inputs, and its gradients are zeros
    loss_scale: float = 1.0
    coalesce: bool = False  # the buckets may be many and small


class Outcome(NamedTuple):
    used: list[bool]  # a flag for each layer and dense layer: whether some rank used it
    positions: Tensor | None  # that a sparse step delivered
    layout: Layout  # which numbers them


class Stepper:
    def __init__(self, exchange: Exchange, settings: Settings, density: float) -> None:
        self.exchange, self.settings, self.density = exchange, settings, density
        self.steps = 0  # not counting those with inf or NaN
        self.memory: dict[str, Any] = {}
        self.forgot = False  # whether a loaded state lacked the memory
        self.stats = Stats()
        self._has_agreed = False

    def refuse(self, layers: int) -> None:
        """Takes part in a step only to make the other ranks raise."""
        report = Report(self.density, 1.0, self.steps, self.forgot, joined=False, refused=True)
        norms = torch.zeros(layers, dtype=torch.float32, device="cpu")
        with contextlib.suppress(RuntimeError):
            self._agree(report, norms, tracks_use=False)

    def run(self, gradients: Gradients, buffers: Buffers) -> Outcome:
        """Leaves unused layers alone: they hold stale gradients, and DDP ignores our output."""
        exchange, layout = self.exchange, gradients.layout
        started = time.perf_counter()
        exchange.reset_counts()
        dense_bytes = buffers.bucket_bytes + sum(map(stored_bytes, gradients.dense_buckets))

        with stage("measure"):
            factor, norms = self._measure(gradients, buffers)
        report = Report(
            self.density, gradients.loss_scale, self.steps, self.forgot, gradients.joined
        )
        with stage("agree"):
            agreement = self._agree(report, norms, tracks_use=gradients.used is not None)
        exchange.agreement_bytes = exchange.bytes_sent
        self.density, self.forgot = agreement.leader.density, False
        if agreement.forgot:  # ranks that remembered different things would plan differently
            self.memory = {}

        finite, mask = agreement.finite, agreement.used
        used = [True] * len(norms) if mask is None else mask.tolist()
        result = None
        if finite:
            step = self._begin_step(layout, buffers, factor, agreement)
            result, layout = self._reduce(step), step.layout
            with stage("deliver"):
                self._deliver(step, result, gradients, factor, agreement.leader.loss_scale)
            self.steps += 1
        else:  # GradScaler does not communicate: each rank must see the overflow for itself
            layers = [*buffers.gradients(layout), *gradients.dense_layers]
            _multiply(list(itertools.compress(layers, used)), math.nan)

        entries = gradients.layout.entries if finite else 0
        self.stats.record(
            Counts(
                steps=1,
                dense_steps=int(finite and result is None),
                nonfinite_steps=int(not finite),
                entries=entries,
                selected=entries if result is None else len(result.positions),
                most_chosen=0 if result is None else step.most_chosen,
                bytes_sent=exchange.bytes_sent,
                agreement_bytes=exchange.agreement_bytes,
                dense_bytes=all_reduce_bytes(dense_bytes, exchange.ranks),
                rounds=exchange.rounds,
                selection_seconds=time.perf_counter() - started - exchange.seconds,
                exchange_seconds=exchange.seconds,
            )
        )
        return Outcome(used, None if result is None else result.positions, layout)

    def _agree(self, report: Report, norms: Tensor, tracks_use: bool) -> Agreement:
        exchange, settings = self.exchange, self.settings.description
        if self.settings.method.pools_norms:
            return agree(exchange, settings, report, norms)
        settings += ", find_unused_parameters or static_graph" * tracks_use
        if self._has_agreed:
            agreement = agree_briefly(exchange, settings, report, norms, tracks_use)
        else:
            agreement, self._has_agreed = agree(exchange, settings, report, norms), True
        return agreement._replace(norms=norms.abs())

    def _measure(self, gradients: Gradients, buffers: Buffers) -> tuple[float, Tensor]:
        """The factor with which the gradient enters the residual, and the norms for `agree`."""
        view, used = buffers.view(gradients.layout), gradients.used
        moments = view.measure(None if self.settings.method.pools_norms else self.steps)
        if gradients.dense_layers:
            dense = [(0, 0, _squared_norm(layer)) for layer in gradients.dense_layers]
            moments = torch.cat([moments, moments.new_tensor(dense)])

        scale, clip = gradients.loss_scale, self.settings.local_clip
        factor = 1 / scale if scale * FLOAT32_MAX > 1 else math.nan
        if clip is not None:
            norm = math.sqrt((moments if used is None else moments[used])[:, 2].sum())
            factor = clip / norm if factor * norm > clip else factor

        # Beyond this bound a sum over the ranks could overflow, which is as bad as infinity now.
        norms = plan.norms(moments, factor, limit=FLOAT32_MAX / self.exchange.ranks)
        return factor, norms if used is None else norms.where(used, -norms)

    def _reduce(self, step: Step) -> Sparse | None:
        """None for a dense step."""
        if step.entries and self.density < 1 and self.steps >= self.settings.warmup_steps:
            with contextlib.suppress(DenseIsCheaper), stage("reduce"):
                return self.settings.method.reduce(step)
        return None

    def _deliver(
        self, step: Step, result: Sparse | None, gradients: Gradients, factor: float, scale: float
    ) -> None:
        """Scalers drift apart under Join, so ranks work at one `scale` and convert afterwards."""
        dense = list(gradients.dense_buckets)
        _multiply(dense, factor * scale)
        if result is None:
            step.residual.release(scale)
            dense += gradients.buckets
        else:
            step.residual.deliver(*result, scale)
        _multiply(dense, 1 / step.ranks)  # before summing, as DDP does
        exchange = self.exchange
        (exchange.all_reduce_coalesced if gradients.coalesce else exchange.all_reduce)(dense)
        _multiply([*gradients.buckets, *gradients.dense_buckets], gradients.loss_scale / scale)

    def _begin_step(
        self, layout: Layout, buffers: Buffers, factor: float, agreement: Agreement
    ) -> Step:
        norms = agreement.norms[: layout.sizes.numel()]
        k = max(1, round(self.density * layout.entries))
        whole, used = layout, None
        if agreement.used is not None:
            used = agreement.used[: len(norms)]
            layout, norms = layout.subset(used), norms[used]
        turn = self.steps % len(agreement.active)
        return Step(
            number=self.steps,
            k=min(k, layout.entries),
            layer_sizes=layout.sizes,
            layer_norms=norms,
            owners=agreement.active[turn:] + agreement.active[:turn],
            wire_dtype=self.settings.wire_dtype or torch.bfloat16,
            exact_values=self.settings.wire_dtype is not None,
            memory=self.memory,
            exchange=self.exchange,
            layout=layout,
            whole_layout=whole,
            used=used,
            _buffers=buffers,
            _gradient_factor=factor,
        )


def _squared_norm(layer: Tensor) -> float:
    values = layer.coalesce().values() if layer.is_sparse else layer
    return float(values.abs().double().norm().square())


def _multiply(tensors: Sequence[Tensor], factor: float) -> None:
    if factor != 1:
        for tensor in tensors:
            tensor.mul_(factor)
