"""The first round of a step, in which the ranks agree on everything that the rest depends on.

Its messages have sizes that no setting can change, so that ranks which disagree raise an error
instead of sending each other messages of the wrong size. Once they have agreed on a method that
needs no norms, they go on with a brief form.
"""

import itertools
import math
import struct
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegrad.comm import routes
from sparsegrad.comm.exchange import Exchange
from sparsegrad.ops import plan

# Up to here each rank sends its norms to all. Above, they are pooled in stages, and in bfloat16, so
# that a rank's messages grow only with the logarithm of the world size.
MOST_RANKS_IN_ONE_ROUND = 16


class Report(NamedTuple):
    """What a rank says of itself."""

    density: float
    loss_scale: float
    steps: int
    forgot: bool  # it has just loaded a state that lacks its own memory of the method
    joined: bool  # it has run out of inputs under Join, and follows the others
    refused: bool = False  # its input was wrong, so it is about to raise
    finite: bool = True  # only the brief form sets it, for want of norms


_HEADER = struct.Struct("<Iddq????")  # a checksum of the settings, then a Report


class Agreement(NamedTuple):
    leader: Report  # of the first rank that has not joined
    forgot: bool  # on any rank
    active: list[int]  # the ranks that have not joined
    finite: bool  # on all ranks
    used: Tensor | None  # for each layer, whether some rank used it; None if all did
    norms: Tensor  # of each layer: pooled over the ranks, or in the brief form this rank's own


def agree(exchange: Exchange, settings: str, report: Report, norms: Tensor) -> Agreement:
    """`norms` is float32: infinite for a layer with inf or NaN, and negative for an unused one."""
    alike, pooled = _pool(exchange, _header(settings, report), norms)
    values = pooled.tolist()
    used = ~pooled.signbit() if any(math.copysign(1, norm) < 0 for norm in values) else None
    reports = [report] * exchange.ranks if alike else _reconcile(exchange, settings, report)
    return _conclude(reports, max(values) < math.inf, used, pooled)


def agree_briefly(
    exchange: Exchange, settings: str, report: Report, norms: Tensor, tracks_use: bool
) -> Agreement:
    """A rank sends a checksum of its report, and a bit for each layer if some may be unused."""
    report = report._replace(finite=max(map(abs, norms.tolist())) < math.inf)
    checksum = zlib.crc32(_header(settings, report)) | 1  # zero passes a difference on
    flags = (~norms.signbit()).tolist() if tracks_use else []
    used, size = sum(flag << layer for layer, flag in enumerate(flags)), 4 + (len(flags) + 7) // 8
    for stage in routes.stages(exchange.rank, exchange.ranks, MOST_RANKS_IN_ONE_ROUND):
        message = _as_tensor((used << 32 | checksum).to_bytes(size, "little"))
        rows = exchange.relay(message, stage.targets, dict.fromkeys(stage.sources, size))
        for row in rows.view(-1, size).tolist():
            their_used, their_checksum = divmod(int.from_bytes(row, "little"), 2**32)
            used |= their_used
            checksum = checksum if their_checksum == checksum else 0
    reports = [report] * exchange.ranks if checksum else _reconcile(exchange, settings, report)
    finite = all(one.finite for one in reports)
    if tracks_use and not finite:  # it may be only a stale gradient, which no rank used
        return agree(exchange, settings, report._replace(finite=True), norms)
    flags = [bool(used >> layer & 1) for layer in range(len(flags))]
    mask = None if all(flags) else torch.tensor(flags, device="cpu")
    return _conclude(reports, finite, mask, norms)


def _header(settings: str, report: Report) -> bytes:
    return _HEADER.pack(zlib.crc32(settings.encode()), *report)


def _active(reports: list[Report]) -> list[int]:
    return [rank for rank, one in enumerate(reports) if not one.joined] or [*range(len(reports))]


def _conclude(reports: list[Report], finite: bool, used: Tensor | None, norms: Tensor) -> Agreement:
    active, forgot = _active(reports), any(report.forgot for report in reports)
    return Agreement(reports[active[0]], forgot, active, finite, used, norms)


def require_same_lines(exchange: Exchange, subject: str, lines: list[str]) -> None:
    """Raises on all ranks, with the first line that differs, unless all have the same."""
    text = "\n".join(lines)
    checksums = exchange.all_gather(torch.tensor([zlib.crc32(text.encode())], device="cpu"))
    if len(checksums.unique()) > 1:
        everyones = (one.split("\n") for one in _gather_text(exchange, text))
        for line in itertools.zip_longest(*everyones, fillvalue="no more"):
            _require_same(subject, dict(enumerate(line)))


def _pool(exchange: Exchange, header: bytes, norms: Tensor) -> tuple[bool, Tensor]:
    """Whether all ranks have the same header, and the root mean square of their norms."""
    stages = routes.stages(exchange.rank, exchange.ranks, MOST_RANKS_IN_ONE_ROUND)
    dtype = torch.float32 if len(stages) == 1 else torch.bfloat16
    own = _as_tensor(header, dtype)
    alike = True
    for stage in stages:
        # No rank's header is all zeros, so that passes a difference on.
        message = torch.cat([own if alike else torch.zeros_like(own), norms.to(dtype)])
        incoming = dict.fromkeys(stage.sources, len(message))
        rows = exchange.relay(message, stage.targets, incoming).view(len(incoming), -1)
        headers, norms = rows.split_with_sizes([len(own), len(norms)], dim=1)
        alike = all(bytes(row) == header for row in headers.view(torch.uint8).tolist())
        norms = plan.pool_norms(norms, divisor=exchange.ranks if stage is stages[-1] else 1)
    return alike, norms


def _reconcile(exchange: Exchange, settings: str, report: Report) -> list[Report]:
    """A second look, at every rank's header. They may differ under Join, or after loading."""
    ranks = exchange.ranks
    headers = bytes(exchange.all_gather(_as_tensor(_header(settings, report))).tolist())
    checksums, reports = [], []
    for checksum, *fields in _HEADER.iter_unpack(headers):
        checksums.append(checksum)
        reports.append(Report(*fields))

    if refused := [rank for rank in range(ranks) if reports[rank].refused]:
        raise RuntimeError(f"sparsegrad: rank {refused[0]} was given the wrong tensors to average")
    if len(set(checksums)) > 1:
        _require_same("settings", dict(enumerate(_gather_text(exchange, settings))))
    _require_same("density", {rank: reports[rank].density for rank in _active(reports)})
    _require_same("the number of steps taken", {r: reports[r].steps for r in range(ranks)})
    return reports


def _as_tensor(data: bytes, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _require_same(subject: str, by_rank: dict[int, object]) -> None:
    first_rank_with = {value: rank for rank, value in reversed(by_rank.items())}
    if len(first_rank_with) > 1:
        found = (f"rank {r} has {by_rank[r]}" for r in sorted(first_rank_with.values()))
        raise RuntimeError(f"sparsegrad: the ranks disagree on {subject}: {'; '.join(found)}")


def _gather_text(exchange: Exchange, text: str) -> list[str]:
    message = _as_tensor(text.encode())
    sizes = exchange.all_gather(torch.tensor([len(message)], device="cpu")).tolist()
    texts = exchange.all_gather(message, sizes).split(sizes)
    return [bytes(codes.tolist()).decode() for codes in texts]
