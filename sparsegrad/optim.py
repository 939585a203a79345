"""Momentum damping. Only this file knows optimizers.

A residual already delays and sums gradients, and momentum m on top delays them again. So while
steps are sparse, SGD runs with m' = min(m, 0.7) at lr * (1 - m') / (1 - m), which keeps the user's
long-run step size.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.optim import SGD, Optimizer

MOST_MOMENTUM = 0.7

Group = dict[str, Any]
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


def unwrap(optimizers: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The optimizers that really step, from under those of ZeRO, Accelerate and Lightning."""
    if optimizers is None:
        return []
    if isinstance(optimizers, list | tuple):
        return [inner for optimizer in optimizers for inner in unwrap(optimizer)]
    for name in ("optim", "optimizer"):
        if isinstance(inner := getattr(optimizers, name, None), Optimizer):
            return unwrap(inner)
    if not isinstance(optimizers, Optimizer):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, a list of them or None, "
            f"got {type(optimizers).__name__}"
        )
    return [optimizers]


def _step_size_factor(momentum: float) -> float:
    return (1 - MOST_MOMENTUM) / (1 - momentum) if MOST_MOMENTUM < momentum < 1 else 1.0


class Damper:
    """Damps one SGD, for all the hooks whose parameters it holds.

    The user's `param_groups` are never edited, so no interrupt can leave them changed.
    Instead, `step` is handed a stand-in for `self` that shares all else with the optimizer.
    """

    def __init__(self, optimizer: SGD) -> None:
        self._sources: list[tuple[set[int], Callable[[], bool]]] = []
        self._was_damped: dict[int, bool] = {}  # by the index of the group
        optimizer.register_step_pre_hook(self)

    @classmethod
    def of(cls, optimizer: SGD) -> "Damper":
        hooks = optimizer._optimizer_step_pre_hooks.values()
        return next((hook for hook in hooks if isinstance(hook, cls)), None) or cls(optimizer)

    def follow(self, parameters: Iterable[Tensor], is_sparse: Callable[[], bool]) -> None:
        """Damps the groups that hold any of `parameters` whenever `is_sparse()`."""
        self._sources.append((set(map(id, parameters)), is_sparse))

    @_disable_dynamo
    def __call__(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> StepArguments | None:
        if isinstance(optimizer, _StandIn):  # a subclass has called super().step()
            return None
        kind: Any = type(optimizer)
        stand_in = _recast(optimizer, _DampedSGD if kind.step is SGD.step else _detour(kind))
        stand_in.damper = self
        return (stand_in, *args[1:]), kwargs

    @_disable_dynamo
    def groups(self, optimizer: Optimizer) -> list[Group]:
        """What SGD should run with now. It asks after any closure, so the gradients are known."""
        groups = []
        for index, group in enumerate(vars(optimizer)["param_groups"]):
            factor = _step_size_factor(group["momentum"])
            damped = any(
                is_sparse() and not ours.isdisjoint(map(id, group["params"]))
                for ours, is_sparse in self._sources
            )
            if self._was_damped.get(index, damped) != damped:
                # Keep lr * buffer as it was, or the first steps after the change would overshoot.
                _scale_buffers(optimizer, group, 1 / factor if damped else factor)
            self._was_damped[index] = damped
            if damped and factor != 1:
                group = {**group, "momentum": MOST_MOMENTUM, "lr": group["lr"] * factor}
            groups.append(group)
        return groups


def _scale_buffers(optimizer: Optimizer, group: Group, factor: float) -> None:
    for parameter in group["params"]:
        if (buffer := optimizer.state.get(parameter, {}).get("momentum_buffer")) is not None:
            buffer.mul_(factor)


class _StandIn:
    __slots__ = ("damper",)
    damper: Damper


def _recast(optimizer: Optimizer, kind: type[Any]) -> Any:
    """An object of another class with the very same attributes."""
    stand_in = object.__new__(kind)
    stand_in.__dict__ = vars(optimizer)
    return stand_in


class _DampedSGD(_StandIn, SGD):
    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self.damper.groups(self)


class _DetourToDampedSGD(_StandIn, SGD):
    """Goes between a subclass and SGD, so that the subclass's own code sees the user's values."""

    def step(self, closure: Any = None) -> Any:
        damped = _recast(self, _DampedSGD)
        damped.damper = self.damper
        return SGD.step(damped, closure)


@functools.cache
def _detour(subclass: type[SGD]) -> type[Any]:
    return type(subclass.__name__, (subclass, _DetourToDampedSGD), {})


def damp(
    optimizers: Sequence[Optimizer], parameters: Sequence[Tensor], is_sparse: Callable[[], bool]
) -> None:
    """Optimizers other than SGD are left alone."""
    for optimizer in optimizers:
        if isinstance(optimizer, SGD):
            Damper.of(optimizer).follow(parameters, is_sparse)
