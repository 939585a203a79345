"""Top-k of the ranks' sum, which is the default method. docs/methods/sumtopk.md explains it."""

import math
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
SIZE_EXPONENT = -0.25

# A step delivers at least this share of k, if that many entries are not zero.
ENOUGH = 0.95

# Offers scatter among the owners. With this many to spare, even a small quota is nearly always met.
SPARE_OFFERS = 12

LEAST_DENORMAL = 2.0**-149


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
        shares = step.layout.shares(step.rank, step.ranks)
        offer, announcement = self._formats(step)
        step.plan_to_send(step.ranks * (step.ranks - 1) * (offer.size + announcement.size))
        # The owners take turns at the remainder, which is all of k if that is below their number.
        turn, quotas = step.number * step.k % step.ranks, plan.even_shares(step.k, step.ranks)
        quotas = quotas[-turn:] + quotas[:-turn]

        counts = (step.ranks - 1) * offer.capacity, quotas[step.rank]
        outgoing, own = _largest(step, shares, self._weights(step), counts)
        candidates = own.to(cpu.CPU)
        if step.ranks > 1:
            candidates = cpu.merge(
                candidates, _exchange_offers(step, offer, outgoing), replace=True
            )
        chosen = _best(step, shares, candidates, quotas[step.rank])
        parcels = step.exchange.all_gather(announcement.pack(chosen, [step.rank]))
        sums = announcement.unpack(parcels, range(step.ranks))
        if sums.positions.numel() < ENOUGH * step.k and _some_owner_was_full(sums, quotas):
            return _average_exactly(step)
        step.residual.write(*chosen.to(step.layout.device))
        return Sparse(sums.positions, sums.values.div_(step.ranks)).to(step.layout.device)

    def _formats(self, step: Step) -> tuple[ParcelFormat, ParcelFormat]:
        quota = math.ceil(step.k / step.ranks)
        offers = max(round(self.offers * quota), quota + SPARE_OFFERS)
        offers = min(offers, math.ceil(step.entries / step.ranks))
        bits = OFFER_BITS, ANNOUNCED_BITS
        if step.exact_values:
            bits = 8 * step.wire_dtype.itemsize, 8 * step.wire_dtype.itemsize
        return (
            ParcelFormat(step.entries, offers, bits[0], step.ranks),
            ParcelFormat(step.entries, quota, bits[1], step.ranks),
        )

    def _weights(self, step: Step) -> Tensor:
        """Each layer's part of this rank's offers."""
        weights = step.layer_norms.double()
        if self.squared:
            weights.square_()
        else:
            weights.mul_(step.layer_sizes.clamp(min=1).pow(SIZE_EXPONENT))
        weights.div_(float(weights.sum()) or 1)
        # Adam moves a layer as far whatever its norm, so none may go without.
        return weights.clamp_(min=1 / max(self.offers * step.k, 4 * len(weights)))

    @staticmethod
    def disown(residual: Tensor, rank: int, ranks: int) -> None:
        """For a copy of another rank's residual. Its share has sums, which must count only once."""
        masks(rank, ranks)[1].zero_outside(residual)


def _largest(step: Step, shares: Shares, weights: Tensor, counts: tuple[int, int]) -> list[Sparse]:
    """Up to that many entries of the others' shares, and of this rank's own. None is zero."""
    rooms, seed = [part.sizes for part in shares.parts], _seed(step)
    while True:
        searches = [
            Search(plan.apportion(shares.edges, weights, room, count, seed), part.mask)
            for part, room, count in zip(shares.parts, rooms, counts, strict=True)
        ]
        results, is_done = step.select_among(searches), True
        for i, (positions, _) in enumerate(results):
            if positions.numel() >= ENOUGH * counts[i]:
                continue
            # Where a layer has too few entries that are not zero, the others get its quota.
            found = torch.searchsorted(positions, step.layout.edges).diff().cpu()
            is_short = found < searches[i].segments[:, QUOTA]
            rooms[i], is_done = found.where(is_short, rooms[i]), is_done and not is_short.any()
        if is_done:
            return results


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


def _best(step: Step, shares: Shares, candidates: Sparse, quota: int) -> Sparse:
    """The same fraction of each layer's candidates, so that quotas follow all ranks' norms."""
    bounds = torch.searchsorted(candidates.positions, shares.edges)
    counts = bounds.diff()
    runs = plan.apportion(bounds, counts.double(), counts, quota, _seed(step))
    values, everything = candidates.values, masks(0, 1)[0]
    [best] = cpu.bind_vector(values).select_among([Search(runs, everything)])
    return Sparse(candidates.positions.index_select(0, best.positions), best.values)


def _seed(step: Step) -> int:
    return step.number + 1000 * step.rank


def _some_owner_was_full(announced: Sparse, quotas: list[int]) -> bool:
    """If none was, then all entries that are not zero have been offered and announced."""
    owned = (masks(owner, len(quotas))[0].has(announced.positions) for owner in range(len(quotas)))
    return any(own.sum() >= ENOUGH * quota for own, quota in zip(owned, quotas, strict=True))


def _average_exactly(step: Step) -> Sparse:
    """For the rare gradient whose few entries crowd into some of the shares. It takes more rounds."""
    least = torch.tensor([LEAST_DENORMAL], dtype=torch.float32, device="cpu")
    counts = step.agree(step.residual.count_reaching(least).clamp_(max=step.k)).view(-1)
    positions = union_of_tops(step, dict(enumerate(counts.tolist())))
    if (count := len(positions)) > step.k:
        positions = positions[torch.arange(step.k, device=positions.device) * count // step.k]
    return step.average(positions)
