"""Letting delayed entries catch up with their momentum.

Momentum spreads a gradient over the steps that follow. One that has sat in the residual would be
delayed twice, so after the optimizer's step we run the momentum of each delivered entry forward by
the steps that it missed. An entry that is delivered in every step is left exactly as it was.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegrad import ops
from sparsegrad.core.delays import Delayed
from sparsegrad.core.residual import Residual, has_order_of
from sparsegrad.ops.interface import GRADIENT_DTYPES, FlatView, upload
from sparsegrad.ops.layout import Layout

# Many steps' gradient, with nothing in between to correct it, can throw a model much further than
# dense training would. So SGD's momentum may carry a delayed entry only this far, as a share of its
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
    spared[0] = 1  # it is not delayed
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
        edges = itertools.pairwise(residual.offsets)
        places = [(stop - start, start, index, 0) for index, (start, stop) in enumerate(edges)]
        self._layout = Layout(torch.tensor(places, device="cpu"), residual.flat.device)
        self._addresses: list[int] = []
        self._views: list[FlatView] = []

    def apply(self, delayed: Delayed, layers: Mapping[int, Stepped]) -> None:
        """`layers` go by their index in the residual."""
        self._ops.catch_up(self._bound(layers), *self._look_up(delayed, layers))

    def _look_up(
        self, delayed: Delayed, layers: Mapping[int, Stepped]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The positions, their rows of coefficients (negative in other layers), and the table."""
        positions, rows, most = delayed
        numbers: dict[Rule, int] = {}
        rule_of_layer = [-1] * len(self._residual.templates)
        for index, layer in layers.items():
            rule_of_layer[index] = numbers.setdefault(layer.rule, len(numbers))
        if any(rule_of_layer):  # not just rule 0 for all
            rules = upload(torch.tensor(rule_of_layer, dtype=rows.dtype, device="cpu"), rows.device)
            rows = rows + self._layout.spread(rules * (most + 1), positions)
        return positions, rows, torch.cat([_coefficients(rule, most) for rule in numbers])

    def _bound(self, layers: Mapping[int, Stepped]) -> list[FlatView]:
        addresses = [tensor.data_ptr() for layer in layers.values() for tensor in layer.tensors]
        if addresses == self._addresses:
            return self._views
        kinds = zip(*(layer.tensors for layer in layers.values()), strict=True)
        views = [self._bind(dict(zip(layers, kind, strict=True))) for kind in kinds]
        if self._residual.flat.is_cpu:  # on a GPU it would pin state that the script offloads
            self._addresses, self._views = addresses, views
        return views

    def _bind(self, tensors: Mapping[int, Tensor]) -> FlatView:
        flat, sizes = self._residual.flat, self._layout.sizes.tolist()
        # No position will point into a layer that is absent, so anything can stand in for it.
        buffers = [tensors.get(i, flat).detach().as_strided([n], [1]) for i, n in enumerate(sizes)]
        return self._ops.bind(flat, buffers, self._layout.places)


def lies_like(tensor: Tensor, view: Tensor) -> bool:
    """Whether the kernels take `tensor`, and its entries are in the order of a residual's view."""
    return (
        (tensor.shape, tensor.device, tensor.layout) == (view.shape, view.device, view.layout)
        and tensor.dtype in GRADIENT_DTYPES
        and has_order_of(tensor, view)
    )
