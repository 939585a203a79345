"""WikiText-2 (Merity et al., 2016), from the files of its word-level download."""

from collections import Counter
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

UNKNOWN, END_OF_LINE = "<unk>", "<eos>"
NO_TARGET = -100  # which cross_entropy skips


def _read_tokens(root: Path, split: str) -> list[str]:
    path = root / "wikitext-2" / f"wiki.{split}.tokens"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: unpack wikitext-2-v1.zip into {root}")
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if not any(map(str.strip, lines)):
        raise ValueError(f"{path} has no text")
    return [token for line in lines for token in (*line.split(), END_OF_LINE)]


def _windows(tokens: list[str], ids: dict[str, int], length: int) -> TensorDataset:
    """Rows of `length` tokens, and of the tokens that follow them. Each is a target once."""
    text = torch.tensor([ids.get(token, 0) for token in (END_OF_LINE, *tokens)])
    padding = (0, -len(tokens) % length)
    inputs = functional.pad(text[:-1], padding)
    targets = functional.pad(text[1:], padding, value=NO_TARGET)
    return TensorDataset(inputs.view(-1, length), targets.view(-1, length))


def wikitext2(
    root: Path, length: int, most_words: int | None = None, most_test_tokens: int | None = None
) -> tuple[TensorDataset, TensorDataset, int]:
    """The training and test sets, and the vocabulary's size. The rarest words become <unk>."""
    train, test = _read_tokens(root, "train"), _read_tokens(root, "test")[:most_test_tokens]
    by_frequency = dict.fromkeys([UNKNOWN, *dict(Counter(train).most_common())])
    ids = {word: i for i, word in enumerate(list(by_frequency)[:most_words])}
    return _windows(train, ids, length), _windows(test, ids, length), len(ids)
