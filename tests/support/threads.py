"""Ranks as threads over an exchange in memory, for worlds too large for processes."""

import queue
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch

from sparsegrad.exchange import Exchange


class MemoryExchange(Exchange):
    """As strict as Gloo about sizes. `log` has (kind, bytes sent) for each round."""

    def __init__(self, rank, links):
        super().__init__(rank, len(links))
        self._links = links  # [sender][receiver]
        self.log = []

    def _receive(self, source, size):
        message = self._links[source][self.rank].get(timeout=120)
        assert message is not None, "another rank failed"
        assert message.numel() == size, f"expected {size} from {source}, got {message.numel()}"
        return message

    def _all_to_all(self, messages, sizes, incoming):
        self.log.append(("all to all", sum(sizes) - sizes[self.rank]))
        for link, message in zip(
            self._links[self.rank], messages.clone().split(sizes), strict=True
        ):
            link.put(message)
        return torch.cat([self._receive(source, size) for source, size in enumerate(incoming)])

    def _swap(self, message, to, source, incoming):
        self.log.append(("swap", len(message)))
        self._links[self.rank][to].put(message.clone())
        return self._receive(source, incoming)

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
