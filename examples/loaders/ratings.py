"""The three layouts of MovieLens's ratings file."""

import csv
import itertools
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor

FILES = ("ratings.csv", "ratings.dat", "u.data")
COLUMNS = ["userid", "movieid", "timestamp"]
DELIMITERS = ",;\t|"
BLANK = DELIMITERS + " \n"

# The delimiter and the columns of the files that have no header. "::" reads as an empty column.
HEADERLESS = {
    ".dat": (":", ["userid", "", "movieid", "", "rating", "", "timestamp"]),
    ".data": ("\t", ["userid", "movieid", "rating", "timestamp"]),
}


def find_ratings(root: Path, preferred: str) -> Path:
    """In the folder of the preferred set, or else in `root` itself or any other set's."""
    for folder, name in itertools.product((preferred, ".", "ml-*"), FILES):
        for path in sorted(root.glob(f"{folder}/{name}")):
            return path
    raise FileNotFoundError(
        f"{root} has no ratings.csv, ratings.dat or u.data: unpack a MovieLens set into it"
    )


def read_ratings(path: Path) -> list[Tensor]:
    """The user, the item and the time of each rating."""
    try:
        table = _read_table(path)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as ratings: {error}") from error
    gaps = {name: table[name].is_null().to_numpy() for name in COLUMNS}
    is_empty_row = gaps["userid"] & gaps["movieid"] & gaps["timestamp"]
    for name in COLUMNS:
        for row in (gaps[name] & ~is_empty_row).nonzero()[0]:
            raise ValueError(f"{path}: rating number {row + 1:,} has no {name}")
    if is_empty_row.all():
        raise ValueError(f"{path} has no ratings")
    return [torch.tensor(table[name].drop_null().to_numpy()) for name in COLUMNS]


def _read_table(path: Path) -> pa.Table:
    header_line, (delimiter, names) = 0, HEADERLESS.get(path.suffix, ("", []))
    if not names:
        header_line, delimiter, names = _read_header(path)
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=header_line),
        pyarrow.csv.ParseOptions(delimiter=delimiter, invalid_row_handler=_skip_if_blank),
        pyarrow.csv.ConvertOptions(
            include_columns=COLUMNS,
            null_values=["", " "],
            column_types=dict.fromkeys(COLUMNS, pa.int64()),
        ),
    )


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip(BLANK) else "skip"


def _read_header(path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names."""
    with path.open(encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(BLANK))
        number, line = next(lines, (0, ""))
    delimiter = max(DELIMITERS, key=line.count)
    names = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter))]
    if missing := [name for name in COLUMNS if name not in names]:
        raise ValueError(f"its header lacks {', '.join(missing)}: it is {line.strip()[:80]!r}")
    return number, delimiter, names
