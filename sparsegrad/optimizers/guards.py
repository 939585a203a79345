"""Two habits of training loops that would corrupt the residual without a word."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler
from torch.utils.hooks import RemovableHandle

from sparsegrad.ops.interface import upload
from sparsegrad.ops.layout import Layout

_UNKNOWN_SCALER = (
    "sparsegrad: this optimizer is stepped by a GradScaler that the hook was not given, so the "
    "residual would mix loss scales. Pass it as sparsegrad.register(..., grad_scaler=scaler), or "
    "set state.grad_scaler = scaler."
)
_THROWN_AWAY = (
    "sparsegrad: the gradients of a backward pass were cleared without an optimizer step, but most "
    "of that pass is in the residual and would leak into later steps. Run the forward and backward "
    "of such a pass (a GAN's generator pass, a probe) under ddp.no_sync(). To skip a batch, decide "
    "before backward; to contain a bad one, pass local_clip. If the script does apply those "
    "gradients, in a way of its own, pass allow_cleared_gradients=True."
)


class LoopGuard:
    """Stops an optimizer before it applies a gradient that either habit has spoiled.

    A sparse step makes its parameters *unapplied*, until their optimizer steps. One whose gradient
    is found cleared before that has been *thrown away*. Parameters go by their `id`.

    The guard is also the DDP model's forward pre-hook.
    """

    def __init__(self, parameters: Iterable[Tensor] = (), scaler: GradScaler | None = None) -> None:
        self.scaler = scaler
        self._parameters = {
            id(parameter): parameter for parameter in parameters if parameter.numel()
        }
        self._unapplied: set[int] = set()
        self._thrown_away: set[int] = set()
        self._scale_then = 1.0
        self._hooks: list[RemovableHandle] = []
        self._last_entries: tuple[Layout, list[Tensor]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopGuard, ()  # a copy of a DDP model has no communication hook to guard

    def loss_scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def check_scaler(self) -> None:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not GradScaler.step.__code__:
            frame = frame.f_back
        caller = frame and frame.f_locals["self"]
        if caller and caller.is_enabled() and caller is not self.scaler:
            raise RuntimeError(_UNKNOWN_SCALER)

    def forget(self) -> None:
        self._unapplied.clear()
        self._thrown_away.clear()

    def note_sparse_step(self, used: Iterable[int], loss_scale: float) -> None:
        self._unapplied |= (self._parameters.keys() & used) - self._thrown_away
        self._scale_then = loss_scale

    def note_nonfinite_step(self) -> None:
        self._unapplied.clear()  # the script is right to skip it, with all that it has accumulated

    def note_applied(self, stepped: set[int]) -> None:
        self._unapplied -= stepped

    def check_gradients(self, stepped: set[int]) -> None:
        """For an optimizer with these parameters. Clearing only some of them is its own affair."""
        waiting = self._unapplied & stepped
        if self._thrown_away & stepped or (waiting and all(map(self._is_plainly_cleared, waiting))):
            self.forget()
            raise RuntimeError(_THROWN_AWAY)

    @_disable_dynamo
    def __call__(self, module: object, inputs: object) -> None:
        # Loops clear gradients on either side of forward, so look when the next one arrives.
        if self._unapplied and not self._hooks:
            trainable = (p for p in self._parameters.values() if p.requires_grad)
            self._hooks = [p.register_hook(self._before_first_gradient) for p in trainable]

    def _before_first_gradient(self, gradient: Tensor) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._unapplied and self.loss_scale() < self._scale_then:
            self._unapplied.clear()  # the scaler skipped that step, for another model's overflow
        cleared = set(filter(self._is_cleared, self._unapplied))
        self._unapplied -= cleared
        self._thrown_away |= cleared

    def _is_plainly_cleared(self, parameter: int) -> bool:
        """For a check in every step, which is not worth a wait for a GPU."""
        gradient = self._parameters[parameter].grad
        return gradient is None or (gradient.is_cpu and self._is_cleared(parameter))

    # A sparse step may deliver only zeros to a parameter. To tell that from a cleared gradient,
    # `mark` makes the last entry -0.0 if it is zero, and `_is_cleared` looks for +0.0 there.

    def mark(self, buckets: Sequence[Tensor], layout: Layout) -> None:
        if self._last_entries is None or self._last_entries[0] is not layout:
            length, _, number, at = layout.places[layout.sizes > 0].unbind(1)
            by_bucket = ((at + length - 1)[number == i] for i in range(len(buckets)))
            self._last_entries = layout, [upload(last, layout.device) for last in by_bucket]
        for bucket, last in zip(buckets, self._last_entries[1], strict=True):
            bucket.index_copy_(0, last, torch.rsub(bucket.index_select(0, last), 0).neg_())

    def _is_cleared(self, parameter: int) -> bool:
        gradient = self._parameters[parameter].grad
        if gradient is None:
            return True
        last = gradient[(-1,) * gradient.dim()].item()
        return last == 0 and math.copysign(1, last) > 0 and not gradient.any()
