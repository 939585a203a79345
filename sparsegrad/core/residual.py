"""What a rank has been given for each tensor and has not yet sent."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sparsegrad import ops


def template_of(tensor: Tensor) -> Tensor:
    """Its shape, dtype and memory order, with no memory. That order is also a DDP bucket's."""
    like = torch.empty_like(tensor.detach(), device="meta")
    if like.stride() == tensor.stride():
        return like
    return like.new_empty(tensor.shape)  # it has gaps or overlaps, and DDP then goes row by row


def has_order_of(tensor: Tensor, template: Tensor) -> bool:
    """For equal shapes, whether the entries follow each other in memory alike."""
    ours, theirs = tensor.stride(), template.stride()
    sides = zip(template.shape, ours, theirs, strict=True)
    return ours == theirs or all(length == 1 or a == b for length, a, b in sides)


class Residual:
    """One float32 vector with a slice for each layer, in its template's memory order."""

    def __init__(self, templates: Mapping[str, Tensor], device: torch.device) -> None:
        self.templates = dict(templates)
        sizes = (template.numel() for template in templates.values())
        self.offsets = list(itertools.accumulate(sizes, initial=0))
        self._offset_of = dict(zip(templates, self.offsets, strict=False))
        self.flat = ops.zeros(self.offsets[-1], torch.float32, device)

    def of(self, name: str, flat: Tensor | None = None) -> Tensor:
        """A view in the layer's shape: of the residual, or of a vector that is laid out like it."""
        template, flat = self.templates[name], self.flat if flat is None else flat
        return flat.as_strided(template.shape, template.stride(), self._offset_of[name])

    def by_name(self, flat: Tensor | None = None) -> dict[str, Tensor]:
        return {name: self.of(name, flat) for name in self.templates}

    def norm(self) -> float:
        parts = self.flat.split(2**30)  # a GPU's dot product takes under 2^31 entries
        return math.sqrt(sum(float(part.dot(part)) for part in parts))
