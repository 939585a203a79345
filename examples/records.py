"""A run's folder: its settings, its metrics and its checkpoint. Only rank 0 touches it."""

import json
import math
import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
lazy from torch.utils.tensorboard import SummaryWriter  # it takes seconds to import

SETTINGS, METRICS, CHECKPOINT = "settings.json", "metrics.jsonl", "checkpoint.pt"


class Records:
    """Every rank makes the same calls."""

    def __init__(self, folder: Path, settings: dict[str, Any], resume: bool) -> None:
        self._folder, self._writes = folder, dist.get_rank() == 0
        self._board: Any = None
        # NCCL would pass whole checkpoints through rank 0's GPU.
        self._group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        if not self._writes:
            return
        if (folder / SETTINGS).exists():
            if not resume:
                raise FileExistsError(f"{folder} holds a run: pass --resume, or another --output")
            before = json.loads((folder / SETTINGS).read_text())
            for name, value in json.loads(json.dumps(settings)).items():
                if before.get(name) != value:
                    raise ValueError(
                        f"the run in {folder} has {name} {before.get(name)}, not {value}"
                    )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SETTINGS).write_text(json.dumps(settings) + "\n")

    def start(self, tensorboard: bool) -> dict[str, Any] | None:
        """What this rank saved last, if anything. Metrics from after that are dropped."""
        saved = self._read_checkpoint() if self._writes else None
        if self._writes:
            with (self._folder / METRICS).open("a") as metrics:
                metrics.truncate(min(metrics.tell(), saved["metrics_bytes"]) if saved else 0)
        if self._writes and tensorboard:
            first_step = saved["shared"]["step"] + 1 if saved else 1
            self._board = SummaryWriter(str(self._folder), purge_step=first_step)

        shared, own = [saved and saved["shared"]], [{}]
        dist.broadcast_object_list(shared, src=0, group=self._group)
        if not shared[0]:
            return None
        dist.scatter_object_list(own, saved and saved["ranks"], src=0, group=self._group)
        return shared[0] | own[0]

    def _read_checkpoint(self) -> dict[str, Any] | None:
        path = self._folder / CHECKPOINT
        try:
            return torch.load(path, map_location="cpu") if path.exists() else None
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if self._writes:
            in_json = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
            with (self._folder / METRICS).open("a") as file:
                file.write(json.dumps({"step": step, **in_json}) + "\n")
            for name, value in metrics.items() if self._board else ():
                self._board.add_scalar(name, value, step)

    def save(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        """`shared` is rank 0's. One file holds all ranks' parts, so they are always of one step."""
        ranks = [None] * dist.get_world_size() if self._writes else None
        dist.gather_object(
            tree_map_only(torch.Tensor, torch.Tensor.cpu, own), ranks, group=self._group
        )
        if self._writes:
            logged = (self._folder / METRICS).stat().st_size
            unfinished = self._folder / f"{CHECKPOINT}.part"
            torch.save({"shared": shared, "ranks": ranks, "metrics_bytes": logged}, unfinished)
            unfinished.replace(self._folder / CHECKPOINT)
            if self._board:
                self._board.flush()


def read_run(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A run's settings, and its metrics by step."""
    lines = (folder / METRICS).read_text().splitlines()
    return json.loads((folder / SETTINGS).read_text()), list(map(json.loads, lines))
