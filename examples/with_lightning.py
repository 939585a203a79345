"""Sparse gradients in Lightning, on made-up data:

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import argparse
import os

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from sparsegrad.integrations.lightning import SparsegradCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = batch
        return nn.functional.cross_entropy(self.layers(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint file to go on from")
    parser.add_argument("--epochs", default=3, type=int)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(2048, 32)
    labels = inputs[:, :4].argmax(1)
    model = Classifier()

    sparse = SparsegradCallback(density=0.01)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
        strategy="ddp",
        callbacks=[sparse],
        max_epochs=arguments.epochs,
        default_root_dir=arguments.output,
        enable_checkpointing=arguments.output is not None,
        logger=False,
    )
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=16)
    trainer.fit(model, loader, ckpt_path=arguments.resume)

    trainer.print(sparse.state.stats)
    accuracy = (model.layers(inputs).argmax(1) == labels).float().mean()
    trainer.print(f"training accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
