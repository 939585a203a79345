"""What a rank still owes for each parameter."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from sparsegrad import ops


class Residual:
    """One float32 vector with a slice for each layer, in an order that DDP's regrouping leaves be.

    Like a bucket's, a slice is in its parameter's memory order, such as channels-last.
    """

    def __init__(self, layers: Mapping[str, Tensor], device: torch.device) -> None:
        self.layers = dict(layers)
        self.index = {id(parameter): i for i, parameter in enumerate(layers.values())}
        self.offsets = list(itertools.accumulate((p.numel() for p in layers.values()), initial=0))
        self.flat = ops.zeros(self.offsets[-1], torch.float32, device)

    def of(self, parameter: Tensor) -> Tensor:
        """A view in the parameter's shape."""
        return self._view(self.flat, parameter)

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Such views of any vector that is laid out like the residual."""
        return {name: self._view(flat, parameter) for name, parameter in self.layers.items()}

    def _view(self, flat: Tensor, parameter: Tensor) -> Tensor:
        strides = torch.empty_like(parameter, device="meta").stride()
        if strides != parameter.stride():  # it has gaps or overlaps, and DDP then goes row by row
            strides = torch.empty(parameter.shape, device="meta").stride()
        offset = self.offsets[self.index[id(parameter)]]
        return flat.as_strided(parameter.shape, strides, offset)
