"""A pool of real Gloo ranks that all tests share, because starting one takes seconds."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=120)

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def _join(rank, size, store_path, timeout=TIMEOUT):
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def _run_and_exit(rank, size, folder, function, args):
    _join(rank, size, f"{folder}/store", timeout=10 * TIMEOUT)  # so that it cannot end a hang
    try:
        function(dist.group.WORLD, *args)
    except Exception as error:
        Path(folder, str(rank)).write_text(type(error).__name__)
        raise


def run_to_exit(size, function, *args):
    """Runs new ranks. Gives the name of the exception that ended each, or else its exit code."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            CONTEXT.Process(target=_run_and_exit, args=(rank, size, folder, function, args))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        outcomes = []
        for rank, process in enumerate(ranks):
            process.join(TIMEOUT.total_seconds())
            note = Path(folder, str(rank))
            outcomes.append(note.read_text() if note.exists() else process.exitcode)
        for process in ranks:
            process.kill()
        return outcomes


def _serve(rank, size, store_path, connection):
    _join(rank, size, store_path)
    # A smaller world is the pool's last ranks, so that ranks in it differ from the global ones.
    groups = {n: dist.new_group(range(size - n, size), TIMEOUT) for n in range(1, size)}
    groups[size] = dist.group.WORLD
    while True:
        ranks, function, args, kwargs = pickle.loads(connection.recv_bytes())
        try:
            torch.manual_seed(0)
            reply = True, function(groups[ranks], *args, **kwargs)
        except BaseException:
            reply = False, traceback.format_exc()
        connection.send_bytes(pickle.dumps(reply))  # by value, not through shared memory


class Pool:
    def __init__(self, size):
        self.size = size
        self._workers = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            arguments = rank, self.size, f"{self._folder.name}/store", theirs
            process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def run(self, ranks, function, *args, **kwargs):
        """Each rank's result of `function(group, ...)`. A failure or a hang restarts the pool."""
        if not self._workers:
            self._start()
        connections = [connection for _, connection in self._workers[-ranks:]]
        results, deadline = {}, time.monotonic() + TIMEOUT.total_seconds()
        try:
            for connection in connections:
                connection.send_bytes(pickle.dumps((ranks, function, args, kwargs)))
            while waiting := [c for c in connections if c not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[connections.index(c) for c in waiting]} hang"
                succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert succeeded, f"rank {connections.index(ready[0])}:\n{results[ready[0]]}"
        except BaseException:
            self.close()
            raise
        return [results[connection] for connection in connections]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []
