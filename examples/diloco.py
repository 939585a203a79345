"""DiLoCo with sparse outer steps: `sparsegrad.Averager` on a model that is not in DDP.

torchrun --nproc-per-node 2 examples/diloco.py
"""

import argparse

import torch
import torch.distributed as dist
from tqdm import tqdm, trange

import sparsegrad
from demo import BATCH, WORDS, loss_on, read_text
from models.lstm import LanguageModel


def train(arguments: argparse.Namespace) -> tuple[float, int]:
    """The held-out loss, and the bytes that this rank sent."""
    training, held_out = read_text()
    torch.manual_seed(0)  # without DDP, nothing else makes the ranks start alike
    model = LanguageModel(WORDS, width=160, layers=1, dropout=0.1)
    torch.manual_seed(1 + dist.get_rank())
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    agreed = {name: weight.clone() for name, weight in weights.items()}  # the same on all ranks

    inner = torch.optim.AdamW(model.parameters(), arguments.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(
        inner, 1, 0, arguments.rounds * arguments.inner_steps
    )
    outer = torch.optim.SGD(
        agreed.values(),
        arguments.outer_lr,
        arguments.outer_momentum,
        nesterov=arguments.outer_momentum > 0,
    )
    averager = sparsegrad.Averager(weights, density=arguments.density)

    for _ in trange(arguments.rounds, unit="round", disable=dist.get_rank() != 0):
        starts = {name: weight.clone() for name, weight in weights.items()}
        for _ in range(arguments.inner_steps):
            inner.zero_grad()
            loss_on(model, training[torch.randint(len(training), (BATCH,))]).backward()
            inner.step()
            schedule.step()

        for name, tensor in agreed.items():
            tensor.grad = starts[name] - weights[name]
        averager.average(tensor.grad for tensor in agreed.values())
        outer.step()
        # A rank goes on from what it has yet to send. Or it would make the same change again in
        # each round, and the weights would overshoot when the sum of them arrived.
        for name, weight in weights.items():
            weight.copy_(agreed[name] - averager.residual(name))

    for name, weight in weights.items():
        weight.copy_(agreed[name])
    with torch.no_grad():
        return loss_on(model.eval(), held_out).item(), averager.stats.total.bytes_sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--inner-steps", type=int, default=10)
    parser.add_argument("--density", type=float, default=0.05)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--outer-lr", type=float, default=0.7)
    parser.add_argument("--outer-momentum", type=float, default=0.5)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    loss, sent = train(arguments)
    if dist.get_rank() == 0:
        print(f"held-out loss: {loss:.3f}")
        print(f"bytes sent by a rank: {tqdm.format_sizeof(sent, 'B')}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
