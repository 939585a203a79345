"""A caller's own tensors as the buckets of a step."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from sparsegrad.core.residual import has_order_of, template_of
from sparsegrad.core.stepper import Gradients
from sparsegrad.ops.interface import GRADIENT_DTYPES
from sparsegrad.ops.layout import Layout

DTYPES = (*GRADIENT_DTYPES, torch.float64, torch.complex64, torch.complex128)


class Signature:
    """The tensors that every call must bring: `layers` have a residual, and `dense` have none."""

    def __init__(self, tensors: Mapping[str, Tensor], always_dense: Collection[str]) -> None:
        _check_mapping(tensors, always_dense)
        self.device = only_device(tensors.values())
        self.templates = {name: template_of(tensor) for name, tensor in tensors.items()}
        self.layers: dict[str, Tensor] = {}
        self.dense: dict[str, Tensor] = {}
        for name, template in self.templates.items():
            is_layer = template.dtype in GRADIENT_DTYPES and name not in always_dense
            (self.layers if is_layer else self.dense)[name] = template
        sizes = [template.numel() for template in self.layers.values()]
        offsets = itertools.accumulate(sizes, initial=0)
        places = [(size, next(offsets), bucket, 0) for bucket, size in enumerate(sizes)]
        table = torch.tensor(places, dtype=torch.int64, device="cpu").view(-1, 4)
        self._layout = Layout(table, self.device)

    def describe(self) -> list[str]:
        return [
            f"{name!r} of {t.dtype}, shape {tuple(t.shape)} and strides {t.stride()}"
            + (", always dense" if name in self.dense else "")
            for name, t in self.templates.items()
        ]

    def check(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """By name, if they are what was described."""
        if isinstance(tensors, Tensor | Mapping) or not isinstance(tensors, Iterable):
            raise TypeError(f"average takes a sequence of tensors, got {type(tensors).__name__}")
        tensors = list(tensors)
        if len(tensors) != len(self.templates):
            raise ValueError(f"average takes {len(self.templates)} tensors, got {len(tensors)}")
        named = dict(zip(self.templates, tensors, strict=True))
        for name, tensor in named.items():
            _check_tensor(name, tensor)
            template = self.templates[name]
            if tensor.dtype != template.dtype:
                raise TypeError(f"{name} must be {template.dtype}, got {tensor.dtype}")
            if tensor.shape != template.shape:
                shapes = tuple(template.shape), tuple(tensor.shape)
                raise ValueError(f"{name} must have the shape {shapes[0]}, got {shapes[1]}")
            if tensor.device != self.device:
                raise ValueError(f"{name} must be on {self.device}, got {tensor.device}")
        _check_apart(named)
        return named

    @contextmanager
    def as_gradients(self, tensors: Mapping[str, Tensor]) -> Iterator[Gradients]:
        """For checked tensors. One in another memory order is copied in, and back afterwards."""
        copies = {
            name: torch.empty_like(self.templates[name], device=self.device).copy_(tensor)
            for name, tensor in tensors.items()
            if not has_order_of(tensor, self.templates[name]) or tensor.is_conj() or tensor.is_neg()
        }
        staged = {**tensors, **copies}
        buckets, dense = (
            [staged[name].detach().as_strided([t.numel()], [1]) for name, t in kind.items()]
            for kind in (self.layers, self.dense)
        )
        yield Gradients(self._layout, buckets, dense, dense, coalesce=True)
        for name, copy in copies.items():
            tensors[name].copy_(copy)
        torch.autograd.graph.increment_version(tensors.values())  # autograd cannot see C's writes


def only_device(tensors: Iterable[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1:
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"sparsegrad needs the tensors to average on one device, found {found}")
    return devices.pop()


def _check_mapping(tensors: Mapping[str, Tensor], always_dense: Collection[str]) -> None:
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError(
            "named_tensors must be a mapping from names to tensors, such as "
            f"dict(model.named_parameters()), got {type(tensors).__name__}"
        )
    for name, tensor in tensors.items():
        _check_tensor(name, tensor)
        if tensor.dtype not in DTYPES:
            raise TypeError(f"sparsegrad cannot average {name}, because it is {tensor.dtype}")
    if isinstance(always_dense, str) or not isinstance(always_dense, Collection):
        raise TypeError(f"always_dense must be a list of names, got {always_dense!r}")
    if unknown := [name for name in always_dense if name not in tensors]:
        raise ValueError(f"always_dense has {unknown[0]!r}, which names none of the tensors")


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got one in {tensor.layout}")


def _check_apart(tensors: Mapping[str, Tensor]) -> None:
    """Two averages cannot both be written to one place."""
    spans = sorted((t.data_ptr(), _span(name, t), name) for name, t in tensors.items() if t.numel())
    for (start, size, first), (next_start, _, second) in itertools.pairwise(spans):
        if next_start < start + size:
            raise ValueError(
                f"{first} and {second} share memory, or interleave in it: pass a clone of one"
            )


def _span(name: str, tensor: Tensor) -> int:
    """The bytes from its first entry to its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    entries = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < entries:
            raise ValueError(f"the entries of {name} share memory, as after expand: pass a clone")
        entries += stride * (length - 1)
    return entries * tensor.itemsize
