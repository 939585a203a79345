"""The first round of a step, in which the ranks agree on everything that the rest depends on.

Its messages have sizes that no setting can change, so that ranks which disagree raise an error
instead of sending each other messages of the wrong size.
"""

import struct
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegrad.exchange import Exchange
from sparsegrad.ops import plan

# Up to here each rank sends its norms to all. Above, each pools a slice and a second round spreads
# the results, so that the norms cost a rank the same bytes at any world size.
MOST_RANKS_IN_ONE_ROUND = 16


class Report(NamedTuple):
    """What a rank says of itself."""

    density: float
    loss_scale: float
    steps: int
    forgot: bool  # it has just loaded a state that lacks its own memory of the method
    joined: bool  # it has run out of inputs under Join, and follows the others


_HEADER = struct.Struct("<Iddq??2x")  # a checksum of the settings, then a Report
_HEADER_WORDS = _HEADER.size // 4


class Agreement(NamedTuple):
    leader: Report  # of the first rank that has not joined
    forgot: bool  # on any rank
    active: list[int]  # the ranks that have not joined
    norms: Tensor  # of each layer, pooled over the ranks; negative where no rank used the layer


def agree(exchange: Exchange, settings: str, report: Report, norms: Tensor) -> Agreement:
    """`norms` is float32: infinite for a layer with inf or NaN, and negative for an unused one."""
    packed = _HEADER.pack(zlib.crc32(settings.encode()), *report)
    header = torch.frombuffer(bytearray(packed), dtype=torch.float32)
    ranks = exchange.ranks
    if ranks <= MOST_RANKS_IN_ONE_ROUND:
        rows = exchange.all_gather(torch.cat([header, norms])).view(ranks, -1)
        pooled = plan.pool_norms(rows[:, _HEADER_WORDS:])
    else:
        slices = plan.even_shares(len(norms), ranks)
        sizes = [_HEADER_WORDS + size for size in slices]
        messages = torch.cat([part for own in norms.split(slices) for part in (header, own)])
        rows = exchange.all_to_all(messages, sizes, [sizes[exchange.rank]] * ranks).view(ranks, -1)
        pooled = exchange.all_gather(plan.pool_norms(rows[:, _HEADER_WORDS:]), slices)

    headers = bytes(rows[:, :_HEADER_WORDS].reshape(-1).view(torch.uint8).tolist())
    checksums, reports = [], []
    for checksum, *fields in _HEADER.iter_unpack(headers):
        checksums.append(checksum)
        reports.append(Report(*fields))
    active = [rank for rank in range(ranks) if not reports[rank].joined] or list(range(ranks))

    if len(set(checksums)) > 1:
        _require_same("settings", dict(enumerate(_gather_text(exchange, settings))))
    _require_same("density", {rank: reports[rank].density for rank in active})
    _require_same("the number of steps taken", {r: reports[r].steps for r in range(ranks)})
    return Agreement(reports[active[0]], any(r.forgot for r in reports), active, pooled)


def _require_same(subject: str, by_rank: dict[int, object]) -> None:
    first_rank_with = {value: rank for rank, value in reversed(by_rank.items())}
    if len(first_rank_with) > 1:
        found = (f"rank {r} has {by_rank[r]}" for r in sorted(first_rank_with.values()))
        raise RuntimeError(f"sparsegrad: the ranks disagree on {subject}: {'; '.join(found)}")


def _gather_text(exchange: Exchange, text: str) -> list[str]:
    message = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    sizes = exchange.all_gather(torch.tensor([len(message)])).tolist()
    texts = exchange.all_gather(message, sizes).split(sizes)
    return [bytes(codes.tolist()).decode() for codes in texts]
