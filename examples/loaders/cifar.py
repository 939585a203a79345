"""CIFAR-10, from the files of its official binary download."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

SIDE = 32
RECORD_BYTES = 1 + 3 * SIDE * SIDE  # a label, then the red, green and blue planes
CLASSES = 10
CROP_MARGIN = 4
MEAN = torch.tensor([0.4914, 0.4822, 0.4465]).view(3, 1, 1)
STD = torch.tensor([0.2470, 0.2435, 0.2616]).view(3, 1, 1)


class Images(Dataset[tuple[Tensor, int]]):
    """Normalised images with their labels; `augment` adds a random crop and flip."""

    def __init__(self, records: Tensor, augment: bool) -> None:
        self.records = records
        self.augment = augment

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        record = self.records[index]
        image = record[1:].view(3, SIDE, SIDE)
        if self.augment:
            top, left = torch.randint(2 * CROP_MARGIN + 1, (2,)).tolist()
            image = functional.pad(image, [CROP_MARGIN] * 4)
            image = image[:, top : top + SIDE, left : left + SIDE]
            if torch.rand(()) < 0.5:
                image = image.flip(2)
        return (image / 255 - MEAN) / STD, int(record[0])


def _read_records(path: Path) -> Tensor:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing: unpack cifar-10-binary.tar.gz into {path.parent.parent}"
        )
    raw = torch.from_numpy(np.fromfile(path, dtype=np.uint8))
    if len(raw) == 0 or len(raw) % RECORD_BYTES:
        raise ValueError(
            f"{path} is truncated: {len(raw):,} bytes do not make whole records of {RECORD_BYTES:,}"
        )
    records = raw.view(-1, RECORD_BYTES)
    if (label := int(records[:, 0].max())) >= CLASSES:
        raise ValueError(f"{path} is not CIFAR-10 in binary form: it has a label of {label}")
    return records


def cifar10(root: Path) -> tuple[Images, Images]:
    """The training and test sets under `root`, with as many records as the files hold."""
    folder = root / "cifar-10-batches-bin"
    paths = [folder / f"data_batch_{number}.bin" for number in range(1, 6)]
    batches = [_read_records(path) for path in paths]
    longest = max(len(batch) for batch in batches)
    for path, batch in zip(paths, batches, strict=True):
        if len(batch) < longest:
            raise ValueError(
                f"{path} is truncated: it has {len(batch):,} records, another batch has {longest:,}"
            )
    test = _read_records(folder / "test_batch.bin")
    return Images(torch.cat(batches), augment=True), Images(test, augment=False)
