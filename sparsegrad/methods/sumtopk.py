"""Top-k of the ranks' sum, which is the default method. docs/methods/sumtopk.md explains it."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from sparsegrad import checks
from sparsegrad.comm.parcels import ParcelFormat
from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.methods.topk import union_of_tops
from sparsegrad.ops import cpu, plan
from sparsegrad.ops.interface import QUOTA, Search, Sparse
from sparsegrad.ops.shares import Shares, masks

OFFER_BITS, ANNOUNCED_BITS = 4, 5  # of a value

# Under Adam, small layers do better with a higher density than their norms alone would give them.
SIZE_EXPONENT, LEAST_SIZE = -0.25, 1024
EVEN_PART = 0.25  # each layer's quota is at least its even share of this part of all

# A step delivers at least this share of k, if that many entries are not zero.
ENOUGH = 0.95

MOST_EXTRA = 2  # that a search asks for, in multiples of what it wants

# Offers scatter among the owners. With this many to spare, even a small quota is nearly always met.
SPARE_OFFERS = 12

# An announcement's last byte says how many candidates its owner had to spare, or this.
MAY_HAVE_MORE = 255

LEAST_DENORMAL = 2.0**-149

_parcel_format = functools.lru_cache(maxsize=16)(ParcelFormat)


@dataclass(frozen=True)
class SumTopK(Method):
    """Ranks offer their largest entries to fixed owners, who announce the largest sums to all.

    A rank offers `offers` entries for each one that is announced. Layers get quotas by their norms
    and sizes, or, if `squared`, by the squares of their norms, which suits SGD.
    """

    offers: float = 1.25
    squared: bool = False

    pools_norms: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if checks.positive("offers", self.offers) < 1:
            raise ValueError(f"offers must be at least 1, got {self.offers!r}")

    def reduce(self, step: Step) -> Sparse:
        exact = step.wire_dtype if step.exact_values else None
        offer, announcement = self.formats(step.whole_layout.entries, step.k, step.ranks, exact)
        step.plan_to_send(step.ranks * (step.ranks - 1) * (offer.size + announcement.size))
        used_layout = step.layout
        step.renumber(step.whole_layout)  # so that no entry changes its owner from step to step
        shares = step.layout.shares(step.rank, step.ranks)

        chosen, count = _best(step, shares, _candidates(step, shares, self._weights(step), offer))
        parcel = announcement.pack(chosen, [step.rank])
        spare = MAY_HAVE_MORE if count >= ENOUGH * offer.capacity else count - len(chosen.values)
        parcel[-1] = min(spare, MAY_HAVE_MORE)
        parcels = step.exchange.all_gather(parcel)
        sums = announcement.unpack(parcels, range(step.ranks))
        if _falls_short(step, sums, parcels):
            step.renumber(used_layout)
            return _average_exactly(step)
        step.residual.write(*chosen.to(step.layout.device))
        return Sparse(sums.positions, sums.values.div_(step.ranks)).to(step.layout.device)

    def formats(
        self, entries: int, k: int, ranks: int, dtype: torch.dtype | None = None
    ) -> tuple[ParcelFormat, ParcelFormat]:
        """Of an offer and of an announcement, whose values are quantised unless given a dtype."""
        quota = math.ceil(k / ranks)
        offers = max(round(self.offers * quota), quota + SPARE_OFFERS)
        offers = min(offers, math.ceil(entries / ranks))
        bits = (OFFER_BITS, ANNOUNCED_BITS) if dtype is None else (8 * dtype.itemsize,) * 2
        return (
            _parcel_format(entries, offers, bits[0], ranks),
            _parcel_format(entries, quota, bits[1], ranks),
        )

    def _weights(self, step: Step) -> Tensor:
        """Each layer's part of this rank's offers."""
        weights = step.layer_norms.double()
        if self.squared:
            weights.square_()
            least = 1 / max(self.offers * step.k, 4 * weights.numel())  # about one entry
        else:
            weights.mul_(step.layer_sizes.clamp(min=LEAST_SIZE).pow(SIZE_EXPONENT))
            least = EVEN_PART / weights.numel()
        weights.div_(float(weights.sum()) or 1).clamp_(min=least)
        if step.used is None:
            return weights
        return weights.new_zeros(len(step.used)).masked_scatter_(step.used, weights)

    @staticmethod
    def inherit(residual: Tensor, saver: tuple[int, int], loader: tuple[int, int]) -> None:
        """For one rank's saved residual, which all may load. Each pair is a rank and a world size.

        The saver's share has sums over all ranks, so those must count only once.
        """
        if loader != saver:
            kept = 0 if loader[1] == saver[1] else 1 / saver[1]
            masks(*saver)[1].scale_outside(residual, kept)


def _candidates(step: Step, shares: Shares, weights: Tensor, offer: ParcelFormat) -> Sparse:
    """The sums in this rank's share that were just offered to it, and its largest from before."""
    outgoing, own = _largest(step, shares, weights, offer.capacity)
    if step.ranks == 1:
        return own.to(cpu.CPU)
    grown = _exchange_offers(step, offer, outgoing)
    return cpu.merge(own.to(cpu.CPU), grown, replace=True)


def _largest(step: Step, shares: Shares, weights: Tensor, for_each: int) -> list[Sparse]:
    """So many entries for each other rank's share, and for this rank's own. None is zero."""
    counts = (step.ranks - 1) * for_each, for_each
    rooms = [part.sizes if step.used is None else part.sizes * step.used for part in shares.parts]

    def search(rooms: list[Tensor], counts: Sequence[int]) -> tuple[list[Sparse], list[Tensor]]:
        tables = [
            plan.apportion(shares.edges, weights, room, count, _seed(step))
            for room, count in zip(rooms, counts, strict=True)
        ]
        searches = map(Search, tables, (part.mask for part in shares.parts), strict=True)
        return step.select_among(list(searches)), tables

    def by_layer(found: Sparse) -> Tensor:
        return torch.searchsorted(found.positions, step.layout.edges).diff().cpu()

    # Layers that are mostly zero tend to stay so. Asking for as many more as they lacked in the
    # last step usually spares a second search.
    lacked = step.memory.get("lacked", [0, 0])
    results, tables = search(rooms, list(map(operator.add, counts, lacked, strict=True)))
    step.memory["lacked"] = list(map(_shortfall, results, tables, counts, strict=True))
    has_probed = False
    while any(map(_is_short, results, tables, counts, strict=True)):
        # Some layers have too few entries that are not zero, so the others get their quotas.
        for i, found in enumerate(map(by_layer, results)):
            rooms[i] = found.where(found < tables[i][:, QUOTA], rooms[i])
        if not has_probed:  # for all the empty layers at once
            firsts, _ = search([room.clamp(max=1) for room in rooms], [len(weights)] * 2)
            rooms = [room * by_layer(first) for room, first in zip(rooms, firsts, strict=True)]
            has_probed = True
        results, tables = search(rooms, counts)
    return results


def _shortfall(found: Sparse, segments: Tensor, wanted: int) -> int:
    """A little less than was missing, because a parcel that overflows takes longer to pack."""
    missing = int(segments[:, QUOTA].sum()) - found.positions.numel()
    if missing <= (1 - ENOUGH) * wanted:
        return 0
    return min(missing - wanted // 100, MOST_EXTRA * wanted)


def _is_short(found: Sparse, segments: Tensor, wanted: int) -> bool:
    count = found.positions.numel()
    return count < ENOUGH * wanted and count < int(segments[:, QUOTA].sum())


def _exchange_offers(step: Step, parcels: ParcelFormat, entries: Sparse) -> Sparse:
    """Moves entries into their owners' residuals. Returns the sums where any came here."""
    others, device = [rank for rank in range(step.ranks) if rank != step.rank], step.layout.device
    entries = entries.to(cpu.CPU)
    outgoing = parcels.pack(entries, others)
    step.residual.write(*entries.to(device))
    sizes = [parcels.size * (rank != step.rank) for rank in range(step.ranks)]
    incoming = step.exchange.all_to_all(outgoing, sizes, sizes)
    offered = parcels.unpack(incoming, [step.rank] * len(others)).to(device)
    step.residual.add_and_read(*offered)
    return offered.to(cpu.CPU)


def _best(step: Step, shares: Shares, candidates: Sparse) -> tuple[Sparse, int]:
    """The same fraction of each layer's candidates, so that quotas follow all ranks' norms.

    Also returns how many candidates there were, so that the caller need not keep them.
    """
    # The owners take turns at the remainder, which is all of k if that is below their number.
    quota = plan.even_shares(step.k, step.ranks)[(step.rank - step.number * step.k) % step.ranks]
    bounds = torch.searchsorted(candidates.positions, shares.edges)
    counts = bounds.diff()
    runs = plan.apportion(bounds, counts.double(), counts, quota, _seed(step))
    values, everything = candidates.values, masks(0, 1)[0]
    [best] = cpu.bind_vector(values).select_among([Search(runs, everything)])
    return Sparse(candidates.positions.index_select(0, best.positions), best.values), len(values)


def _seed(step: Step) -> int:
    return step.number + 1000 * step.rank


def _falls_short(step: Step, announced: Sparse, parcels: Tensor) -> bool:
    """Whether too few were announced, although k entries may not be zero."""
    count = announced.positions.numel()
    if count >= ENOUGH * step.k:
        return False
    spares = parcels.view(step.ranks, -1)[:, -1].tolist()
    return MAY_HAVE_MORE in spares or count + sum(spares) >= step.k


def _average_exactly(step: Step) -> Sparse:
    """For the rare gradient whose few entries crowd into some shares. It takes more rounds."""
    least = torch.tensor([LEAST_DENORMAL], dtype=torch.float32, device="cpu")
    counts = step.agree(step.residual.count_reaching(least).clamp_(max=step.k)).view(-1)
    positions = union_of_tops(step, dict(enumerate(counts.tolist())))
    if (count := len(positions)) > step.k:
        positions = positions[torch.arange(step.k, device=positions.device) * count // step.k]
    return step.average(positions)
