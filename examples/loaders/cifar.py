"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the files of their official binary downloads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

SIDE = 32
PIXEL_BYTES = 3 * SIDE * SIDE  # the red, green and blue planes, which end each record
CROP_MARGIN = 4
MEAN = torch.tensor([0.4914, 0.4822, 0.4465]).view(3, 1, 1)
STD = torch.tensor([0.2470, 0.2435, 0.2616]).view(3, 1, 1)


@dataclass
class Images:
    """Normalised images with their labels; `augment` adds a random crop and flip."""

    records: Tensor
    augment: bool

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        records = self.records[indices]
        images = records[:, -PIXEL_BYTES:].view(-1, 3, SIDE, SIDE)
        if self.augment:
            images = _crop_and_flip(images)
        images = images.to(torch.float32, memory_format=torch.channels_last)
        return (images / 255 - MEAN) / STD, records[:, -PIXEL_BYTES - 1].long()


def _crop_and_flip(images: Tensor) -> Tensor:
    count = len(images)
    crops = functional.pad(images, [CROP_MARGIN] * 4).unfold(2, SIDE, 1).unfold(3, SIDE, 1)
    top, left = torch.randint(2 * CROP_MARGIN + 1, (2, count))
    images = crops[torch.arange(count), :, top, left]
    return images.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3))


def _read_records(path: Path, classes: int) -> Tensor:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing: unpack cifar-{classes}-binary.tar.gz into {path.parent.parent}"
        )
    label_bytes = 1 if classes == 10 else 2  # CIFAR-100 has a coarse label first
    size = label_bytes + PIXEL_BYTES
    raw = torch.from_numpy(np.fromfile(path, dtype=np.uint8))
    if len(raw) == 0 or len(raw) % size:
        raise ValueError(
            f"{path} is truncated: {len(raw):,} bytes do not make whole records of {size:,}"
        )
    records = raw.view(-1, size)
    if (label := int(records[:, :label_bytes].max())) >= classes:
        raise ValueError(f"{path} is not CIFAR-{classes} in binary form: it has a label of {label}")
    return records


def cifar10(root: Path) -> tuple[Images, Images]:
    """The training and test sets under `root`, with as many records as the files hold."""
    folder = root / "cifar-10-batches-bin"
    paths = [folder / f"data_batch_{number}.bin" for number in range(1, 6)]
    batches = [_read_records(path, 10) for path in paths]
    longest = max(len(batch) for batch in batches)
    for path, batch in zip(paths, batches, strict=True):
        if len(batch) < longest:
            raise ValueError(
                f"{path} is truncated: it has {len(batch):,} records, another batch has {longest:,}"
            )
    test = _read_records(folder / "test_batch.bin", 10)
    return Images(torch.cat(batches), augment=True), Images(test, augment=False)


def cifar100(root: Path) -> tuple[Images, Images]:
    """The same, with the fine labels."""
    folder = root / "cifar-100-binary"
    train, test = (_read_records(folder / name, 100) for name in ("train.bin", "test.bin"))
    return Images(train, augment=True), Images(test, augment=False)
