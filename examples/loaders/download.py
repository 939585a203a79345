"""Fetching the data sets from their authors' sites."""

from pathlib import Path
from typing import NamedTuple

lazy import pooch


class Archive(NamedTuple):
    url: str
    checksum: str | None


CIFAR10 = Archive(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "md5:c32a1d4ab5d03f1284b67883e8d87530",
)
CIFAR100 = Archive(
    "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    "md5:03b5dce01913d631647c71ecec9e9cb8",
)
WIKITEXT2 = Archive(
    "https://wikitext.smerity.com/wikitext-2-v1.zip", "md5:542ccefacc6c27f945fb54453812b3cd"
)
IMDB = Archive(
    "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz",
    "md5:7c2ac02c03563afcf9b574c7e56c153a",
)
MOVIELENS_20M = Archive(
    "https://files.grouplens.org/datasets/movielens/ml-20m.zip",
    "md5:cd245b17a1ae2cc31bb14903e1204af3",
)
# GroupLens replaces this one from time to time, so it has no lasting checksum.
MOVIELENS_SMALL = Archive(
    "https://files.grouplens.org/datasets/movielens/ml-latest-small.zip", None
)


def download(archive: Archive, root: Path) -> None:
    """Fetches an archive into `root` and unpacks it there, unless that has been done."""
    name = archive.url.rsplit("/", 1)[1]
    unpack = (pooch.Unzip if name.endswith(".zip") else pooch.Untar)(extract_dir=".")
    pooch.retrieve(archive.url, archive.checksum, name, root, unpack, progressbar=True)
