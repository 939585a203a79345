"""Moving bytes between ranks, and counting them. A step calls torch.distributed only here."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore


def all_reduce_bytes(size: int, ranks: int) -> int:
    """What one rank sends in a ring all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) // ranks


class Exchange(ABC):
    """Blocking rounds of messages, which are vectors of any dtype.

    Every size counts elements and must be known at both ends: Gloo aborts on a mismatch.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self.reset_counts()

    def reset_counts(self) -> None:
        self.bytes_sent = 0
        self.agreement_bytes = 0  # callers say which those are
        self.rounds = 0
        self.seconds = 0.0

    def all_to_all(self, messages: Tensor, sizes: Sequence[int], incoming: Sequence[int]) -> Tensor:
        """Sends rank i the i-th run of `messages`. Returns the runs sent here, in rank order."""
        if self.ranks == 1:
            return messages
        started, width = time.perf_counter(), messages.element_size()
        received = self._all_to_all(
            _as_bytes(messages), [width * s for s in sizes], [width * s for s in incoming]
        )
        self._count(started, messages.nbytes - width * sizes[self.rank])
        return reinterpret(received.to(messages.device), messages.dtype)

    def all_gather(self, message: Tensor, incoming: Sequence[int] | None = None) -> Tensor:
        """Every rank's message, in rank order. They have one size unless `incoming` lists them."""
        sizes = [message.numel()] * self.ranks
        return self.all_to_all(torch.cat([message] * self.ranks), sizes, incoming or sizes)

    def swap(self, message: Tensor, to: int, source: int, incoming: int) -> Tensor:
        """Sends to one rank while receiving from another, with no word to the rest."""
        started = time.perf_counter()
        received = self._swap(_as_bytes(message), to, source, incoming * message.element_size())
        self._count(started, message.nbytes)
        return reinterpret(received.to(message.device), message.dtype)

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
    def _all_to_all(self, messages: Tensor, sizes: list[int], incoming: list[int]) -> Tensor: ...

    @abstractmethod
    def _swap(self, message: Tensor, to: int, source: int, incoming: int) -> Tensor: ...

    @abstractmethod
    def _all_reduce(self, tensors: Sequence[Tensor]) -> None: ...


def reinterpret(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """`view`, which refuses some empty tensors for their strides."""
    return vector.view(dtype) if vector.numel() else vector.new_empty(0, dtype=dtype)


def _as_bytes(vector: Tensor) -> Tensor:
    return reinterpret(vector.contiguous(), torch.uint8)


def stored_bytes(tensor: Tensor) -> int:
    if tensor.is_sparse:
        return tensor._indices().nbytes + tensor._values().nbytes
    return tensor.nbytes


class GroupExchange(Exchange):
    """Over a process group, for a model on `device`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        # Gloo cannot send pairwise from a GPU, and NCCL sends from nowhere else.
        self._device = torch.device("cpu") if dist.get_backend(group) == "gloo" else device

    def everyone_came(self, occasion: str, timeout: float) -> bool:
        """A roll call through the group's store, which leaves the group sound if it fails.

        Rank 0 decides for all, and only it counts the time: it is the rank that scripts single
        out, both to save alone by mistake and to be late for good reason.
        """
        group_store = dist.distributed_c10d._get_process_group_store(self._group)
        store = PrefixStore(f"sparsegrad/{occasion}", group_store)
        call = store.add(f"calls/{self.rank}", 1)
        store.add(f"came/{call}", 1)
        if self.rank == 0:
            deadline = time.monotonic() + timeout
            while store.add(f"came/{call}", 0) < self.ranks and time.monotonic() < deadline:
                time.sleep(0.005)
            store.set(f"verdict/{call}", str(store.add(f"came/{call}", 0) == self.ranks))
        return store.get(f"verdict/{call}") == b"True"

    def _inbox(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _all_to_all(self, messages: Tensor, sizes: list[int], incoming: list[int]) -> Tensor:
        inbox = self._inbox(sum(incoming))
        dist.all_to_all_single(inbox, messages.to(self._device), incoming, sizes, self._group)
        return inbox

    def _swap(self, message: Tensor, to: int, source: int, incoming: int) -> Tensor:
        inbox = self._inbox(incoming)
        transfers = [
            dist.P2POp(action, tensor, group=self._group, group_peer=peer)
            for action, tensor, peer in [
                (dist.irecv, inbox, source),
                (dist.isend, message.to(self._device), to),
            ]
            if tensor.numel()
        ]
        for work in dist.batch_isend_irecv(transfers) if transfers else []:
            work.wait()
        return inbox

    def _all_reduce(self, tensors: Sequence[Tensor]) -> None:
        for work in [dist.all_reduce(t, group=self._group, async_op=True) for t in tensors]:
            work.wait()
