"""sparsegrad.topk beside torch.topk and NumPy: python benchmarks/topk.py"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import sparsegrad
from common import interleaved, milliseconds, print_header, print_row, seconds

INPUTS: dict[str, Callable[[int], Tensor]] = {
    "normal": torch.randn,
    "heavy-tailed": lambda n: torch.randn(n) * torch.randn(n).exp(),
    "98% zeros": lambda n: torch.randn(n) * (torch.rand(n) < 0.02),
    "ascending": lambda n: torch.linspace(0, 1, n),
    "constant": torch.ones,
}


def numpy_partition(values: np.ndarray, k: int) -> np.ndarray:
    """NumPy at its fastest: this finds only the k magnitudes, and not where they are."""
    magnitudes = np.abs(values)
    magnitudes.partition(len(values) - k)
    return magnitudes[-k:]


def compare(values: Tensor, k: int) -> dict[str, float]:
    array = values.numpy()
    found = np.abs(array[sparsegrad.topk(values, k).numpy()])
    assert np.array_equal(np.sort(found), np.sort(numpy_partition(array, k)))
    actions = {
        "ours": lambda: sparsegrad.topk(values, k),
        "torch.topk": lambda: values.abs().topk(k, sorted=False),
        "argpartition": lambda: np.abs(array).argpartition(len(array) - k),
        "partition": lambda: numpy_partition(array, k),
    }
    repeats = max(3, 3_000_000 // len(values)) | 1
    return interleaved({name: partial(seconds, run) for name, run in actions.items()}, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[10**4, 10**5, 10**6, 11 * 10**6])
    parser.add_argument("--density", type=float, nargs="+", default=[0.1, 0.01, 0.001])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    peers = ["torch.topk", "argpartition", "partition"]
    print("Our time, and how many times as long each peer takes: " + " / ".join(peers) + "\n")
    print_header("Entries", "Input", *(f"Density {density}" for density in arguments.density))
    for entries in arguments.entries:
        for name in arguments.inputs:
            values, cells = INPUTS[name](entries), []
            for density in arguments.density:
                times = compare(values, max(1, round(density * entries)))
                ratios = " / ".join(f"{times[peer] / times['ours']:.1f}" for peer in peers)
                cells.append(f"{milliseconds(times['ours'])}: {ratios}")
            print_row(f"{entries:,}", name, *cells)


if __name__ == "__main__":
    main()
