"""Sparse gradients in Accelerate, on made-up data:

torchrun --nproc-per-node 2 examples/with_accelerate.py
"""

import argparse
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sparsegrad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", help="a folder for the checkpoint")
    parser.add_argument("--resume", help="a checkpoint folder to go on from")
    parser.add_argument("--epochs", default=3, type=int)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(2048, 32)
    labels = inputs[:, :4].argmax(1)
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=8)

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    ddp, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    state = sparsegrad.register(ddp, optimizer, density=0.01, grad_scaler=accelerator.scaler)
    # Accelerate writes only rank 0's state_dict(), so give it the one that covers all ranks.
    accelerator.register_for_checkpointing(
        SimpleNamespace(state_dict=state.full_state_dict, load_state_dict=state.load_state_dict)
    )
    if arguments.resume:
        accelerator.load_state(arguments.resume)

    for _ in range(arguments.epochs):
        for batch, batch_labels in loader:
            with accelerator.accumulate(ddp):
                accelerator.backward(nn.functional.cross_entropy(ddp(batch), batch_labels))
                optimizer.step()
                optimizer.zero_grad()
    if arguments.output:
        accelerator.save_state(arguments.output)

    accelerator.print(state.stats)
    accuracy = (model(inputs).argmax(1) == labels).float().mean()
    accelerator.print(f"training accuracy: {accuracy:.2%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
