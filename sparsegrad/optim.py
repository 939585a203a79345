"""Following the optimizers that step a hooked model, and damping SGD. Only this file knows them.

A residual already delays and sums gradients, and momentum m on top delays them again. So while
steps are sparse, SGD runs with m' = min(m, 0.7) at lr * (1 - m') / (1 - m), which keeps the user's
long-run step size.

The step hooks are PyTorch's global ones, which also see an optimizer that is wrapped, or replaced
in mid-run. The user's `param_groups` are never edited, so no interrupt can leave them changed:
`step` is handed a stand-in for `self` that shares everything else with the optimizer.
"""

import functools
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sparsegrad.guards import LoopGuard

MOST_MOMENTUM = 0.7

Group = dict[str, Any]
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


def is_given(optimizer: Any) -> bool:
    """Checks `register`'s argument. Wrappers need not be subclasses of Optimizer."""
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizer is not None and not all(hasattr(one, "param_groups") for one in optimizers):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, a list of them or None, "
            f"got {type(optimizer).__name__}"
        )
    return optimizer is not None and len(optimizers) > 0


class Follower:
    """One hook's part in the steps of any optimizer that holds some of its parameters."""

    def __init__(self, parameters: Iterable[Tensor], guard: LoopGuard) -> None:
        self._parameters = set(map(id, parameters))
        self.guard = guard
        self.restart(damping=False)
        _install_step_hooks()
        for earlier in list(_followers):  # the same model, wrapped in DDP once more
            if not earlier._parameters.isdisjoint(self._parameters):
                _followers.discard(earlier)
        _followers.add(self)

    def restart(self, damping: bool) -> None:
        """Says whether the momentum buffers that optimizers now have come from damped steps."""
        self.damping = self._damped_at_start = damping
        self._damped_last: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()

    def holds(self, group: Group) -> bool:
        return not self._parameters.isdisjoint(map(id, group["params"]))

    def take_turn(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's last step was damped. It is about to take the next."""
        before = self._damped_last.get(optimizer, self._damped_at_start)
        self._damped_last[optimizer] = self.damping
        return before


_followers: WeakSet[Follower] = WeakSet()


@functools.cache
def _install_step_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _followers_of(optimizer: Optimizer) -> list[Follower]:
    if isinstance(optimizer, _StandIn):  # a subclass has called super().step()
        return []
    return [one for one in _followers if any(map(one.holds, optimizer.param_groups))]


@_disable_dynamo
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> StepArguments | None:
    followers = _followers_of(optimizer)
    for follower in followers:
        follower.guard.before_optimizer_step()
    if not followers or not isinstance(optimizer, SGD):
        return None
    kind: Any = type(optimizer)
    stand_in = _stand_in(optimizer, _DampedSGD if kind.step is SGD.step else _detour(kind))
    return (stand_in, *args[1:]), kwargs


@_disable_dynamo
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for follower in _followers_of(optimizer):
        follower.guard.after_optimizer_step()


@_disable_dynamo
def _damped_groups(optimizer: Optimizer) -> list[Group]:
    """What SGD should run with. It asks after any closure, so this step's kind is known."""
    damped_before = {one: one.take_turn(optimizer) for one in _followers_of(optimizer)}
    groups = []
    for group in optimizer.param_groups:
        if MOST_MOMENTUM < group["momentum"] < 1:
            factor = (1 - MOST_MOMENTUM) / (1 - group["momentum"])
            followers = [one for one in damped_before if one.holds(group)]
            damped = any(one.damping for one in followers)
            if damped != any(damped_before[one] for one in followers):
                # Keep lr * buffer as it was, or the first steps after the change would overshoot.
                _scale_buffers(optimizer, group, 1 / factor if damped else factor)
            if damped:
                group = {**group, "momentum": MOST_MOMENTUM, "lr": group["lr"] * factor}
        groups.append(group)
    return groups


def _scale_buffers(optimizer: Optimizer, group: Group, factor: float) -> None:
    for parameter in group["params"]:
        if (buffer := optimizer.state.get(parameter, {}).get("momentum_buffer")) is not None:
            buffer.mul_(factor)


class _StandIn:
    __slots__ = ("original",)
    original: Optimizer


def _stand_in(optimizer: Optimizer, kind: type[Any]) -> Any:
    """An object of another class with the very same attributes."""
    stand_in = object.__new__(kind)
    stand_in.__dict__, stand_in.original = vars(optimizer), optimizer
    return stand_in


class _DampedSGD(_StandIn, SGD):
    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return _damped_groups(self.original)


class _DetourToDampedSGD(_StandIn, SGD):
    """Goes between a subclass and SGD, so that the subclass's own code sees the user's values."""

    def step(self, closure: Any = None) -> Any:
        return SGD.step(_stand_in(self.original, _DampedSGD), closure)


@functools.cache
def _detour(subclass: type[SGD]) -> type[Any]:
    return type(subclass.__name__, (subclass, _DetourToDampedSGD), {})
