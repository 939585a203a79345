"""The example scripts, on small data made here."""

import re

import pytest
import torch

from loaders.cifar import MEAN, RECORD_BYTES, STD, cifar10
from models.resnet import resnet18
from support.programs import torchrun


@pytest.fixture
def folder(tmp_path):
    """CIFAR-10's layout, with two records a training file and three for testing."""
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for name, records in [*((f"data_batch_{i}", 2) for i in range(1, 6)), ("test_batch", 3)]:
        planes = bytes([255] * 1024 + [0] * 1024 + [51] * 1024)
        (folder / f"{name}.bin").write_bytes(b"".join(bytes([i]) + planes for i in range(records)))
    return folder


def test_resnet18_has_the_papers_size():
    assert sum(p.numel() for p in resnet18().parameters()) == 11_173_962


def test_cifar_is_read_as_colour_planes(folder):
    train, test = cifar10(folder.parent)
    assert (len(train), len(test)) == (10, 3)
    image, label = test[2]
    assert label == 2
    torch.testing.assert_close((image * STD + MEAN)[:, 5, 7], torch.tensor([1, 0, 0.2]))
    assert train[0][0].shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:RECORD_BYTES]), "is truncated"),
        (lambda path: path.write_bytes(b"<" * 2 * RECORD_BYTES), "is not CIFAR-10"),
    ],
)
def test_a_bad_data_file_is_named(folder, damage, message):
    damage(folder / "data_batch_3.bin")
    with pytest.raises((OSError, ValueError), match=f"data_batch_3.bin {message}"):
        cifar10(folder.parent)


def test_train_runs_to_a_test_accuracy(folder):
    task = ["--task", "resnet18-cifar10", "--data", folder.parent, "--max-steps", 3]
    result = torchrun("examples/train.py", *task, "--method", "deft", "--density", 0.01)
    assert re.search(r"3/3 .*loss=\d.*density=0.01, sent=\d", result.stderr)
    assert re.search(r"entries selected +111,740 +335,220", result.stdout)
    assert re.search(r"test accuracy: 33.33%", result.stdout)  # three labels for one image


def test_the_demo_prints_both_runs():
    table = torchrun("examples/demo.py", "--steps", 5).stdout
    assert re.search(r"held-out loss +\d\.\d+ +\d\.\d+", table)
    assert re.search(r"bytes sent by a rank +[\d.]+MB +[\d.]+kB", table)
