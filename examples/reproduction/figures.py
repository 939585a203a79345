"""The figures of docs/papers.md, and the README's."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from reproduction import papers, quality
from reproduction.experiment import Experiment, Results

# A label, a colour that stays distinct for colour-blind readers, and a line.
STYLES = {
    "dense": ("dense", "black", "-"),
    "fp16": ("fp16", "grey", ":"),
    "powersgd": ("PowerSGD", "grey", "--"),
    "deft": ("DEFT", "#0072B2", "-"),
    "exdyna": ("ExDyna", "#009E73", "-"),
    "spardl": ("SparDL", "#D55E00", "-"),
    "topk": ("Top-k", "#CC79A7", "--"),
    "cltk": ("CLT-k", "#56B4E9", "--"),
    "threshold": ("hard threshold", "#E69F00", "--"),
}
SCORE_LABELS = {
    "accuracy": "test accuracy, %",
    "perplexity": "test perplexity",
    "hit_rate": "hit rate at 10, %",
}


def _panels(rows: int, columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((max(8, 3.4 * columns), 0.4 + 2.9 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _plot(panel: Axes, method: str, points: dict[int, float], marker: str = "") -> None:
    label, colour, line = STYLES[method]
    panel.plot(*zip(*points.items(), strict=True), line + marker, color=colour, label=label, lw=1.3)


def _log_axis(panel: Axes, axis: str) -> None:
    panel.set(**{f"{axis}scale": "log"})
    ticks = getattr(panel, f"{axis}axis")
    low, high = ticks.get_data_interval()
    ticks.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    ticks.set_major_formatter("{x:g}")
    ticks.set_minor_formatter(NullFormatter())


def _ranks_axis(panel: Axes, worlds: list[int]) -> None:
    panel.set_xscale("log", base=2)
    panel.set_xticks(worlds, map(str, worlds))
    panel.set_xlabel("ranks")


def _scores(panel: Axes, results: Results, title: str, runs: list[Experiment]) -> None:
    for run in runs:
        _plot(panel, run.method, results.series(run, "score"))
    panel.set(title=title, xlabel="step", ylabel=SCORE_LABELS[results.score_name(runs[0])])


def _benchmark_table(results: Results, name: str, index: int) -> list[list[str]]:
    lines = (results.folder / f"{name}.md").read_text().split("\n\n")[index].splitlines()
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def convergence(results: Results) -> Figure:
    figure, panels = _panels(2, 3)
    cases = [(task, plain) for plain in (True, False) for task in papers.MAIN_TASKS]
    for panel, (task, plain) in zip(panels, cases, strict=True):
        runs = [papers.converging(task, method, plain) for method in STYLES]
        _scores(panel, results, f"{task}, {'plain' if plain else 'default'}", runs)
    for upper, lower in zip(panels[:3], panels[3:], strict=True):
        lower.sharey(upper)
        lower.autoscale()
    # The hard threshold sends NCF next to nothing, and its curve would flatten all the others.
    others = [line for ncf in panels[2::3] for line in ncf.lines[:-1]]
    scores = [score for line in others for score in line.get_ydata()]
    panels[2].set_ylim(min(scores) - 1, max(scores) + 1)
    return figure


def spardl(results: Results) -> Figure:
    figure, panels = _panels(1, len(papers.SPARDL_TASKS))
    for panel, task in zip(panels, papers.SPARDL_TASKS, strict=True):
        _scores(panel, results, task, [papers.converging(task, m) for m in ("dense", "spardl")])
    return figure


def density(results: Results) -> Figure:
    figure, panels = _panels(1, 4)
    for method in dict.fromkeys(method for method, _ in papers.DENSITY):
        for panel, task in zip(panels, papers.MAIN_TASKS, strict=False):
            steps = results.series(papers.converging(task, method, plain=True), "density")
            _plot(panel, method, {step: value / 0.01 for step, value in steps.items()})
            panel.set(title=f"{task}, 2 ranks", xlabel="step")
        typical = {p: results.typical(papers.DENSITY[method, p], "density") for p in papers.WORLDS}
        _plot(panels[3], method, {ranks: value / 0.001 for ranks, value in typical.items()}, "o")
    panels[0].set_ylabel("actual density / density asked for")
    panels[3].set_title(f"{papers.RESNET}, density 0.001")
    _ranks_axis(panels[3], list(papers.WORLDS))
    for panel in panels:
        _log_axis(panel, "y")
    return figure


def selection(results: Results) -> Figure:
    figure, panels = _panels(1, 2)
    rows = _benchmark_table(results, "selection", 0)
    for panel, task in zip(panels, papers.MAIN_TASKS, strict=False):
        whole, *parts = (r for r in rows if r[0] == task and r[1].startswith(("Top-k", "DEFT")))
        worlds = [int(row[1].split()[-1]) for row in parts]
        for column, way, colour in [(2, "torch.topk", "#CC79A7"), (3, "our kernel", "#0072B2")]:
            times = [float(row[column]) for row in parts]
            panel.plot(
                worlds,
                [float(whole[column])] * len(worlds),
                "--",
                color=colour,
                label=f"Top-k, {way}",
            )
            panel.plot(worlds, times, "-o", color=colour, label=f"DEFT, {way}")
        panel.set(title=task, ylabel="slowest rank's selection, ms")
        _ranks_axis(panel, worlds)
        _log_axis(panel, "y")
    return figure


def layer_norms(results: Results) -> Figure:
    figure, panels = _panels(1, 2)
    rows = _benchmark_table(results, "selection", 1)
    for panel, task in zip(panels, papers.MAIN_TASKS, strict=False):
        layers = [(int(size), float(norm)) for name, _, size, norm in rows if name == task]
        panel.plot([norm for _, norm in layers], "o", ms=4, color="#0072B2", label="L2 norm")
        sizes = [norm / size**0.5 for size, norm in layers]
        panel.plot(sizes, "s", ms=4, color="#E69F00", label="root mean square of an entry")
        panel.set(title=task, xlabel="parameter, from input to output", yscale="log")
    return figure


FIGURES: list[Callable[[Results], Figure]] = [convergence, spardl, density, selection, layer_norms]


def draw(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for make in FIGURES:
        figure = make(results)
        lines, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(lines, labels, loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(folder / f"{make.__name__.replace('_', '-')}.png", dpi=90)


def draw_peers(results: Results, folder: Path) -> None:
    """Quality against bytes, for the Transformer on eight ranks."""
    figure, [panel] = _panels(1, 1)
    best = quality.best_of_peers(results)
    colours = {
        "sparsegrad": "#0072B2",
        "PowerSGD": "#D55E00",
        "DeMo": "#009E73",
        "DiLoCo": "#CC79A7",
    }
    for (name, colour), marker in zip(colours.items(), "os^D", strict=True):
        runs = [run for (method, _), run in best.items() if method == name]
        shares = [quality.share_of_bytes(results, run) for run in runs]
        panel.plot(shares, list(map(results.final, runs)), marker=marker, color=colour, label=name)
    dense = results.final(quality.TRANSFORMER.run("dense"))
    panel.axhline(dense, color="black", ls="--", lw=1, label="dense DDP")
    panel.set(xscale="log", xlabel="bytes sent, as a share of dense DDP's")
    panel.set(
        ylabel="test perplexity (lower is better)", title="A small Transformer on eight ranks"
    )
    ticks = (1000, 400, 160, 50, 20)
    panel.set_xticks([1 / tick for tick in ticks], [f"1/{tick:,}" for tick in ticks])
    panel.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside right center", frameon=False)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "peers.png", dpi=100)
