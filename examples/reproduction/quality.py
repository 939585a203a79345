"""The runs behind docs/quality.md, and its tables."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from reproduction.experiment import Experiment, Results, table

SEEDS = (0, 1, 2)
STUDENTS_T = {2: 12.71, 3: 4.30}  # for a 95% interval, by the number of seeds
MEGABITS = 100


class Workload(NamedTuple):
    task: str
    options: str = ""
    powersgd_density: float | None = None  # at which "auto" sends no more bytes than rank 1 does
    no_momentum: str = ""  # the nearest that PowerSGD can come to catching up

    def run(self, method: str, options: str = "", **changes: int) -> Experiment:
        return Experiment(self.task, method, f"{self.options} {options}".strip(), **changes)

    def seeds(self, method: str, options: str = "") -> list[Experiment]:
        return [self.run(method, options, seed=seed) for seed in SEEDS]


RESNET = Workload("resnet8-cifar10", "", 0.059, "--momentum 0 --no-nesterov --lr 0.8")
LSTM = Workload("lstm-wikitext2", "--local-clip 0 --clip 0.25 --lr 20", 0.053)
LOCAL_CLIP = Workload("lstm-wikitext2")
NCF = Workload("ncf-movielens", "", 0.074, "--betas 0 0.999")
TRANSFORMER = Workload("transformer-wikitext2", "", 0.0355, "--betas 0 0.999")
WORKLOADS = {
    "ResNet-8, Nesterov SGD": RESNET,
    "LSTM, SGD, clipped after backward": LSTM,
    "LSTM, SGD, `local_clip`": LOCAL_CLIP,
    "NCF, Adam, the paper's betas": NCF,
    "NCF, Adam, PyTorch's betas": Workload("ncf-movielens", "--betas 0.9 0.999 --lr 0.01"),
    "Transformer, AdamW": TRANSFORMER,
}
AGAINST_PEERS = {name: load for name, load in WORKLOADS.items() if load.powersgd_density}
THOUSANDTH = {name: w.seeds("auto", "--density 0.001") for name, w in list(WORKLOADS.items())[:3]}

BY_METHOD = {  # without SGD, "auto" is DEFT itself
    name: (load, ("auto", "deft" if load in (RESNET, LSTM) else "auto", "exdyna", "spardl"))
    for name, load in WORKLOADS.items()
    if load not in (LOCAL_CLIP, NCF)
}

SCALED = {
    "NCF on 8 ranks": [NCF.run(m, "--batch-size 256", ranks=8) for m in ("dense", "auto")],
    "ResNet-8, 11,000 steps": [RESNET.run(m, "--steps 11000") for m in ("dense", "auto")],
}

CNN = Workload("cnn-cifar10")
STRAINED = {
    "CNN, lr 0.1": (CNN, 0.01),
    "CNN, lr 0.14": (CNN._replace(options="--lr 0.14"), 0.01),
    "CNN, lr 0.18": (CNN._replace(options="--lr 0.18"), 0.01),
    "CNN, lr 0.1, density 0.1": (CNN, 0.1),
    "CNN, lr 0.1, density 0.5": (CNN, 0.5),
    "CNN, lr 0.1, Nesterov": (CNN._replace(options="--nesterov"), 0.01),
    "CNN, lr 0.03, momentum 0.99": (CNN._replace(options="--momentum 0.99 --lr 0.03"), 0.01),
    "CNN, lr 0.1, OneCycleLR": (CNN._replace(options="--schedule onecycle"), 0.01),
    "ResNet-8, lr 0.5, 300 steps": (RESNET._replace(options="--lr 0.5 --steps 300"), 0.01),
    "Transformer, lr 0.03, no warm-up": (
        TRANSFORMER._replace(options="--lr 0.03 --warmup 0 --steps 200"),
        0.01,
    ),
}


def _strained(load: Workload, density: float) -> list[list[Experiment]]:
    sparse = (load.seeds("auto", f"--density {density} {plain}") for plain in ("--plain", ""))
    return [load.seeds("dense"), *sparse]


def _peers(load: Workload) -> list[Experiment | None]:
    return [
        load.run("auto", f"--density {load.powersgd_density}"),
        load.run("powersgd"),
        load.run("powersgd", load.no_momentum) if load.no_momentum else None,
    ]


def _on_link(load: Workload, method: str) -> Experiment:
    return load.run(method, "--steps 50", megabits=MEGABITS)


TIMED = ("dense", "fp16", "powersgd", "auto")
EXPERIMENTS = [
    *(run for load in WORKLOADS.values() for m in ("dense", "auto") for run in load.seeds(m)),
    *(run for case in STRAINED.values() for runs in _strained(*case) for run in runs),
    *(run for runs in THOUSANDTH.values() for run in runs),
    *(run for load in AGAINST_PEERS.values() for run in _peers(load) if run),
    *(load.run("auto", "--plain") for load in WORKLOADS.values()),
    *(run for load, methods in BY_METHOD.values() for m in methods for run in load.seeds(m)),
    *(run for runs in SCALED.values() for run in runs),
    *(_on_link(load, method) for load in AGAINST_PEERS.values() for method in TIMED),
]


def _mean(results: Results, runs: Sequence[Experiment]) -> str:
    scores = list(map(results.final, runs))
    spread = f" ({min(scores):.1f}-{max(scores):.1f})" if len(scores) > 1 else ""
    return f"{statistics.fmean(scores):.1f}{spread}" if scores else ""


def _gap(results: Results, runs: Sequence[Experiment], references: Sequence[Experiment]) -> str:
    """The mean of the differences seed by seed, with its interval: in points, or in per cent."""
    if not runs:
        return ""
    pairs = [(results.final(a), results.final(b)) for a, b in zip(runs, references, strict=True)]
    relative = results.score_name(runs[0]) == "perplexity"
    gaps = [100 * (ours / theirs - 1) if relative else ours - theirs for ours, theirs in pairs]
    mean = statistics.fmean(gaps)
    error = math.dist(gaps, [mean] * len(gaps)) / math.sqrt(len(gaps) * (len(gaps) - 1))
    return f"{mean:+.1f} ± {STUDENTS_T[len(gaps)] * error:.1f}{'%' * relative}"


def _against_dense(results: Results) -> str:
    rows = []
    for name, load in WORKLOADS.items():
        dense, auto, least = load.seeds("dense"), load.seeds("auto"), THOUSANDTH.get(name, [])
        cells = (_mean(results, runs) for runs in (dense, [load.run("auto", "--plain")], auto))
        gaps = _gap(results, auto, dense), _mean(results, least), _gap(results, least, dense)
        rows.append([name, *cells, *gaps])
    return table(["Workload", "Dense", "Plain, one seed", "0.01", "Gap", "0.001", "Gap"], rows)


def _by_method(results: Results) -> str:
    rows = [
        [name, *(_gap(results, load.seeds(m), load.seeds("dense")) for m in methods)]
        for name, (load, methods) in BY_METHOD.items()
    ]
    return table(["Gap to dense at 0.01", "Default", "DEFT", "ExDyna", "SparDL"], rows)


def _under_strain(results: Results) -> str:
    rows = []
    for name, case in STRAINED.items():
        dense, plain, auto = _strained(*case)
        cells = (_mean(results, runs) for runs in (dense, plain, auto))
        rows.append([name, *cells, _gap(results, auto, plain)])
    return table(["Setting", "Dense", "Plain", "Default", "Default against plain"], rows)


def _against_powersgd(results: Results) -> str:
    def cell(run: Experiment | None) -> str:
        return (
            f"{results.final(run):.1f} at {results.typical(run, 'bytes') / 1e3:.1f} kB"
            if run
            else ""
        )

    rows = [[name, *map(cell, [w.run("auto"), *_peers(w)])] for name, w in AGAINST_PEERS.items()]
    header = ["Workload", "0.01", "Equal bytes", "PowerSGD", "PowerSGD, momentum cancelled"]
    return table(header, rows)


def _steps_to_quality(results: Results, runs: list[Experiment], dense: list[Experiment]) -> float:
    """The first test at which the runs' mean is within 1 point, or 2%, of dense's final score."""
    curves = [results.series(run, "score") for run in runs]
    goal = statistics.fmean(map(results.final, dense))
    lower_is_better = results.score_name(runs[0]) == "perplexity"
    for step in curves[0]:
        score = statistics.fmean(curve[step] for curve in curves)
        if score <= 1.02 * goal if lower_is_better else score >= goal - 1:
            return step
    return math.inf


def _time_to_quality(results: Results) -> str:
    def cell(steps: float, run: Experiment, *parts: str) -> str:
        seconds = sum(results.typical(run, f"{part}_seconds") for part in parts)
        total = f"{steps * seconds:.0f} s" if steps < math.inf else "never"
        return f"{total} ({1000 * seconds:.0f} ms)"

    rows = []
    for name, load in AGAINST_PEERS.items():
        dense = load.seeds("dense")
        steps = dict.fromkeys(["dense", "fp16"], _steps_to_quality(results, dense, dense))
        steps["powersgd"] = min(
            _steps_to_quality(results, [run], dense[:1]) for run in _peers(load)[1:] if run
        )
        steps["auto"] = _steps_to_quality(results, load.seeds("auto"), dense)
        parts = "compute", "selection", "exchange"
        cells = [cell(steps[method], _on_link(load, method), *parts) for method in TIMED]
        rows.append([name, *cells, cell(steps["dense"], _on_link(load, "dense"), "compute")])
    return table(["Workload", "Dense", "fp16", "PowerSGD", "0.01", "No exchange"], rows)


def tables(results: Results) -> dict[str, str]:
    scaled = [[name, *(_mean(results, [run]) for run in runs)] for name, runs in SCALED.items()]
    made = {
        "Against dense": _against_dense(results),
        "By method": _by_method(results),
        "Other scales": table(["Run", "Dense", "0.01"], scaled),
        "Under strain": _under_strain(results),
        "Against PowerSGD": _against_powersgd(results),
    }
    if results.is_done(_on_link(RESNET, "auto")):
        made["Time to quality"] = _time_to_quality(results)
    return made
