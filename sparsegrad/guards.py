"""Two habits of training loops that would corrupt the residual without a word."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler
from torch.utils.hooks import RemovableHandle

_UNKNOWN_SCALER = (
    "sparsegrad: this optimizer is stepped by a GradScaler that the hook was not given, so the "
    "residual would mix loss scales. Pass it: sparsegrad.register(..., grad_scaler=scaler)."
)
_THROWN_AWAY = (
    "sparsegrad: the gradients of a backward pass were cleared without an optimizer step, but most "
    "of that pass is in the residual and would leak into later steps. Run the forward and backward "
    "of such a pass (a GAN's generator pass, a probe) under ddp.no_sync(). To skip a batch, decide "
    "before backward; to contain a bad one, pass local_clip."
)


class LoopGuard:
    """Stops the optimizer before it applies a gradient that either habit has spoiled.

    It is also the DDP model's forward pre-hook. A loop that steps after each backward costs it
    nothing for each parameter.
    """

    def __init__(self, parameters: Sequence[Tensor] = (), scaler: GradScaler | None = None) -> None:
        self._parameters, self._scaler = parameters, scaler
        self._hooks: list[RemovableHandle] = []
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return LoopGuard, ()  # a copy of a DDP model has no communication hook to guard

    def forget(self) -> None:
        self._thrown_away = False
        self.after_optimizer_step()

    def loss_scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def after_sparse_step(self, loss_scale: float) -> None:
        self._unapplied_at_scale: float | None = loss_scale

    def after_optimizer_step(self) -> None:
        self._unapplied_at_scale = None
        self._remove_hooks()

    def before_optimizer_step(self) -> None:
        scaler = _calling_scaler()
        if scaler is not None and scaler.is_enabled() and scaler is not self._scaler:
            raise RuntimeError(_UNKNOWN_SCALER)
        if self._thrown_away:
            self.forget()
            raise RuntimeError(_THROWN_AWAY)

    @_disable_dynamo
    def __call__(self, module: object, inputs: object) -> None:
        # Loops clear gradients on either side of forward, so look when the next one arrives.
        if self._unapplied_at_scale is not None and not self._hooks and not self._thrown_away:
            trainable = (p for p in self._parameters if p.requires_grad)
            self._hooks = [p.register_hook(self._before_gradient) for p in trainable]

    def _before_gradient(self, gradient: Tensor) -> None:
        self._remove_hooks()
        # A scale that fell means the scaler skipped a sound step, for an overflow in another model.
        if self._unapplied_at_scale is None or self.loss_scale() < self._unapplied_at_scale:
            self._unapplied_at_scale = None
        elif all(_is_cleared(p.grad) for p in self._parameters):
            self._thrown_away, self._unapplied_at_scale = True, None

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _is_cleared(gradient: Tensor | None) -> bool:
    return gradient is None or not (gradient.any() or gradient.signbit().any())


def _calling_scaler() -> GradScaler | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]
