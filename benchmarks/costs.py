"""A model of each method's exchange: its rounds, their bytes, and their time on a given link.

The hard threshold has none of its own: it is Top-k at whatever density it drifts to.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparsegrad import SumTopK
from sparsegrad.comm import routes
from sparsegrad.comm.exchange import MOST_RANKS_GATHERED_AT_ONCE
from sparsegrad.core.agreement import MOST_RANKS_IN_ONE_ROUND
from sparsegrad.methods.exdyna import HEADROOM, LADDER
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment, as_table

METHODS = ("sumtopk", "deft", "exdyna", "cltk", "topk", "spardl")
HEADER_BYTES, CHECKSUM_BYTES, VALUE_BYTES = 32, 4, 2
MESSAGE_OVERHEAD = 400  # bytes: Gloo's three headers and the packets that carry them
FRAMING = 1514 / 1448  # of Ethernet, IP and TCP


class Round(NamedTuple):
    messages: int  # that a rank sends
    bytes: float  # in all of them, as the mean over the ranks
    skew: float = 1  # the busiest rank's bytes over that


class Link(NamedTuple):
    megabits: float
    latency: float = 0.5e-3  # seconds a round
    message_seconds: float = 50e-6  # of a rank's own time

    def seconds(self, rounds: list[Round]) -> float:
        messages = sum(one.messages for one in rounds)
        size = FRAMING * sum(one.bytes * one.skew for one in rounds) + MESSAGE_OVERHEAD * messages
        on_the_wire = 8 * size / (1e6 * self.megabits)
        return len(rounds) * self.latency + messages * self.message_seconds + on_the_wire


class Job(NamedTuple):
    entries: int
    layers: int
    density: float
    ranks: int

    @property
    def k(self) -> int:
        return round(self.density * self.entries)

    def dense(self) -> list[Round]:
        """A ring all-reduce of float32."""
        return [Round(1, 4 * self.entries / self.ranks)] * (2 * (self.ranks - 1))

    def agreement(self, method: str) -> list[Round]:
        stages = routes.stages(0, self.ranks, MOST_RANKS_IN_ONE_ROUND)
        size = HEADER_BYTES + (4 if len(stages) == 1 else 2) * self.layers
        size = CHECKSUM_BYTES if method == "sumtopk" else size
        rounds = [Round(len(s.sources) - 1, (len(s.sources) - 1) * size) for s in stages]
        if method == "exdyna":
            most = HEADROOM * self.k / self.ranks
            width = next(
                width for width, limit in [(1, 2**8), (2, 2**15), (4, 2**31)] if most < limit
            )
            rounds += self._gather(self.ranks * len(LADDER) * width)
        return rounds

    def sparse(self, method: str) -> list[Round]:
        return [*self.agreement(method), *self._payload(method)]

    def _payload(self, method: str) -> Iterator[Round]:
        ranks, count, code = self.ranks, self.k, _code_bytes(self.entries, self.k)
        if method == "sumtopk":
            offer, announcement = SumTopK().formats(self.entries, count, ranks)
            yield Round(ranks - 1, (ranks - 1) * offer.size)
            yield from self._gather(ranks * announcement.size)
            return
        if method == "spardl":
            block = (VALUE_BYTES * count + code) / ranks
            for power in range((ranks - 1).bit_length()):
                yield from [Round(1, min(2**power, ranks - 2**power) * block)] * 2
            return
        if method == "deft":  # each of its many segments is padded to whole bytes
            sizes = torch.tensor(plan.even_shares(self.entries, self.layers))
            segments = plan.deft(sizes, torch.ones(self.layers), count, range(ranks))
            code = sum(plan.coded_sizes(segments, ranks))
        if method == "topk":  # at its worst, where the ranks' choices are independent
            code, count = ranks * code, self.entries * (1 - (1 - self.density) ** ranks)
        yield from self._gather(code, from_one_rank=method == "cltk")
        if ranks == 2:
            yield Round(1, VALUE_BYTES * count)
        else:
            yield Round(ranks - 1, VALUE_BYTES * count * (ranks - 1) / ranks)
            yield from self._gather(VALUE_BYTES * count)

    def _gather(self, size: float, from_one_rank: bool = False) -> Iterator[Round]:
        for sources, _ in routes.stages(0, self.ranks, MOST_RANKS_GATHERED_AT_ONCE):
            share, messages = len(sources[0]) / self.ranks, len(sources) - 1
            yield Round(messages, messages * share * size, 1 / share if from_one_rank else 1)


def _code_bytes(entries: int, k: int) -> int:
    return plan.coded_sizes(as_table([Segment(0, entries, k, 0)]), 1)[0]
