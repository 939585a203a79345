"""Keeping Gloo's socket threads from stalling a rank that has no core to spare.

When data arrives on a connection that the caller has locked, Gloo's thread spins until the lock is
free. If it has just preempted that caller, both lose a scheduler tick: ten times a round's own
time. Under Linux's batch policy it has the same share of the CPU, but does not preempt on waking.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_OWN_THREADS = Path("/proc/self/task")


def socket_threads() -> list[int]:
    """None except on Linux."""
    found = []
    for name in _OWN_THREADS.glob("*/comm"):
        with contextlib.suppress(OSError):  # a thread that has just ended
            if name.read_bytes() == b"gloo_tcp_loop\n":
                found.append(int(name.parent.name))
    return found


@contextlib.contextmanager
def not_preempting(threads: list[int]) -> Iterator[None]:
    changed = [one for one in threads if _switch(one, os.SCHED_OTHER, os.SCHED_BATCH)]
    try:
        yield
    finally:
        for thread in changed:
            _switch(thread, os.SCHED_BATCH, os.SCHED_OTHER)


def _switch(thread: int, old: int, new: int) -> bool:
    try:
        if os.sched_getscheduler(thread) != old:
            return False
        os.stat(f"{_OWN_THREADS}/{thread}")  # or its number may have passed to another process
        os.sched_setscheduler(thread, new, os.sched_param(0))
    except OSError:  # as in some sandboxes; it only costs time
        return False
    return True
