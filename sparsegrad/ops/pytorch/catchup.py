"""The catch-up of csrc/catchup.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.pytorch.flat import FlatView


def catch_up(tensors: Sequence[Any], positions: Tensor, rows: Tensor, table: Tensor) -> None:
    weights, momenta, *variances = tensors
    positions, rows = positions[rows >= 0], rows[rows >= 0]
    columns = table.to(rows.device).index_select(0, rows).unbind(1)
    kept, travel, rate, reach, spared, shrink, epsilon = columns
    momentum, weight = momenta.gather(positions), weights.gather(positions)
    # The step just taken is redone too: with Adam's corrected variance, or SGD's clipped momentum.
    if variances:
        before = variances[0].gather(positions)
        after = before * shrink
        variances[0].scatter(positions, after)
        travel = (travel + rate) / (_sqrt(after) + epsilon) - rate / (_sqrt(before) + epsilon)
    else:
        most = torch.fmax(_peaks(weights, positions) * reach, momentum.abs() * spared)
        clipped = momentum.clamp(-most, most)
        momentum, weight = clipped, weight + (momentum - clipped) * rate
    momenta.scatter(positions, momentum * kept)
    weights.scatter(positions, weight - momentum * travel)


def _peaks(weights: FlatView, positions: Tensor) -> Tensor:
    """For each position, `sg_peak` of its piece."""
    spread = torch.arange(_core.PEAK_SAMPLES, device=positions.device) * _core.PEAK_STRIDE
    samples = [
        layer[spread % len(layer)].float() if len(layer) else spread.float()
        for _, layer in weights.pieces
    ]
    least = torch.div(_core.LEAST_NORM, _sqrt(weights.layout.edges.diff().float()))
    return weights.layout.spread(torch.stack(samples).abs().amax(1).maximum(least), positions)


def _sqrt(values: Tensor) -> Tensor:
    """Correctly rounded, which PyTorch's is not on every CPU."""
    return values.double().sqrt().float()
