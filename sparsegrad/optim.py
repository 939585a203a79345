"""Following the optimizers that step a hooked model. Only this file knows them.

PyTorch's global step hook finds them, so one that is wrapped or replaced in mid-run is followed
too. An optimizer's settings are only ever read.
"""

import functools
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.optim import SGD, Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsegrad.catchup import CatchUp, Rule, Stepped, lies_like
from sparsegrad.guards import LoopGuard
from sparsegrad.residual import Residual
from sparsegrad.waits import Late, Waits

type Group = dict[str, Any]


def _groups_of(optimizer: Any) -> list[Group]:
    """For one optimizer, a list or None. Wrappers need not be subclasses of Optimizer."""
    if optimizer is None:
        return []
    if isinstance(optimizer, list | tuple):
        return [group for one in optimizer for group in _groups_of(one)]
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, a list of them or None, "
            f"got {type(optimizer).__name__}"
        )
    return list(optimizer.param_groups)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in _groups_of(optimizer) for parameter in group["params"]]


def is_all_sgd(optimizer: Any) -> bool:
    """Told by a setting that only SGD has, because wrappers hide the class and show the groups."""
    groups = _groups_of(optimizer)
    return bool(groups) and all("dampening" in group for group in groups)


class Follower:
    """One hook's part in the steps of any optimizer that holds some of its parameters."""

    def __init__(self, residual: Residual, passed: Sequence[Tensor], guard: LoopGuard) -> None:
        own = list(residual.layers.values())
        # An optimizer that was passed and has none of the model's own steps master copies of them.
        masters = passed if residual.index.keys().isdisjoint(map(id, passed)) else []
        self.parameters = {id(parameter): parameter for parameter in (*own, *masters)}
        self._layer_of = residual.index | _layers_of_masters(masters, own)
        self._residual, self._views = residual, list(residual.by_name(residual.flat).values())
        self._catch_ups: WeakKeyDictionary[Optimizer, CatchUp] = WeakKeyDictionary()
        self.guard, self.waits = guard, Waits(residual)
        self.has_run = False  # DDP may yet refuse the hook
        self.forget_delivery()
        _install_step_hook()
        _followers.add(self)

    def start(self) -> None:
        """Once the hook has really run. It replaces that of an earlier wrapping of the model."""
        if not self.has_run:
            self.has_run = True
            ours = self.parameters.keys()
            for other in list(_followers):
                if ours <= other.parameters.keys() or ours >= other.parameters.keys():
                    _followers.discard(other)
            _followers.add(self)

    def forget_delivery(self) -> None:
        self._late: Callable[[], Late] | None = None
        self._served: WeakSet[Optimizer] = WeakSet()

    def note_delivery(self, positions: Tensor, density: float, joined: bool) -> None:
        """It counts once an optimizer takes it: a script may run several backwards a step."""
        self._late = functools.cache(functools.partial(self.waits.advance, positions, density))
        if joined and self.waits.in_use:  # the other ranks' optimizers will take it
            self._late()

    def catch_up(self, optimizer: Optimizer) -> None:
        if self._late is None or optimizer in self._served:
            return
        if getattr(optimizer, "found_inf", False):  # a fused step that the scaler has told to skip
            return
        self._served.add(optimizer)
        if layers := self._stepped_layers(optimizer):
            if optimizer not in self._catch_ups:
                self._catch_ups[optimizer] = CatchUp(self._residual)
            self._catch_ups[optimizer].apply(self._late(), layers)

    def _stepped_layers(self, optimizer: Optimizer) -> dict[int, Stepped]:
        layers = {}
        for group in optimizer.param_groups:
            ours = [p for p in group["params"] if id(p) in self._layer_of and p.grad is not None]
            for parameter, rule, names in _rules(optimizer, group, ours):
                index, state = self._layer_of[id(parameter)], optimizer.state[parameter]
                if lies_like(parameter, self._views[index]):
                    for name in names:  # as after loading a state saved in another memory format
                        if state[name].stride() != parameter.stride():
                            state[name] = torch.empty_like(parameter).copy_(state[name])
                    layers[index] = Stepped(rule, [parameter, *map(state.get, names)])
        return layers


def _layers_of_masters(masters: Sequence[Tensor], own: Sequence[Tensor]) -> dict[int, int]:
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


def _rules(
    optimizer: Optimizer, group: Group, parameters: list[Tensor]
) -> list[tuple[Tensor, Rule, tuple[str, ...]]]:
    """The parameters that have momentum, each with its rule and the names of its state."""
    kind = _known_kind(optimizer)
    parameters = [p for p in parameters if optimizer.state.get(p)]
    if not kind or not parameters or group["differentiable"] or group.get("amsgrad"):
        return []
    lr = float(group["lr"])
    if kind is SGD:
        decay = group["momentum"]
        rule = Rule(decay, lr, nesterov=bool(group["nesterov"]))
        return [(p, rule, ("momentum_buffer",)) for p in parameters] if 0 < decay < 1 else []

    beta1, beta2 = map(float, group["betas"])

    @functools.cache
    def adam_rule(step: float) -> Rule:
        correction = math.sqrt(1 - beta2**step)
        rate = lr * correction / (1 - beta1**step)
        return Rule(beta1, rate, beta2, group["eps"] * correction)

    steps = torch.stack([optimizer.state[p]["step"] for p in parameters]).tolist()
    taken = zip(parameters, steps, strict=True)
    return [(p, adam_rule(step), ("exp_avg", "exp_avg_sq")) for p, step in taken if step]


def _known_kind(optimizer: Optimizer) -> type[Optimizer] | None:
    """AdamW is an Adam. A subclass with its own `step` may do anything with the rates and state."""
    step = inspect.unwrap(type(optimizer).step)
    return next((kind for kind in (SGD, Adam) if step is inspect.unwrap(kind.step)), None)


_followers: WeakSet[Follower] = WeakSet()


@functools.cache
def _install_step_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _followers_of(stepped: set[int]) -> list[Follower]:
    return [one for one in _followers if not stepped.isdisjoint(one.parameters)]


@_disable_dynamo
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    stepped = set(map(id, parameters_of(optimizer)))
    has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
    for follower in _followers_of(stepped):
        hooks: Any = optimizer._optimizer_step_post_hooks
        if _after_step not in hooks.values():
            # First, because the script's own hooks may clamp, mask or copy the weights.
            hooks.move_to_end(optimizer.register_step_post_hook(_after_step).id, last=False)
        if follower.has_run:
            follower.guard.check_scaler()
        follower.guard.check_gradients(stepped)
        if not has_closure:
            follower.guard.note_applied(stepped)


@_disable_dynamo
def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    stepped = set(map(id, parameters_of(optimizer)))
    for follower in _followers_of(stepped):
        follower.guard.check_gradients(stepped)  # those of a closure
        follower.guard.note_applied(stepped)
        with torch.no_grad():
            follower.catch_up(optimizer)
