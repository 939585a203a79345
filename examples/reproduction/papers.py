"""The runs behind docs/papers.md, and its tables."""

from reproduction.experiment import Experiment, Results, table

RESNET, LSTM, NCF = MAIN_TASKS = ("resnet18-cifar10", "lstm-wikitext2", "ncf-movielens")
SPARDL_TASKS = ("vgg16-cifar10", "resnet20-cifar10", "vgg19-cifar100", "lstm-imdb")
BASELINES = ("dense", "fp16", "powersgd")
METHODS = ("deft", "exdyna", "spardl", "topk", "cltk", "threshold")
WORLDS = (2, 4, 8, 16)


def converging(task: str, method: str, plain: bool = False) -> Experiment:
    has_momentum = task not in (LSTM, "lstm-imdb")  # without it, --plain changes nothing
    return Experiment(task, method, "--plain" * (plain and has_momentum and method in METHODS))


def _brief(method: str, ranks: int, options: str, steps: int) -> Experiment:
    return Experiment(RESNET, method, f"--steps {steps} --batch-size 8 {options}", ranks)


CONVERGENCE = [
    converging(task, method, plain)
    for task in MAIN_TASKS
    for plain in (True, False)
    for method in (*BASELINES, *METHODS)
]
SPARDL = [converging(task, method) for task in SPARDL_TASKS for method in ("dense", "spardl")]
DENSITY = {
    (method, ranks): _brief(method, ranks, "--density 0.001 --plain", steps=60)
    for method in METHODS
    if method != "cltk"
    for ranks in WORLDS
}
BALANCE = {
    "DEFT": _brief("deft", 8, "", steps=40),
    "DEFT, no second partition stage": _brief("deft-whole-layers", 8, "", steps=40),
    "DEFT, no bin-packing": _brief("deft-round-robin", 8, "", steps=40),
    "ExDyna, fixed partitions": _brief("exdyna-fixed-partitions", 8, "", steps=40),
    **{
        f"ExDyna, {blocks:,} blocks": _brief("exdyna", 8, f"--blocks {blocks}", steps=40)
        for blocks in (16, 64, 256, 1024, 4096)
    },
}
ABLATIONS = {
    "DEFT": converging(RESNET, "deft"),
    "DEFT, uniform quotas": Experiment(RESNET, "deft-uniform-quotas"),
    # In-procedure residuals arise where a sum is cut on its way, which takes more than two ranks.
    "SparDL on 4 ranks": Experiment(LSTM, "spardl", "--batch-size 8", ranks=4),
    "SparDL on 4 ranks, no in-procedure residuals": Experiment(
        LSTM, "spardl-no-in-procedure", "--batch-size 8", ranks=4
    ),
}
TEAMS = {teams: _brief("spardl", 12, f"--teams {teams}", steps=30) for teams in (1, 2, 3, 4, 6, 12)}

EXPERIMENTS = [
    *CONVERGENCE,
    *SPARDL,
    *DENSITY.values(),
    *BALANCE.values(),
    *ABLATIONS.values(),
    *TEAMS.values(),
]


def _score(results: Results, run: Experiment) -> str:
    ndcg = f" / {results.final(run, 'ndcg'):.1f}" if run.task == NCF else ""
    return f"{results.final(run):.1f}{ndcg}"


def _convergence(results: Results) -> str:
    columns = {
        "ResNet-18, no catch-up": (RESNET, True),
        "ResNet-18": (RESNET, False),
        "LSTM": (LSTM, False),
        "NCF, no catch-up": (NCF, True),
        "NCF": (NCF, False),
    }
    rows = []
    for method in (*BASELINES, *METHODS):
        runs = (converging(task, method, plain) for task, plain in columns.values())
        sent = (results.typical(converging(task, method), "bytes") / 1e3 for task in MAIN_TASKS)
        kilobytes = " / ".join(f"{size:,.0f}" for size in sent)
        rows.append([f"`{method}`", *(_score(results, run) for run in runs), kilobytes])
    return table(["Method", *columns, "kB per step"], rows)


def _balance(results: Results, run: Experiment) -> str:
    settings = results.settings(run)
    even_share = results.typical(run, "density") * settings["parameters"] / settings["ranks"]
    return f"{results.typical(run, 'most_chosen') / even_share:.2f}"


def _teams(results: Results, teams: int, run: Experiment) -> list[object]:
    gather = "" if teams == 1 else "R-SAG" if teams.bit_count() == 1 else "B-SAG"
    rounds = results.final(run, "rounds") - 1  # the agreement is ours, not the paper's
    kilobytes, filled = results.typical(run, "bytes") / 1e3, results.typical(run, "density") / 0.01
    return [teams, gather, f"{rounds:.0f}", f"{kilobytes:.1f}", f"{filled:.2f}"]


def tables(results: Results) -> dict[str, str]:
    spardl = [
        [f"`{task}`", *(_score(results, converging(task, m)) for m in ("dense", "spardl"))]
        for task in SPARDL_TASKS
    ]
    density = [
        [f"`{m}`", *(f"{results.typical(DENSITY[m, p], 'density') / 0.001:.2f}" for p in WORLDS)]
        for m in dict.fromkeys(method for method, _ in DENSITY)
    ]
    balance = [[name, _balance(results, run)] for name, run in BALANCE.items()]
    ablations = [[name, _score(results, run)] for name, run in ABLATIONS.items()]
    teams = [_teams(results, *item) for item in TEAMS.items()]
    return {
        "Convergence": _convergence(results),
        "SparDL's tasks": table(["Task", "Dense", "SparDL"], spardl),
        "Density": table(["Method", *(f"P = {ranks}" for ranks in WORLDS)], density),
        "Load balance": table(["Method", "Busiest rank / mean"], balance),
        "Ablations": table(["Method", "Score"], ablations),
        "Teams": table(
            ["Teams", "Gather", "Rounds", "kB per step", "Entries in the result / k"], teams
        ),
    }
