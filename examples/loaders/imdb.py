"""IMDB reviews, from the files of the Large Movie Review Dataset (Maas et al., 2011)."""

from pathlib import Path

LABELS = ("neg", "pos")

Reviews = list[tuple[str, int]]


def _read_split(root: Path, split: str) -> Reviews:
    reviews = []
    for label, name in enumerate(LABELS):
        folder = root / "aclImdb" / split / name
        paths = sorted(folder.glob("*.txt"))
        if not paths:
            raise FileNotFoundError(
                f"{folder} is missing or has no reviews: unpack aclImdb_v1.tar.gz into {root}"
            )
        reviews += [(path.read_text("utf-8").replace("<br />", " "), label) for path in paths]
    return reviews


def imdb(root: Path) -> tuple[Reviews, Reviews]:
    """The training and test reviews under `root`, each with its label."""
    return _read_split(root, "train"), _read_split(root, "test")
