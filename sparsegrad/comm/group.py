"""An exchange over a process group. Nothing else in the package calls torch.distributed."""

import functools
import time
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, ProcessGroup, Work

from sparsegrad.comm import gloo
from sparsegrad.comm.exchange import Exchange

TAG = 0x5347  # keeps our messages apart from any that the script sends in the same group


def connect(group: ProcessGroup | Exchange | None, device: torch.device) -> Exchange:
    """`None` is the default group."""
    if isinstance(group, Exchange):
        return group
    if not dist.is_initialized():
        raise RuntimeError(
            "sparsegrad needs a process group: call torch.distributed.init_process_group first"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a process group that has this rank, got {group!r}")
    return GroupExchange(group, device)


class GroupExchange(Exchange):
    """Over a process group, for a model on `device`."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        # Gloo cannot send pairwise from a GPU, and NCCL sends from nowhere else.
        is_gloo = f"{device.type}:gloo" in dist.get_backend_config(group)
        super().__init__(group.rank(), group.size(), torch.device("cpu") if is_gloo else device)
        self._group, self._is_gloo = group, is_gloo
        self._socket_threads = gloo.socket_threads() if is_gloo else []

    def everyone_came(self, occasion: str, timeout: float) -> bool:
        """It goes through the group's store.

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
