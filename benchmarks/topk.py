"""sparsegrad.topk beside torch.topk and NumPy, on one thread: python benchmarks/topk.py"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import sparsegrad
from common import interleaved, print_header, print_row, seconds

INPUTS: dict[str, Callable[[int], Tensor]] = {
    "normal": torch.randn,
    "heavy-tailed": lambda n: torch.randn(n) * torch.randn(n).exp(),
    "98% zeros": lambda n: torch.randn(n) * (torch.rand(n) < 0.02),
    "ascending": lambda n: torch.linspace(0, 1, n),
}


def numpy_partition(values: np.ndarray, k: int) -> np.ndarray:
    """NumPy at its fastest: this finds only the k magnitudes, and not where they are."""
    magnitudes = np.abs(values)
    magnitudes.partition(len(values) - k)
    return magnitudes[-k:]


def compare(values: Tensor, k: int, repeats: int) -> dict[str, float]:
    found = values[sparsegrad.topk(values, k)].abs().sort().values
    assert np.array_equal(found.numpy(), np.sort(numpy_partition(values.numpy(), k)))
    actions = {
        "sparsegrad": lambda: sparsegrad.topk(values, k),
        "torch": lambda: values.abs().topk(k, sorted=False),
        "numpy": lambda: numpy_partition(values.numpy(), k),
    }
    return interleaved({name: partial(seconds, run) for name, run in actions.items()}, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[11_000_000])
    parser.add_argument("--density", type=float, nargs="+", default=[0.1, 0.01, 0.001])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print_header("Entries", "Input", "Density", "sparsegrad", "torch.topk", "NumPy", "Speed-up")
    for entries in arguments.entries:
        for name in arguments.inputs:
            values = INPUTS[name](entries)
            for density in arguments.density:
                times = compare(values, max(1, round(density * entries)), arguments.repeats)
                ratio = min(times["torch"], times["numpy"]) / times["sparsegrad"]
                cells = (f"{1000 * time:.3g} ms" for time in times.values())
                print_row(f"{entries:,}", name, density, *cells, f"{ratio:.1f}x")


if __name__ == "__main__":
    main()
