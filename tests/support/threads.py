"""Ranks as threads over an exchange in memory, for worlds too large for processes."""

import queue
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch

from sparsegrad.comm.exchange import Exchange


class MemoryExchange(Exchange):
    """As strict as Gloo about sizes. `log` has (ranks sent to, bytes sent) for each round."""

    def __init__(self, rank, links):
        super().__init__(rank, len(links), torch.device("cpu"))
        self._links = links  # [sender][receiver]
        self.log = []

    def everyone_came(self, occasion, timeout):
        return len(self.all_gather(torch.zeros(1))) == self.ranks

    def _receive(self, source, size):
        message = self._links[source][self.rank].get(timeout=120)
        assert message is not None, "another rank failed"
        assert message.numel() == size, f"expected {size} from {source}, got {message.numel()}"
        return message

    def _transfer(self, sends, receives):
        self.log.append((len(sends), sum(message.nbytes for message in sends.values())))
        for peer, message in sends.items():
            self._links[self.rank][peer].put(message.clone())
        for peer, inbox in receives.items():
            inbox.copy_(self._receive(peer, len(inbox)))

    def _all_reduce(self, tensors):
        for tensor in tensors:
            own = tensor.clone()
            for link in self._links[self.rank]:
                link.put(own)
            tensor.copy_(sum(self._receive(source, own.numel()) for source in range(self.ranks)))


def run(ranks, function, *args, **kwargs):
    """Each rank's result of `function(exchange, ...)`."""
    links = [[queue.SimpleQueue() for _ in range(ranks)] for _ in range(ranks)]
    with ThreadPoolExecutor(ranks) as executor:
        futures = [
            executor.submit(function, MemoryExchange(rank, links), *args, **kwargs)
            for rank in range(ranks)
        ]
        finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for link in (link for row in links for link in row):
            link.put(None)  # wakes any rank that waits for one that failed
        for future in finished:
            future.result()
    return [future.result() for future in futures]
