"""`Averager`: the sparse mean of tensors over the ranks, and the state that it keeps."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sparsegrad import checks, methods, ops
from sparsegrad.comm.exchange import Exchange
from sparsegrad.comm.group import connect
from sparsegrad.core import checkpoint
from sparsegrad.core.agreement import require_same_lines
from sparsegrad.core.delays import Delays
from sparsegrad.core.residual import Residual
from sparsegrad.core.settings import Settings
from sparsegrad.core.stats import Stats
from sparsegrad.core.stepper import Gradients, Outcome, Stepper
from sparsegrad.core.tensors import Signature
from sparsegrad.methods import Method, SumTopK
from sparsegrad.ops.buffers import Buffers


class Averager:
    """Replaces tensors by a sparse part of their mean over the ranks, and keeps the rest for later.

    Make it on every rank, with the same arguments.

    Args:
        named_tensors: The names, shapes, dtypes and device of what will be averaged.
        group: The process group. `None` is the default one.
        always_dense: The names of tensors to average in full in every call.
        context: Any text that the ranks must share. They compare it with the other options.

    `sparsegrad.register` describes the other arguments.
    """

    def __init__(
        self,
        named_tensors: Mapping[str, Tensor],
        *,
        group: ProcessGroup | Exchange | None = None,
        method: str | Method = "auto",
        density: float = 0.01,
        warmup_steps: int = 0,
        local_clip: float | None = None,
        wire_dtype: torch.dtype | None = None,
        always_dense: Collection[str] = (),
        context: str = "",
    ) -> None:
        density = checks.fraction("density", density)
        settings = Settings(methods.resolve(method), warmup_steps, local_clip, wire_dtype, context)
        self._signature = Signature(named_tensors, always_dense)
        self._signature_is_agreed = False
        self.exchange = connect(group, self._signature.device)
        settings.method.check(self.exchange.ranks)
        self.residuals = Residual(self._signature.layers, self._signature.device)
        self.delays = Delays(self.residuals)
        self._stepper = Stepper(self.exchange, settings, density)
        self.stats.dense_parameters = tuple(self._signature.dense)

    @property
    def density(self) -> float:
        """The share of the entries in a step. Set it between steps, alike on all ranks."""
        return self._stepper.density

    @density.setter
    def density(self, density: float) -> None:
        self._stepper.density = checks.fraction("density", density)

    @property
    def stats(self) -> Stats:
        return self._stepper.stats

    @torch.inference_mode()  # in which any tensor may be changed in place
    def average(self, tensors: Iterable[Tensor]) -> None:
        """Takes one tensor for each name, in order, and changes them in place. On every rank.

        If any rank's tensors are not as described, all ranks raise and nothing changes.
        """
        self._agree_on_signature()
        try:
            named = self._signature.check(tensors)
        except TypeError, ValueError:
            self._stepper.refuse(len(self._signature.templates))
            raise
        with self._signature.as_gradients(named) as gradients:
            self.average_buckets(gradients)

    def average_buckets(self, gradients: Gradients) -> Outcome:
        """The same step for an adapter, which lays out and checks the tensors itself."""
        residual = self.residuals.flat
        buffers = Buffers(ops.for_device(residual.device), residual, gradients.buckets)
        return self._stepper.run(gradients, buffers)

    def residual(self, name: str) -> Tensor:
        """A copy of what this rank has yet to send of a tensor, in float32."""
        if name in self._signature.layers:
            return self.residuals.of(name).clone()
        if name in self._signature.dense:
            template = self._signature.dense[name]
            return torch.zeros_like(template, dtype=torch.float32, device=self._signature.device)
        raise ValueError(f"this Averager has no tensor called {name!r}")

    def residual_norm(self) -> float:
        """The L2 norm of this rank's whole residual. It reads the residual once."""
        return self.residuals.norm()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, which resumes bit for bit. It does not communicate."""
        return self._pack(self.exchange.rank, self.residuals.flat, self._stepper.memory)

    def full_state_dict(self, timeout: float = 30) -> dict[str, Any]:
        """One state for all ranks, which resumes at any world size with nothing lost.

        Every rank must call it. It raises if any comes over `timeout` seconds after rank 0.
        """
        if not self.exchange.everyone_came(f"full state {self._stepper.steps}", timeout):
            raise RuntimeError(
                "sparsegrad: full_state_dict() must be called on every rank, even if only one "
                "saves the result. Rank 0 gave up waiting for the others; if they are only slow, "
                "pass a longer timeout."
            )
        self._agree_on_signature()
        mean = self.residuals.flat / self.exchange.ranks
        self.exchange.all_reduce([mean])
        return self._pack(None, mean, memory={})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` or `full_state_dict` gave. Call it on every rank.

        A state that does not fit raises ValueError and changes nothing.
        """
        saved = checkpoint.unpack(state, self.residuals.templates)
        for name, residual in self.residuals.by_name().items():
            residual.copy_(saved.residual[name].detach())
        method, here = self._stepper.settings.method, (self.exchange.rank, self.exchange.ranks)
        summing = type(method) if isinstance(method, SumTopK) else SumTopK  # it may be a subclass
        saved_class = saved.method.partition("(")[0]
        if saved.rank is not None and saved_class in (SumTopK.__name__, summing.__name__):
            SumTopK.inherit(self.residuals.flat, (saved.rank, saved.ranks), here)
        is_ours = (saved.rank, saved.ranks, saved.method) == (*here, method.describe())
        self._restart(saved.steps, saved.memory if is_ours else {}, saved.delays)
        self.density = saved.density

    def reset(self) -> None:
        """Zeroes the residual and goes back to step 0, as for new weights. On every rank."""
        self.residuals.flat.zero_()
        self._restart(steps=0, memory={}, delays={})

    def _agree_on_signature(self) -> None:
        """The size of every later message depends on it."""
        if not self._signature_is_agreed:
            require_same_lines(self.exchange, "the tensors", self._signature.describe())
            self._signature_is_agreed = True

    def _restart(self, steps: int, memory: dict[str, Any], delays: Mapping[str, Tensor]) -> None:
        stepper = self._stepper
        stepper.steps, stepper.memory, stepper.forgot = steps, memory, not memory
        self.delays.load(delays)

    def _pack(self, rank: int | None, residual: Tensor, memory: dict[str, Any]) -> dict[str, Any]:
        saved = checkpoint.Saved(
            rank=rank,
            ranks=self.exchange.ranks,
            method=self._stepper.settings.method.describe(),
            steps=self._stepper.steps,
            density=self.density,
            residual=self.residuals.by_name(residual),
            memory=memory,
            delays=self.delays.by_name(),
        )
        return checkpoint.pack(saved)
