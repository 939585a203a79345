"""The ways to exchange gradients that `train.py --method` offers, behind one interface."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import sparsegrad

BASELINES = ("dense", "fp16", "powersgd")
ONE_BUCKET_MB = 2**20


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


class Hook(Protocol):
    ddp: nn.Module  # the model, in DDP if the method uses it

    def last_step(self) -> dict[str, Any]:
        """Metrics of the backward that has just returned."""

    def update(self, optimizer: Optimizer, step: int) -> dict[str, Any]:
        """Takes that step, counted from 1. Returns any metrics that replace the backward's."""
        optimizer.step()
        return {}

    def agreed_weights(self) -> AbstractContextManager[None]:
        """Within it, the model has the same weights on all ranks."""
        return nullcontext()

    def residual_norm(self) -> float: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class SparseHook(Hook):
    def __init__(self, model: nn.Module, optimizer: Any, **options: Any) -> None:
        self.ddp = DistributedDataParallel(model)
        self.state = sparsegrad.register(self.ddp, optimizer, **options)
        self.residual_norm = self.state.residual_norm
        self.state_dict, self.load_state_dict = self.state.state_dict, self.state.load_state_dict

    def last_step(self) -> dict[str, Any]:
        last = self.state.stats.last
        return {
            "density": last.density,
            "bytes": last.bytes_sent,
            "most_chosen": last.most_chosen,
            "rounds": last.rounds,
            "selection_seconds": last.selection_seconds,
            "exchange_seconds": last.exchange_seconds,
        }


class BaselineHook(Hook):
    """One of PyTorch's hooks. They keep no accounts, so this works out a ring all-reduce's bytes.

    Its exchange time is what backward waits after the last bucket, compression included.
    """

    POWERSGD_STATE = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")

    def __init__(self, model: nn.Module, name: str, rank: int, local_clip: float | None) -> None:
        # PowerSGD can hang Gloo with several buckets, and a local clip needs the whole gradient.
        whole = name == "powersgd" or local_clip
        self.ddp = DistributedDataParallel(model, bucket_cap_mb=ONE_BUCKET_MB if whole else None)
        self._name, self._local_clip = name, local_clip
        self._entries = sum(parameter.numel() for parameter in model.parameters())
        self._powersgd = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        self._last_bucket_at = 0.0
        self.ddp.register_comm_hook(None, self._exchange)

    def _exchange(self, _: None, bucket: dist.GradBucket) -> Future[Tensor]:
        if self._local_clip:
            bucket.buffer().mul_((self._local_clip / bucket.buffer().norm()).clamp(max=1))
        if bucket.is_last():
            self._last_bucket_at = clock()
        if self._name == "powersgd":
            self._powersgd.total_numel_after_compression = 0
            return powerSGD_hook.powerSGD_hook(self._powersgd, bucket)
        if self._name == "fp16":
            return default_hooks.fp16_compress_hook(None, bucket)
        return default_hooks.allreduce_hook(None, bucket)

    def last_step(self) -> dict[str, Any]:
        values, ranks = self._powersgd.total_numel_after_compression, dist.get_world_size()
        size = (values or self._entries) * (2 if self._name == "fp16" else 4)
        return {
            "density": (values or self._entries) / self._entries,
            "bytes": 2 * size * (ranks - 1) // ranks,
            "selection_seconds": 0.0,
            "exchange_seconds": clock() - self._last_bucket_at,
        }

    def residual_norm(self) -> float:
        return float(self._powersgd.error_dict[0].norm()) if self._powersgd.error_dict else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._powersgd, name) for name in self.POWERSGD_STATE}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._powersgd.iter = saved["iter"]
        for name in self.POWERSGD_STATE[1:]:
            moved = {bucket: kept.to(self.ddp.device) for bucket, kept in saved[name].items()}
            setattr(self._powersgd, name, moved)
