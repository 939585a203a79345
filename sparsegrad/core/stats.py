"""What has been selected, sent and spent on this rank."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Counts:
    """One step, or the sum of several."""

    steps: int = 0
    dense_steps: int = 0  # in warm-up, or where sparse would have sent more
    nonfinite_steps: int = 0  # some rank had inf or NaN, so nothing was selected
    entries: int = 0  # that could have been selected
    selected: int = 0
    most_chosen: int = 0  # by any one rank, where the ranks share out the search
    bytes_sent: int = 0
    agreement_bytes: int = 0  # the part of `bytes_sent` that carried flags, norms and counts
    dense_bytes: int = 0  # what a ring all-reduce would have sent
    rounds: int = 0
    selection_seconds: float = 0.0  # all of the hook's own work
    exchange_seconds: float = 0.0  # sending, and waiting for slower ranks

    @property
    def density(self) -> float:
        return self.selected / self.entries if self.entries else 0.0

    def __add__(self, other: Counts) -> Counts:
        return Counts(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    def cells(self) -> dict[str, str]:
        return {
            "steps": f"{self.steps:,}",
            "  dense": f"{self.dense_steps:,}",
            "  with inf or NaN": f"{self.nonfinite_steps:,}",
            "entries selected": f"{self.selected:,}",
            "density": f"{self.density:.4g}",
            "bytes sent": f"{self.bytes_sent:,}",
            "  dense would send": f"{self.dense_bytes:,}",
            "selection time": f"{1000 * self.selection_seconds:,.1f} ms",
            "exchange time": f"{1000 * self.exchange_seconds:,.1f} ms",
        }


@dataclass(repr=False)
class Stats:
    last: Counts = field(default_factory=Counts)
    total: Counts = field(default_factory=Counts)
    dense_parameters: tuple[str, ...] = ()  # float64, complex or with sparse gradients

    def record(self, step: Counts) -> None:
        self.last = step
        self.total += step

    def __repr__(self) -> str:
        last, total = self.last.cells(), self.total.cells()
        rows = [("sparsegrad", "last step", "total"), *((n, last[n], total[n]) for n in last)]
        lines = [f"{name:<18}{one:>16}{all_steps:>20}" for name, one, all_steps in rows]
        if self.dense_parameters:
            lines.append(f"always averaged densely: {', '.join(self.dense_parameters)}")
        return "\n".join(lines)
