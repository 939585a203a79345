"""Letting late entries catch up with their momentum.

Momentum spreads a gradient over the steps that follow. One that has sat in the residual would be
delayed twice, so after the optimizer's step we run the momentum of each delivered entry forward by
the steps that it missed. An entry that is delivered in every step is left exactly as it was.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegrad import ops
from sparsegrad.ops.interface import GRADIENT_DTYPES, Model, upload
from sparsegrad.residual import Residual
from sparsegrad.waits import Late

# Many steps' gradient, with nothing in between to correct it, can throw a model much further than
# dense training would. So SGD's momentum may carry a late entry only this far, as a share of its
# layer's peak, the largest of a sample of its weights. The rest is dropped, as in any clipping.
# Adam needs no limit, as its variance bounds a step.
REACH = 0.25


class Rule(NamedTuple):
    """Each step does momentum *= decay and weight -= rate * momentum, apart from new gradients.

    Nesterov's looks a step ahead. Adam also divides by sqrt(variance) + epsilon.
    """

    decay: float
    rate: float
    variance_decay: float = 0
    epsilon: float = 0
    nesterov: bool = False


class Stepped(NamedTuple):
    """A layer that an optimizer has just stepped."""

    rule: Rule
    tensors: Sequence[Tensor]  # its weights, its momentum and, for Adam, its variance


@functools.lru_cache(maxsize=16)
def _powers(decay: float, most: int) -> Tensor:
    """decay^0 to decay^most. Products round alike on every CPU, and `pow` need not."""
    return torch.tensor([1, *[decay] * most], dtype=torch.float64, device="cpu").cumprod(0)


def _coefficients(rule: Rule, most_missed: int) -> Tensor:
    """A row for each number of missed steps, as `Ops.catch_up` takes it.

    The momentum keeps `kept` of itself, and moves the weight by `travel` times itself. The step
    just taken moved it by `rate` times what was new in it. SGD's is first clipped to `reach` times
    the layer's peak, but to no less than `spared` of itself. Adam's variance is multiplied by
    `shrink`.
    """
    decay, kept = rule.decay, _powers(rule.decay, most_missed)
    travel = rule.rate * decay * (decay if rule.nesterov else 1) / (1 - decay) * (1 - kept)
    rate = rule.rate * (1 + decay * rule.nesterov)
    reach = REACH * (1 - decay) / max(rule.rate, 1e-30)
    spared = torch.full_like(kept, 1 - decay)  # as far as with no momentum at all
    spared[0] = 1  # it is not late
    # A sum of n noisy gradients stands for n steps that each had an n-th of its square.
    weights = _powers(rule.variance_decay, most_missed).cumsum(0)
    shrink = weights / torch.arange(1, most_missed + 2, device="cpu")
    every = functools.partial(torch.full_like, kept)
    columns = kept, travel, every(rate), every(reach), spared, shrink, every(rule.epsilon)
    return torch.stack(columns, 1).float()


class CatchUp:
    """For one optimizer. It reaches all layers' tensors at once, as methods reach the buckets."""

    def __init__(self, residual: Residual) -> None:
        self._residual, self._ops = residual, ops.for_device(residual.flat.device)
        self._edges = torch.tensor(residual.offsets, device=residual.flat.device)
        self._addresses: list[int] = []
        self._models: list[Model] = []

    def apply(self, late: Late, layers: Mapping[int, Stepped]) -> None:
        """`layers` go by their index in the residual."""
        self._ops.catch_up(self._bound(layers), *self._look_up(late, layers))

    def _look_up(self, late: Late, layers: Mapping[int, Stepped]) -> tuple[Tensor, Tensor, Tensor]:
        """The positions, their rows of coefficients (negative in other layers), and the table."""
        positions, rows, most = late
        numbers: dict[Rule, int] = {}
        rule_of_layer = [-1] * len(self._residual.layers)
        for index, layer in layers.items():
            rule_of_layer[index] = numbers.setdefault(layer.rule, len(numbers))
        if any(rule_of_layer):  # not just rule 0 for all
            counts = torch.searchsorted(positions, self._edges).diff()
            rules = upload(torch.tensor(rule_of_layer, dtype=rows.dtype, device="cpu"), rows.device)
            rows = rows + (rules * (most + 1)).repeat_interleave(counts, output_size=len(rows))
        return positions, rows, torch.cat([_coefficients(rule, most) for rule in numbers])

    def _bound(self, layers: Mapping[int, Stepped]) -> list[Model]:
        addresses = [tensor.data_ptr() for layer in layers.values() for tensor in layer.tensors]
        if addresses == self._addresses:
            return self._models
        kinds = zip(*(layer.tensors for layer in layers.values()), strict=True)
        models = [self._bind(dict(zip(layers, kind, strict=True))) for kind in kinds]
        if self._residual.flat.is_cpu:  # on a GPU it would pin state that the script offloads
            self._addresses, self._models = addresses, models
        return models

    def _bind(self, tensors: Mapping[int, Tensor]) -> Model:
        residual, buffers, places = self._residual, [], []
        for index, layer in enumerate(residual.layers.values()):
            # No position will point into a layer that is absent, so anything can stand in for it.
            tensor = tensors.get(index, residual.flat).detach()
            buffers.append(tensor.as_strided([layer.numel()], [1]))
            places.append((layer.numel(), residual.offsets[index], index, 0))
        table = torch.tensor(places, device="cpu")
        return self._ops.bind(residual.flat, buffers, table)


def lies_like(tensor: Tensor, view: Tensor) -> bool:
    """Whether the kernels take `tensor`, and its entries are in the order of a residual's view."""
    return (
        (tensor.shape, tensor.device, tensor.layout) == (view.shape, view.device, view.layout)
        and tensor.dtype in GRADIENT_DTYPES
        and all(
            n == 1 or a == b
            for n, a, b in zip(view.shape, tensor.stride(), view.stride(), strict=True)
        )
    )
