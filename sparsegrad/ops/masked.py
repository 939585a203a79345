"""`FlatView.select_among` for back ends that have no kernel for it."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsegrad.ops.interface import FlatView, Search, Sparse
from sparsegrad.ops.layout import LENGTH, RESIDUAL_OFFSET


def select_among(
    bind: Callable[[Tensor, list[Tensor], Tensor], FlatView],
    residual: Tensor,
    places: Tensor,
    search: Search,
) -> Sparse:
    """It selects from a copy of the residual, with zeros outside the mask."""
    runs = places[:, [RESIDUAL_OFFSET, LENGTH]].tolist()
    values = torch.cat([residual[at : at + length] for at, length in runs])
    search.mask.scale_outside(values, 0)
    whole = torch.tensor([(len(values), 0, 0, 0)], device="cpu")
    positions = bind(values, [values], whole).select(search.segments, 0)
    positions = positions[values[positions] != 0]
    return Sparse(positions, values[positions])
