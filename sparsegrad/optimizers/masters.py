"""Finding the layers that an optimizer's master weights are copies of."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def layers_of_masters(masters: Sequence[Tensor], own: Sequence[Tensor]) -> dict[int, int]:
    """Pairs each master with the layer that has its shape and first values.

    Equal ones, such as fresh biases, pair in order: a resumed run will tell them apart by value.
    """

    def mark(tensor: Tensor, dtype: torch.dtype) -> tuple[object, ...]:
        return dtype, tensor.shape, *tensor.detach().flatten()[:32].to(dtype).tolist()

    layers, claims = defaultdict(list), defaultdict(list)
    for index, layer in enumerate(own if masters else ()):
        layers[mark(layer, layer.dtype)].append(index)
    dtypes = {layer.dtype for layer in own}
    for master in masters:
        alike = sorted(index for dtype in dtypes for index in layers[mark(master, dtype)])
        claims[tuple(alike)].append(id(master))
    even = (zip(ids, alike, strict=True) for alike, ids in claims.items() if len(ids) == len(alike))
    return dict(itertools.chain.from_iterable(even))
