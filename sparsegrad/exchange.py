"""Moving bytes between ranks, and counting them. A step calls torch.distributed only here."""

import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, Work

from sparsegrad import gloo, routes
from sparsegrad.ops.interface import upload

# Among more, a message to each would cost more than it carries, so an all-gather goes in stages.
MOST_RANKS_GATHERED_AT_ONCE = 64

TAG = 0x5347  # keeps our messages apart from any that the script sends in the same group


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
        self._transfer(sends, receives)
        self._count(started, sum(message.nbytes for message in sends.values()))
        return upload(inbox, outbox.device)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sums each tensor over the ranks, in place."""
        if tensors and self.ranks > 1:
            started, size = time.perf_counter(), sum(map(stored_bytes, tensors))
            self._all_reduce(tensors)
            self._count(started, all_reduce_bytes(size, self.ranks))

    def _count(self, started: float, bytes_sent: int) -> None:
        self.bytes_sent += bytes_sent
        self.rounds += 1
        self.seconds += time.perf_counter() - started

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


class GroupExchange(Exchange):
    """Over a process group, for a model on `device`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        # Gloo cannot send pairwise from a GPU, and NCCL sends from nowhere else.
        is_gloo = f"{device.type}:gloo" in dist.get_backend_config(group)
        super().__init__(group.rank(), group.size(), torch.device("cpu") if is_gloo else device)
        self._group, self._is_gloo = group, is_gloo
        self._socket_threads = gloo.socket_threads() if is_gloo else []

    def everyone_came(self, occasion: str, timeout: float) -> bool:
        """A roll call through the group's store, which leaves the group sound if it fails.

        Rank 0 decides for all, and only it counts the time: it is the rank that scripts single
        out, both to save alone by mistake and to be late for good reason.
        """
        store = PrefixStore(f"sparsegrad/{occasion}", self._group.get_group_store())
        call = store.add(f"calls/{self.rank}", 1)
        store.add(f"came/{call}", 1)
        if self.rank == 0:
            deadline = time.monotonic() + timeout
            while store.add(f"came/{call}", 0) < self.ranks and time.monotonic() < deadline:
                time.sleep(0.005)
            store.set(f"verdict/{call}", str(store.add(f"came/{call}", 0) == self.ranks))
        return store.get(f"verdict/{call}") == b"True"

    def _transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        post = self._post_singly if self._is_gloo else self._post_as_batch
        for work in post(self._in_turn(sends), self._in_turn(receives)):
            work.wait()

    def _in_turn(self, messages: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Those that are not empty, as bytes, from the next rank on, so none gets all at once."""
        peers = sorted(messages, key=lambda peer: (peer - self.rank) % self.ranks)
        return {peer: messages[peer].view(torch.uint8) for peer in peers if messages[peer].numel()}

    def _post_singly(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> list[Work]:
        """Gloo holds a message back until its receiver has asked for it. Its own all-to-all asks
        after sending, so the request queues behind the data, and the two directions take turns.
        """
        with gloo.not_preempting(self._socket_threads):
            asked = [self._group.recv([room], peer, TAG) for peer, room in receives.items()]
            return asked + [self._group.send([data], peer, TAG) for peer, data in sends.items()]

    def _post_as_batch(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> list[Work]:
        """NCCL may run a batch one by one, which only an order common to all ranks can survive."""
        operation = functools.partial(dist.P2POp, group=self._group, tag=TAG)
        links = sorted([(self.rank, to) for to in sends] + [(by, self.rank) for by in receives])
        batch = [
            operation(dist.isend, sends[receiver], group_peer=receiver)
            if sender == self.rank
            else operation(dist.irecv, receives[sender], group_peer=sender)
            for sender, receiver in links
        ]
        return dist.batch_isend_irecv(batch) if batch else []

    def _all_reduce(self, tensors: Sequence[Tensor]) -> None:
        for work in [dist.all_reduce(t, group=self._group, async_op=True) for t in tensors]:
            work.wait()
