"""One run of `train.py` at the small preset, and its results."""

import json
import statistics
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from records import METRICS, SETTINGS, read_run

SCORES = ("accuracy", "perplexity", "hit_rate")


@dataclass(frozen=True)
class Experiment:
    task: str
    method: str
    options: str = ""
    ranks: int = 2
    seed: int = 0
    megabits: int | None = None  # the link's rate a second, if it is limited

    @property
    def words(self) -> list[str]:
        line = f"--task {self.task} --method {self.method} {self.options} --seed {self.seed}"
        return [*line.split(), "--preset", "small"]

    @property
    def name(self) -> str:
        link = f"{self.megabits}mbit" if self.megabits else ""
        parts = f"{self.task} {self.method} {self.options} p{self.ranks} seed{self.seed} {link}"
        return "_".join(parts.replace("--", "").split())


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read = cache(read_run)

    def is_done(self, experiment: Experiment) -> bool:
        folder = self.folder / experiment.name
        if not (folder / METRICS).exists():
            return False
        steps = json.loads((folder / SETTINGS).read_text())["steps"]
        return (folder / METRICS).read_bytes().count(b"\n") == steps

    def settings(self, experiment: Experiment) -> dict[str, Any]:
        return self._read(self.folder / experiment.name)[0]

    def series(self, experiment: Experiment, metric: str) -> dict[int, float]:
        """By step, wherever it was logged. "score" is the task's own."""
        lines = self._read(self.folder / experiment.name)[1]
        metric = self.score_name(experiment) if metric == "score" else metric
        logged = {line["step"]: line[metric] for line in lines if metric in line}
        unit = 100 if metric in ("accuracy", "hit_rate", "ndcg") else 1
        return {step: float("nan") if x is None else unit * x for step, x in logged.items()}

    def score_name(self, experiment: Experiment) -> str:
        last = self._read(self.folder / experiment.name)[1][-1]
        return next(name for name in SCORES if name in last)

    def final(self, experiment: Experiment, metric: str = "score") -> float:
        return list(self.series(experiment, metric).values())[-1]

    def typical(self, experiment: Experiment, metric: str) -> float:
        """The mean over the run's second half."""
        values = list(self.series(experiment, metric).values())
        return statistics.fmean(values[len(values) // 2 :])


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)
