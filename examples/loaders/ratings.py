"""The three layouts of MovieLens's ratings file."""

import csv
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor

# As the downloads unpack. Where there are several, the first wins.
FILES = (
    "ml-20m/ratings.csv",
    "ml-*/ratings.csv",
    "ml-*/ratings.dat",
    "ml-*/u.data",
    "ratings.csv",
    "ratings.dat",
    "u.data",
)
COLUMNS = ["userid", "movieid", "timestamp"]

# The delimiter and the columns of the files that have no header. "::" reads as an empty column.
HEADERLESS = {
    ".dat": (":", ["userid", "", "movieid", "", "rating", "", "timestamp"]),
    ".data": ("\t", ["userid", "movieid", "rating", "timestamp"]),
}


def find_ratings(root: Path) -> Path:
    for pattern in FILES:
        for path in sorted(root.glob(pattern)):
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
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(
            include_columns=COLUMNS, column_types=dict.fromkeys(COLUMNS, pa.int64())
        ),
    )


def _read_header(path: Path) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names."""
    with path.open(encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(",; \t\n"))
        number, line = next(lines, (0, ""))
    if missing := [name for name in COLUMNS if name not in line.lower()]:
        raise ValueError(f"its header lacks {', '.join(missing)}: it is {line.strip()[:80]!r}")
    delimiter = csv.Sniffer().sniff(line, ",;\t|").delimiter
    names = next(csv.reader([line], delimiter=delimiter))
    return number, delimiter, [name.strip().lower() for name in names]
