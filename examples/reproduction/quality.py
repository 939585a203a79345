"""The runs behind docs/quality.md, and its tables."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from reproduction.experiment import Experiment, Results, table

SEEDS = (0, 1, 2)
STUDENTS_T = {2: 12.71, 3: 4.30}  # for a 95% interval, by the number of seeds
BUDGETS = (160, 400, 1000)  # dense's bytes over ours


class Workload(NamedTuple):
    task: str
    batch: int  # over all ranks
    options: str = ""
    densities: tuple[float, ...] = (0.0136, 0.0048, 0.0017)  # that keep within each budget

    def run(self, method: str, options: str = "", ranks: int = 8, seed: int = 0) -> Experiment:
        words = f"{self.options} --batch-size {self.batch // ranks} {options}".strip()
        return Experiment(self.task, method, words, ranks, seed)

    def seeds(self, method: str, options: str = "", ranks: int = 8) -> list[Experiment]:
        return [self.run(method, options, ranks, seed) for seed in SEEDS]

    def within(self, budget: int, ranks: int = 8) -> list[Experiment]:
        return self.seeds("auto", f"--density {self.densities[BUDGETS.index(budget)]}", ranks)


RESNET = Workload("resnet8-cifar10", 64, densities=(0.0133, 0.0045, 0.001))
TRANSFORMER = Workload("transformer-wikitext2", 32)
WORKLOADS = {
    "ResNet-8, Nesterov SGD": RESNET,
    "LSTM, SGD with clipping": Workload("lstm-wikitext2", 32, "--local-clip 0 --clip 0.25 --lr 20"),
    "NCF, Adam": Workload("ncf-movielens", 2048, "--betas 0.9 0.999 --lr 0.01"),
    "Transformer, AdamW": TRANSFORMER,
}
HELD_OUT = Workload("vgg16-cifar10", 64)  # nothing was tuned on it


class Comparison(NamedTuple):
    name: str
    dense: list[Experiment]
    sparse: list[Experiment]


def _compare(name: str, budget: int, ranks: int, seeds: int) -> Comparison:
    load = WORKLOADS[name]
    return Comparison(
        name, load.seeds("dense", "", ranks)[:seeds], load.within(budget, ranks)[:seeds]
    )


AGAINST_DENSE = {
    "On eight ranks": [_compare(name, 160, 8, seeds=3) for name in WORKLOADS],
    "With fewer bytes": [_compare(name, b, 8, seeds=1) for b in BUDGETS[1:] for name in WORKLOADS],
    "On other numbers of ranks": [
        *(_compare(name, 160, 2, seeds=1) for name in WORKLOADS),
        _compare("Transformer, AdamW", 160, 16, seeds=1),
    ],
    "Held out": [Comparison("VGG-16, SGD", [HELD_OUT.run("dense")], HELD_OUT.within(160)[:1])],
}


def _rates(method: str, options: str, *rates: float) -> list[Experiment]:
    return [TRANSFORMER.run(method, f"{options} --lr {rate}".strip()) for rate in rates]


# For each setting of a method, the runs from which its best is taken.
PEERS = {
    ("PowerSGD", "rank 1"): _rates("powersgd", "--betas 0 0.999", 0.002, 0.004, 0.008),
    ("DeMo", "32 entries a chunk"): _rates("demo", "", 0.004, 0.008, 0.016),
    ("DeMo", "8 entries a chunk"): _rates("demo", "--demo-topk 8", 0.008),
    ("DiLoCo", "10 inner steps"): _rates("diloco", "--inner-steps 10", 0.002, 0.004, 0.008),
    ("DiLoCo", "50 inner steps"): _rates("diloco", "", 0.004, 0.008, 0.016),
    **{("sparsegrad", f"within 1/{b}"): TRANSFORMER.within(b)[:1] for b in BUDGETS},
}

CNN = Workload("cnn-cifar10", 64)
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


def _strained(load: Workload, density: float) -> tuple[list[Experiment], list[Experiment]]:
    return load.seeds("dense", ranks=2), load.seeds("auto", f"--density {density}", ranks=2)


EXPERIMENTS = [
    *(run for rows in AGAINST_DENSE.values() for row in rows for run in row.dense + row.sparse),
    *(run for runs in PEERS.values() for run in runs),
    *(run for case in STRAINED.values() for runs in _strained(*case) for run in runs),
]


def _mean(results: Results, runs: Sequence[Experiment]) -> str:
    scores = list(map(results.final, runs))
    spread = f" ({min(scores):.1f}-{max(scores):.1f})" if len(scores) > 1 else ""
    return f"{statistics.fmean(scores):.1f}{spread}"


def _gap(results: Results, runs: Sequence[Experiment], references: Sequence[Experiment]) -> str:
    """The mean of the differences seed by seed, with its interval: in points, or in per cent."""
    pairs = [(results.final(a), results.final(b)) for a, b in zip(runs, references, strict=True)]
    relative = results.score_name(runs[0]) == "perplexity"
    gaps = [100 * (ours / theirs - 1) if relative else ours - theirs for ours, theirs in pairs]
    interval = ""
    if len(gaps) > 1:
        interval = f" ± {STUDENTS_T[len(gaps)] * statistics.stdev(gaps) / math.sqrt(len(gaps)):.1f}"
    return f"{statistics.fmean(gaps):+.1f}{interval}{'%' * relative}"


def share_of_bytes(results: Results, run: Experiment) -> float:
    """What a rank sent over the whole run, as a share of a ring all-reduce of float32."""
    dense = 8 * results.settings(run)["parameters"] * (run.ranks - 1) / run.ranks
    return statistics.fmean(results.series(run, "bytes").values()) / dense


def best_of_peers(results: Results) -> dict[tuple[str, str], Experiment]:
    return {setting: min(runs, key=results.final) for setting, runs in PEERS.items()}


def _bytes(results: Results, run: Experiment) -> str:
    return f"1/{1 / share_of_bytes(results, run):,.0f}"


def _scores(results: Results, dense: list[Experiment], sparse: list[Experiment]) -> list[str]:
    return [_mean(results, dense), _mean(results, sparse), _gap(results, sparse, dense)]


def tables(results: Results) -> dict[str, str]:
    made, scores = {}, ["Dense", "sparsegrad", "Gap"]
    for title, comparisons in AGAINST_DENSE.items():
        rows = [
            [name, sparse[0].ranks, _bytes(results, sparse[0]), *_scores(results, dense, sparse)]
            for name, dense, sparse in comparisons
        ]
        made[title] = table(["Workload", "Ranks", "Bytes", *scores], rows)
    rows = [
        [*setting, results.settings(run)["lr"], _bytes(results, run), _mean(results, [run])]
        for setting, run in best_of_peers(results).items()
    ]
    made["Against peers"] = table(
        ["Method", "Setting", "Learning rate", "Bytes", "Perplexity"], rows
    )
    rows = [[name, *_scores(results, *_strained(*case))] for name, case in STRAINED.items()]
    return made | {"Under strain": table(["Setting", *scores], rows)}
