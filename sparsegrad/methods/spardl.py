"""SparDL (arXiv:2304.00737): a sparse all-reduce whose messages never grow."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sparsegrad import checks
from sparsegrad.comm.pairs import PairFormat
from sparsegrad.methods.base import Method
from sparsegrad.methods.step import Step
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment, Sparse
from sparsegrad.ops.rounding import narrow

PAIR_BYTES = 3.1  # a bfloat16 value and a coded position, at density 0.01


@dataclass(frozen=True)
class SparDL(Method):
    """Ranks send their own (position, value) pairs, and sums are cut back at every hop.

    More `teams` take fewer rounds and more bytes. `gather` is how the teams combine their blocks:
    "recursive" (R-SAG), "bruck" (B-SAG), or "auto" for the first wherever it can run.
    """

    teams: int = 1
    gather: Literal["auto", "recursive", "bruck"] = "auto"

    def __post_init__(self) -> None:
        checks.whole_number("teams", self.teams, least=1)
        if self.gather not in ("auto", "recursive", "bruck"):
            raise ValueError(f"gather must be 'auto', 'recursive' or 'bruck', got {self.gather!r}")
        if self.gather == "recursive" and self.teams.bit_count() > 1:
            raise ValueError(f"gather='recursive' needs a power of two teams, got {self.teams}")

    def check(self, ranks: int) -> None:
        if ranks % self.teams:
            raise ValueError(f"SparDL's teams must divide the {ranks} ranks, got {self.teams}")

    @staticmethod
    def suggest_teams(world_size: int, k: int, latency: float, bandwidth: float) -> int:
        """The number of teams with the shortest exchange, by rounds * latency + bytes / bandwidth.

        `latency` is in seconds a round, and `bandwidth` in bytes a second.
        """
        checks.whole_number("world_size", world_size, least=1)
        checks.whole_number("k", k, least=1)
        checks.positive("latency", latency)
        checks.positive("bandwidth", bandwidth)

        def seconds(teams: int) -> float:
            size = world_size // teams
            rounds = 2 * len(_distances(size)) + len(_distances(teams))
            pairs = SparDL(teams).most_blocks_sent(size) * k / size
            return rounds * latency + pairs * PAIR_BYTES / bandwidth

        return min((t for t in range(1, world_size + 1) if world_size % t == 0), key=seconds)

    @property
    def _recursive(self) -> bool:
        return self.teams == 1 or (self.gather != "bruck" and self.teams.bit_count() == 1)

    def most_blocks_sent(self, team_size: int) -> int:
        between_teams = len(_distances(self.teams)) if self._recursive else self.teams - 1
        return 2 * (team_size - 1) + between_teams

    def reduce(self, step: Step) -> Sparse:
        size = step.ranks // self.teams
        team, place = divmod(step.rank, size)
        teammates = range(team * size, (team + 1) * size)
        counterparts = range(place, step.ranks, size)  # who keeps the same block in each team
        blocks = _blocks(step, size)
        block_format = PairFormat(step.ops, step.wire_dtype, [[block] for block in blocks])
        step.plan_to_send(self.teams * self.most_blocks_sent(size) * sum(block_format.sizes))

        ledger = Ledger(step)
        _reduce_scatter(step, ledger, teammates, blocks)
        combine = _combine_recursively if self._recursive else _combine_by_bruck
        kept = block_format.pack(combine(step, ledger, counterparts, blocks[place]), place)
        messages = _all_gather(step, teammates, kept, block_format.sizes)
        positions, sums = block_format.unpack(messages)
        if not self._recursive:  # drop the zeros that filled short blocks
            nonzero = sums.nonzero().view(-1)
            positions, sums = positions[nonzero], sums[nonzero]
        ledger.restore_outside(positions)
        return Sparse(positions, sums.float().div_(step.ranks))


class Ledger:
    """Global residual collection: changes to the residual stand only at the result's positions.

    There, each rank is left with what it dropped on the way. Elsewhere nothing was delivered, so
    each gets its own original value back.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._earlier: list[tuple[Tensor, Tensor]] = []  # positions, and the values that they had

    def _note(self, positions: Tensor) -> None:
        compact = positions.int() if self._step.entries < 2**31 else positions
        self._earlier.append((compact, self._step.residual.read(positions)))

    def take_top(self, blocks: Sequence[Segment]) -> Sparse:
        positions = self._step.select(blocks)
        self._note(positions)
        return Sparse(positions, self._step.residual.take(positions, self._step.wire_dtype))

    def add(self, pairs: Sparse) -> None:
        self._note(pairs.positions)
        self._step.residual.add(*pairs)

    def cut(self, sums: Sparse, quota: int, holders: int, last: bool) -> Sparse:
        """The top of `sums`, for the wire. `holders` ranks drop the same, so each keeps a share."""
        top = self._step.ops.topk(sums.values, quota)
        exact = sums.values[top]
        values = narrow(exact, self._step.wire_dtype)
        rounded_off = exact.sub_(values)
        positions = sums.positions[top]
        if last:  # these are the block's result, and nothing dropped elsewhere would stand
            self._step.residual.add(positions, rounded_off.div_(holders))
        else:
            self.add(Sparse(sums.positions, sums.values.index_copy(0, top, rounded_off) / holders))
        return Sparse(positions, values)

    def restore_outside(self, result: Tensor) -> None:
        residual = self._step.residual
        inside = residual.read(result)
        while self._earlier:
            positions, values = self._earlier.pop()
            residual.write(positions.long(), values)
        residual.write(result, inside)


def _distances(members: int) -> list[int]:
    """1, 2, 4 and so on, below `members`."""
    return [1 << power for power in range((members - 1).bit_length())]


def _blocks(step: Step, count: int) -> list[Segment]:
    # Striped, or equal quotas would starve the block that has the layers with large gradients.
    lengths = step.stripe(count)
    starts = list(itertools.accumulate(lengths, initial=0))
    quotas = plan.even_shares(step.k, count)
    if max(quotas) <= min(lengths):  # take turns at the remainder, which is all of k if k < count
        turn = step.number * step.k % count
        quotas = quotas[count - turn :] + quotas[: count - turn]
    return [Segment(starts[i], lengths[i], quotas[i], step.rank) for i in range(count)]


def _reduce_scatter(step: Step, ledger: Ledger, team: range, blocks: list[Segment]) -> None:
    """Spar-Reduce-Scatter: leaves the team's sum for this rank's block in its residual."""
    size, place = len(team), team.index(step.rank)

    def bag(first: int, count: int) -> list[Segment]:
        return sorted(blocks[(first + offset) % size] for offset in range(count))

    for distance in reversed(_distances(size)):
        count = min(distance, size - distance)
        outgoing = bag(place + distance, count)
        message = PairFormat(step.ops, step.wire_dtype, [outgoing]).pack(ledger.take_top(outgoing))
        incoming = PairFormat(step.ops, step.wire_dtype, [bag(place, count)])
        to, source = team[(place + distance) % size], team[place - distance]
        ledger.add(incoming.unpack([step.exchange.swap(message, to, source, incoming.sizes[0])]))


def _all_gather(step: Step, members: range, message: Tensor, sizes: list[int]) -> list[Tensor]:
    """Bruck's all-gather: every member's message, in the members' order."""
    size, place = len(members), members.index(step.rank)
    sizes = sizes[place:] + sizes[:place]  # from here on, offsets count from this rank
    held = [message]
    for distance in _distances(size):
        count = min(distance, size - distance)
        incoming = sizes[distance : distance + count]
        to, source = members[place - distance], members[(place + distance) % size]
        received = step.exchange.swap(torch.cat(held[:count]), to, source, sum(incoming))
        held += received.split(incoming)
    return held[size - place :] + held[: size - place]


def _combine_recursively(step: Step, ledger: Ledger, peers: range, block: Segment) -> Sparse:
    """R-SAG: recursive doubling, with a cut after each merge."""
    team = peers.index(step.rank)
    pair_format = PairFormat(step.ops, step.wire_dtype, [[block]])
    kept = ledger.take_top([block])
    for distance in _distances(len(peers)):
        partner = peers[team ^ distance]
        size = pair_format.sizes[0]
        kept = step.ops.merge(
            kept,
            pair_format.unpack(
                [step.exchange.swap(pair_format.pack(kept), partner, partner, size)]
            ),
        )
        holders = 2 * distance
        kept = ledger.cut(kept, block.quota, holders, last=holders == len(peers))
    return kept


def _combine_by_bruck(step: Step, ledger: Ledger, peers: range, block: Segment) -> Sparse:
    """B-SAG: every team sends its top h, and h moves until their union just fills the quota."""
    teams = len(peers)
    share = step.memory.setdefault("share", 1 / teams)  # h / quota, which outlasts a change of k
    top = block._replace(quota=min(block.quota, max(1, round(share * block.quota))))
    sums = _sum_of_tops(step, ledger, peers, top)
    if block.quota:
        _move_share(step, teams, block.quota, union=len(sums.positions))
    if (missing := block.quota - len(sums.positions)) > 0:  # the team expects a full message
        sums = step.ops.merge(sums, _zeros_beside(sums.positions, block.start, missing))
    return ledger.cut(sums, block.quota, holders=teams, last=True)


def _sum_of_tops(step: Step, ledger: Ledger, peers: range, top: Segment) -> Sparse:
    top_format = PairFormat(step.ops, step.wire_dtype, [[top]] * len(peers))
    message = top_format.pack(ledger.take_top([top]))
    pairs = top_format.unpack(_all_gather(step, peers, message, top_format.sizes))
    terms = map(Sparse, *(half.view(len(peers), top.quota) for half in pairs), strict=False)
    return functools.reduce(step.ops.merge, terms)  # in team order, so that teams stay identical


def _zeros_beside(taken: Tensor, start: int, count: int) -> Sparse:
    """At the first `count` positions from `start` that are not taken."""
    free = torch.arange(start, start + count, device=taken.device)
    free_before = torch.arange(0, -len(taken), -1, device=taken.device).add_(taken)
    free += torch.searchsorted(free_before, free, right=True)
    return Sparse(free, torch.zeros_like(free, dtype=torch.float32))


def _move_share(step: Step, teams: int, quota: int, union: int) -> None:
    memory, span = step.memory, 1 - 1 / teams
    move = memory.get("move", span / 100)
    repeats = memory.get("repeats", 0) + 1
    if (move > 0) != (union < quota):  # overshot
        move, repeats = -move / 2, 0
    elif repeats == 2:
        move, repeats = move * 2, 0
    length = min(span / 4, max(abs(move), span / 400))  # neither stalls nor leaps
    memory["move"], memory["repeats"] = (length if move > 0 else -length), repeats
    memory["share"] = min(1.0, max(1 / teams, memory["share"] + memory["move"]))
