"""Following the optimizers that step a hooked model.

PyTorch's global step hook finds them, so one that is wrapped or replaced in mid-run is followed
too. An optimizer's settings are only ever read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsegrad.core.averager import Averager
from sparsegrad.core.delays import Delayed
from sparsegrad.optimizers.catchup import CatchUp, Stepped, lies_like
from sparsegrad.optimizers.families import family_of
from sparsegrad.optimizers.groups import parameters_of
from sparsegrad.optimizers.guards import LoopGuard
from sparsegrad.optimizers.masters import layers_of_masters
from sparsegrad.profiling import stage


class Follower:
    """One hook's part in the steps of any optimizer that holds some of its parameters."""

    def __init__(
        self, averager: Averager, own: Sequence[Tensor], passed: Sequence[Tensor], guard: LoopGuard
    ) -> None:
        """`own` are the model's layers in the residual's order, and `passed` the optimizers'."""
        index = {id(parameter): i for i, parameter in enumerate(own)}
        # An optimizer that was passed and has none of the model's own steps master copies of them.
        masters = passed if index.keys().isdisjoint(map(id, passed)) else []
        self.parameters = {id(parameter): parameter for parameter in (*own, *masters)}
        self._layer_of = index | layers_of_masters(masters, own)
        self._residual, self._delays = averager.residuals, averager.delays
        self._views = list(self._residual.by_name().values())
        self._catch_ups: WeakKeyDictionary[Optimizer, CatchUp] = WeakKeyDictionary()
        self.guard = guard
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
        self._delayed: Callable[[], Delayed] | None = None
        self._served: WeakSet[Optimizer] = WeakSet()

    def note_delivery(self, positions: Tensor, density: float, joined: bool) -> None:
        """It counts once an optimizer takes it: a script may run several backwards a step."""
        self._delayed = functools.cache(functools.partial(self._delays.advance, positions, density))
        if joined and self._delays.in_use:  # the other ranks' optimizers will take it
            self._delayed()

    def catch_up(self, optimizer: Optimizer) -> None:
        if self._delayed is None or optimizer in self._served:
            return
        if getattr(optimizer, "found_inf", False):  # a fused step that the scaler has told to skip
            return
        self._served.add(optimizer)
        if layers := self._stepped_layers(optimizer):
            if optimizer not in self._catch_ups:
                self._catch_ups[optimizer] = CatchUp(self._residual)
            self._catch_ups[optimizer].apply(self._delayed(), layers)

    def _stepped_layers(self, optimizer: Optimizer) -> dict[int, Stepped]:
        if (family := family_of(optimizer)) is None:
            return {}
        layers = {}
        for group in optimizer.param_groups:
            ours = [p for p in group["params"] if id(p) in self._layer_of and p.grad is not None]
            ours = [p for p in ours if optimizer.state.get(p)]
            if not ours or group["differentiable"]:
                continue
            for parameter, rule in family.rules(optimizer, group, ours).items():
                index, state = self._layer_of[id(parameter)], optimizer.state[parameter]
                if lies_like(parameter, self._views[index]):
                    for name in family.STATE:  # as after loading a state of another memory format
                        if state[name].stride() != parameter.stride():
                            state[name] = torch.empty_like(parameter).copy_(state[name])
                    layers[index] = Stepped(rule, [parameter, *map(state.get, family.STATE)])
        return layers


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
        with torch.no_grad(), stage("catch_up"):
            follower.catch_up(optimizer)
