"""Following the optimizers that step a hooked model, and damping SGD. Only this file knows them.

A residual already delays and sums gradients, and momentum m on top delays them again. So while
steps are sparse, SGD runs with m' = min(m, 0.7) at lr * (1 - m') / (1 - m), which keeps the user's
long-run step size.

The step hooks are PyTorch's global ones, which also see an optimizer that is wrapped, or replaced
in mid-run. The user's `param_groups` are never edited, so no interrupt can leave them changed:
`step` is handed a stand-in for `self` that shares everything else with the optimizer.
"""

import functools
import inspect
from collections.abc import Sequence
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


def parameters_of(optimizer: Any) -> list[Tensor]:
    """For one optimizer, a list or None. Wrappers need not be subclasses of Optimizer."""
    if optimizer is None:
        return []
    if isinstance(optimizer, list | tuple):
        return [parameter for one in optimizer for parameter in parameters_of(one)]
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, a list of them or None, "
            f"got {type(optimizer).__name__}"
        )
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Follower:
    """One hook's part in the steps of any optimizer that holds some of its parameters."""

    def __init__(self, own: Sequence[Tensor], passed: Sequence[Tensor], guard: LoopGuard) -> None:
        # An optimizer that was passed and has none of the model's own steps master copies of them.
        masters = passed if set(map(id, own)).isdisjoint(map(id, passed)) else []
        self._parameters = {id(parameter): parameter for parameter in (*own, *masters)}
        self.guard = guard
        self.has_run = False  # DDP may yet refuse the hook
        self.restart(damping=False)
        _install_step_hooks()
        _followers.add(self)

    def start(self) -> None:
        """Once the hook has really run. It replaces that of an earlier wrapping of the model."""
        if not self.has_run:
            self.has_run = True
            ours = self._parameters.keys()
            for other in list(_followers):
                if ours <= other._parameters.keys() or ours >= other._parameters.keys():
                    _followers.discard(other)
            _followers.add(self)

    def restart(self, damping: bool) -> None:
        """Says whether the momentum buffers that optimizers now have come from damped steps."""
        self.damping = self._damped_at_start = damping
        self._damped_last: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()

    def holds(self, group: Group) -> bool:
        return not self._parameters.keys().isdisjoint(map(id, group["params"]))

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
        if follower.has_run:
            follower.guard.check_scaler()
    has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
    _check_gradients(optimizer, followers, applied=not has_closure)
    if not followers or not isinstance(optimizer, SGD):
        return None
    overridden = inspect.unwrap(type(optimizer).step) is not inspect.unwrap(SGD.step)
    return (_stand_in(optimizer, _Detour if overridden else _Damped), *args[1:]), kwargs


@_disable_dynamo
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _check_gradients(optimizer, _followers_of(optimizer), applied=True)  # those of a closure


def _check_gradients(optimizer: Optimizer, followers: list[Follower], applied: bool) -> None:
    for follower in followers:
        stepped = set(map(id, parameters_of(optimizer)))
        follower.guard.check_gradients(stepped)
        if applied:
            follower.guard.note_applied(stepped)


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


class _Damped(_StandIn, SGD):
    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return _damped_groups(self.original)


class _Detour(_StandIn, SGD):
    """For a subclass with its own `step`: that code sees the user's values, and SGD's ours."""

    def step(self, closure: Any = None) -> Any:
        return SGD.step(_stand_in(self.original, _Damped), closure)


@functools.cache
def _inserted_above_sgd(kind: Any, layer: Any) -> Any:
    return layer if kind is SGD else type(kind.__name__, (kind, layer), {})


def _stand_in(optimizer: Optimizer, layer: Any) -> Any:
    """An object with the very same attributes, whose class also inherits from `layer`."""
    kind: Any = type(optimizer)
    stand_in = object.__new__(_inserted_above_sgd(kind, layer))
    stand_in.__dict__, stand_in.original = vars(optimizer), optimizer
    return stand_in
