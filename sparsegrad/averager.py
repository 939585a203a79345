"""A whole step, from this rank's gradients to the ranks' average. It knows nothing of DDP."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegrad.agreement import Agreement, Report, agree
from sparsegrad.exchange import Exchange, all_reduce_bytes, stored_bytes
from sparsegrad.layout import Layout
from sparsegrad.ops.interface import Sparse
from sparsegrad.settings import Settings
from sparsegrad.stats import Counts, Stats
from sparsegrad.step import DenseIsCheaper, Step

FLOAT32_MAX = torch.finfo(torch.float32).max


class Gradients(NamedTuple):
    """One rank's input to a step. The average replaces it in the same buffers."""

    layout: Layout  # a piece for each layer
    always_dense: Sequence[Tensor] = ()  # buckets that the kernels do not take
    used: Tensor | None = None  # a flag for each layer, if some may be unused
    joined: bool = False  # this rank has run out of inputs, and its gradients are zeros
    loss_scale: float = 1.0


class Averager:
    def __init__(self, exchange: Exchange, settings: Settings, density: float) -> None:
        self.exchange, self.settings, self.density = exchange, settings, density
        self.steps = 0  # not counting those with inf or NaN
        self.memory: dict[str, Any] = {}
        self.stats = Stats()

    def average(self, gradients: Gradients) -> None:
        exchange, layout = self.exchange, gradients.layout
        started = time.perf_counter()
        exchange.reset_counts()
        dense_bytes = layout.bucket_bytes + sum(map(stored_bytes, gradients.always_dense))

        factor, agreement = self._measure_and_agree(gradients)
        exchange.agreement_bytes = exchange.bytes_sent
        self.density = agreement.leader.density
        result = None
        if agreement.finite:
            result = self._deliver(gradients, factor, agreement)
            self.steps += 1
        else:  # GradScaler does not communicate: each rank must see the overflow for itself
            for bucket in (*layout.buckets, *gradients.always_dense):
                bucket.mul_(math.nan)

        entries = layout.entries if agreement.finite else 0
        self.stats.record(
            Counts(
                steps=1,
                dense_steps=int(agreement.finite and result is None),
                nonfinite_steps=int(not agreement.finite),
                entries=entries,
                selected=entries if result is None else len(result.positions),
                bytes_sent=exchange.bytes_sent,
                agreement_bytes=exchange.agreement_bytes,
                dense_bytes=all_reduce_bytes(dense_bytes, exchange.ranks),
                rounds=exchange.rounds,
                selection_seconds=time.perf_counter() - started - exchange.seconds,
                exchange_seconds=exchange.seconds,
            )
        )

    def _measure_and_agree(self, gradients: Gradients) -> tuple[float, Agreement]:
        """Changes nothing. Also gives the factor with which the gradient enters the residual."""
        moments = gradients.layout.model.measure()
        squares = float(moments[:, 2].sum()) + sum(map(_squared_norm, gradients.always_dense))
        factor, clip = 1 / gradients.loss_scale, self.settings.local_clip
        if clip is not None and factor * math.sqrt(squares) > clip:
            factor = clip / math.sqrt(squares)

        powers = moments.new_tensor([1, 2 * factor, factor * factor])
        norms = (moments * powers).sum(1).abs_().sqrt_()  # of residual + factor * gradient
        # Beyond this bound a sum over the ranks could overflow, which is as bad as infinity now.
        finite = math.isfinite(squares) and bool((norms < FLOAT32_MAX / self.exchange.ranks).all())
        if gradients.used is not None:
            norms = torch.where(gradients.used, norms, -norms)
        report = Report(self.density, gradients.loss_scale, self.steps, finite, gradients.joined)
        return factor, agree(self.exchange, self.settings.description, report, norms.float())

    def _deliver(self, gradients: Gradients, factor: float, agreement: Agreement) -> Sparse | None:
        step = self._begin_step(gradients, factor, agreement)
        # Scalers drift apart under Join, so the ranks work at one scale and convert afterwards.
        scale = agreement.leader.loss_scale
        result = None
        if step.entries and self.density < 1 and self.steps >= self.settings.warmup_steps:
            with contextlib.suppress(DenseIsCheaper):
                result = self.settings.method.reduce(step)

        dense = list(gradients.always_dense)
        _multiply(dense, factor * scale)
        if result is None:
            step.residual.release(scale)
            dense += gradients.layout.buckets
        else:
            step.residual.deliver(*_told_from_cleared(result), scale)
        _multiply(dense, 1 / step.ranks)  # before summing, as DDP does
        self.exchange.all_reduce(dense)
        _multiply(
            [*gradients.layout.buckets, *gradients.always_dense], gradients.loss_scale / scale
        )
        return result

    def _begin_step(self, gradients: Gradients, factor: float, agreement: Agreement) -> Step:
        layout, norms = gradients.layout, agreement.norms
        k = max(1, round(self.density * layout.entries))
        if gradients.used is not None:
            # DDP throws away our output for a parameter that no rank used, so it must stay owed.
            used = ~norms.signbit()
            layout, norms = layout.subset(used), norms[used]
        turn = self.steps % len(agreement.active)
        return Step(
            number=self.steps,
            k=min(k, layout.entries),
            layer_sizes=layout.sizes,
            layer_norms=norms,
            owners=agreement.active[turn:] + agreement.active[:turn],
            wire_dtype=self.settings.wire_dtype,
            memory=self.memory,
            exchange=self.exchange,
            _layout=layout,
            _gradient_factor=factor,
        )


def _told_from_cleared(result: Sparse) -> Sparse:
    """One negative zero lets `guards.py` tell a step that delivered nothing from `zero_grad()`."""
    if result.values.any():
        return result
    return Sparse(result.positions.new_zeros(1), result.values.new_full((1,), -0.0))


def _squared_norm(bucket: Tensor) -> float:
    values = bucket.coalesce().values() if bucket.is_sparse else bucket
    return float(values.double().norm().square())


def _multiply(buckets: Sequence[Tensor], factor: float) -> None:
    if factor != 1:
        for bucket in buckets:
            bucket.mul_(factor)
