"""IMDB reviews, from the files of the Large Movie Review Dataset (Maas et al., 2011)."""

import re
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

LABELS = ("neg", "pos")
UNKNOWN = 1

Reviews = list[tuple[str, int]]


def _read_review(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").replace("<br />", " ")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error


def _read_split(root: Path, split: str) -> Reviews:
    reviews = []
    for label, name in enumerate(LABELS):
        folder = root / "aclImdb" / split / name
        paths = sorted(folder.glob("*.txt"))
        if not paths:
            raise FileNotFoundError(
                f"{folder} is missing or has no reviews: unpack aclImdb_v1.tar.gz into {root}"
            )
        reviews += [(_read_review(path), label) for path in paths]
    return reviews


def imdb(root: Path) -> tuple[Reviews, Reviews]:
    """The training and test reviews under `root`, each with its label."""
    return _read_split(root, "train"), _read_split(root, "test")


def imdb_tokens(root: Path, words: int, length: int) -> tuple[TensorDataset, TensorDataset]:
    """The last `length` words of each review, which hold the verdict, padded with zeros."""
    train, test = (
        [(re.findall(r"[\w']+", text.lower()), label) for text, label in split]
        for split in imdb(root)
    )
    common = Counter(word for text, _ in train for word in text).most_common(words - 2)
    ids = {word: i for i, (word, _) in enumerate(common, start=UNKNOWN + 1)}

    def numbered(reviews: list[tuple[list[str], int]]) -> TensorDataset:
        rows = [[ids.get(word, UNKNOWN) for word in text[-length:]] for text, _ in reviews]
        padded = torch.tensor([row + [0] * (length - len(row)) for row in rows])
        return TensorDataset(padded, torch.tensor([label for _, label in reviews]))

    return numbered(train), numbered(test)
