"""Trains a small LSTM on Python's own documentation, dense and then sparse:

torchrun --nproc-per-node 2 examples/demo.py
"""

import argparse
import re
import time
from collections import Counter
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm, trange

import sparsegrad
from models.lstm import LanguageModel

WORDS = 1000
BATCH, LENGTH = 16, 24
SLOW_LINK = 100e6 / 8  # bytes a second


def read_text() -> tuple[Tensor, Tensor]:
    """Rows of LENGTH + 1 tokens: for training, and every tenth held out."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # many occur twice
    tokens = re.findall(r"\w+|[^\w\s]+", " ".join(paragraphs).lower())
    ids = {word: i for i, (word, _) in enumerate(Counter(tokens).most_common(WORDS - 1), start=1)}
    rows = torch.tensor([ids.get(token, 0) for token in tokens]).unfold(0, LENGTH + 1, LENGTH)
    held_out = torch.arange(len(rows)) % 10 == 0
    return rows[~held_out], rows[held_out]


def loss_on(model: nn.Module, rows: Tensor) -> Tensor:
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def run(sparse: bool, arguments: argparse.Namespace) -> dict[str, str]:
    training, held_out = read_text()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = LanguageModel(WORDS, width=160, layers=1, dropout=0.1)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=arguments.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, arguments.steps)
    state = sparsegrad.register(ddp, optimizer, density=arguments.density) if sparse else None

    started = time.perf_counter()
    for _ in trange(arguments.steps, desc="sparse" if sparse else "dense ", disable=rank != 0):
        optimizer.zero_grad()
        loss_on(ddp, training[torch.randint(len(training), (BATCH,))]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - started

    all_reduce_bytes = 2 * (ranks - 1) / ranks * sum(p.nbytes for p in model.parameters())
    sent = state.stats.total.bytes_sent if state else arguments.steps * all_reduce_bytes
    with torch.no_grad():
        loss = loss_on(model.eval(), held_out)
    return {
        "held-out loss": f"{loss:.3f}",
        "bytes sent by a rank": tqdm.format_sizeof(sent, "B"),
        "time on this machine": f"{seconds:.1f} s",
        "those bytes at 100 Mbit/s": f"{sent / SLOW_LINK:.1f} s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--lr", type=float, default=8)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    dense, sparse = run(False, arguments), run(True, arguments)
    if dist.get_rank() == 0:
        print(f"\n{'':26}{'dense':>10}{f'sparse {arguments.density}':>14}")
        for name in dense:
            print(f"{name:26}{dense[name]:>10}{sparse[name]:>14}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
