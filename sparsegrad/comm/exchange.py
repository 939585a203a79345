"""Moving bytes between ranks, and counting them."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparsegrad.comm import routes
from sparsegrad.ops.interface import upload
from sparsegrad.profiling import stage

# Among more, a message to each would cost more than it carries, so an all-gather goes in stages.
MOST_RANKS_GATHERED_AT_ONCE = 64

SMALL_BYTES = 2**20  # below this, a tensor's own all-reduce costs more than copying it


def all_reduce_bytes(size: int, ranks: int) -> int:
    """What one rank sends in a ring all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) // ranks


class Exchange(ABC):
    """Blocking rounds of messages, which are vectors of any dtype.

    Every size counts elements and must be known at both ends: Gloo aborts on a mismatch.
    """

    def __init__(self, rank: int, ranks: int, device: torch.device) -> None:
        """`device` is where messages must be to travel."""
        self.rank, self.ranks, self._device = rank, ranks, device
        self.reset_counts()

    def reset_counts(self) -> None:
        self.bytes_sent = 0
        self.agreement_bytes = 0  # callers say which those are
        self.rounds = 0
        self.seconds = 0.0

    def all_to_all(self, messages: Tensor, sizes: Sequence[int], incoming: Sequence[int]) -> Tensor:
        """Sends rank i the i-th run of `messages`. Returns the runs sent here, in rank order."""
        runs = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        return self._round(messages, dict(enumerate(runs)), dict(enumerate(incoming)))

    def all_gather(self, message: Tensor, incoming: Sequence[int] | None = None) -> Tensor:
        """Every rank's message, in rank order. They have one size unless `incoming` lists them."""
        sizes = incoming or [message.numel()] * self.ranks
        for sources, targets in routes.stages(self.rank, self.ranks, MOST_RANKS_GATHERED_AT_ONCE):
            heard = {peer: sum(sizes[group.start : group.stop]) for peer, group in sources.items()}
            message = self.relay(message, targets, heard)
        return message

    def swap(self, message: Tensor, to: int, source: int, incoming: int) -> Tensor:
        """Sends to one rank while receiving from another, with no word to the rest."""
        return self.relay(message, [to], {source: incoming})

    def relay(self, message: Tensor, targets: Sequence[int], incoming: Mapping[int, int]) -> Tensor:
        """Sends one message to several ranks. Returns those from `incoming`, end to end."""
        return self._round(message, dict.fromkeys(targets, slice(None)), incoming)

    def _round(
        self, outbox: Tensor, runs: Mapping[int, slice], incoming: Mapping[int, int]
    ) -> Tensor:
        if self.ranks == 1:
            return outbox
        started = time.perf_counter()
        staged = upload(outbox, self._device).contiguous()
        inbox = staged.new_empty(sum(incoming.values()))
        sends = {peer: staged[run] for peer, run in runs.items()}
        receives = dict(zip(incoming, inbox.split_with_sizes([*incoming.values()]), strict=True))
        if self.rank in sends:
            receives.pop(self.rank).copy_(sends.pop(self.rank))
        with stage("exchange"):
            self._transfer(sends, receives)
        self._count(started, sum(message.nbytes for message in sends.values()))
        return upload(inbox, outbox.device)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sums each tensor over the ranks, in place."""
        if tensors and self.ranks > 1:
            started, size = time.perf_counter(), sum(map(stored_bytes, tensors))
            with stage("exchange"):
                self._all_reduce(tensors)
            self._count(started, all_reduce_bytes(size, self.ranks))

    def all_reduce_coalesced(self, vectors: Sequence[Tensor]) -> None:
        """The same for vectors that may be many and small."""
        small: dict[torch.dtype, list[Tensor]] = {}
        for vector in vectors:
            if vector.nbytes < SMALL_BYTES:
                small.setdefault(vector.dtype, []).append(vector)
        joined = [torch.cat(parts) for parts in small.values()]
        self.all_reduce([*joined, *(v for v in vectors if v.nbytes >= SMALL_BYTES)])
        for whole, parts in zip(joined, small.values(), strict=True):
            torch.split_with_sizes_copy(whole, [len(part) for part in parts], out=parts)

    def _count(self, started: float, bytes_sent: int) -> None:
        self.bytes_sent += bytes_sent
        self.rounds += 1
        self.seconds += time.perf_counter() - started

    @abstractmethod
    def everyone_came(self, occasion: str, timeout: float) -> bool:
        """A roll call, which leaves the exchange sound if it fails."""

    @abstractmethod
    def _transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None: ...

    @abstractmethod
    def _all_reduce(self, tensors: Sequence[Tensor]) -> None: ...


def reinterpret(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """`view`, which refuses some empty tensors for their strides."""
    return vector.view(dtype) if vector.numel() else vector.new_empty(0, dtype=dtype)


def stored_bytes(tensor: Tensor) -> int:
    if tensor.is_sparse:
        return tensor._indices().nbytes + tensor._values().nbytes
    return tensor.nbytes
