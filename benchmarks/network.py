"""Starts ranks as torchrun does, but each behind a network link of its own. Needs root on Linux:

python benchmarks/network.py --ranks 2 --megabits 100 examples/train.py --task ...

Each rank gets a network namespace, with a veth link to a bridge in another.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

INTERFACE = "link0"
SUBNET = "10.77.0"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _limit(megabits: float) -> str:
    # The burst is a millisecond's worth: a larger one would let a sparse step go free.
    return f"tbf rate {megabits}mbit burst {max(4000, int(125 * megabits))} limit 64mb"


@contextlib.contextmanager
def limit_own_link(megabits: float) -> Iterator[None]:
    """Limits what a rank sends, on a link that `launch` left free. 0 is no limit."""
    with contextlib.ExitStack() as cleanup:
        if megabits:
            _run(f"tc qdisc add dev {INTERFACE} root {_limit(megabits)}")
            cleanup.callback(_run, f"tc qdisc delete dev {INTERFACE} root")
        yield


@contextlib.contextmanager
def _network(ranks: int, megabits: float | None) -> Iterator[list[str]]:
    """Yields the names of the ranks' namespaces."""
    switch, *hosts = (f"sparsegrad-{os.getpid()}-{i}" for i in range(ranks + 1))
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *hosts):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        for i, host in enumerate(hosts):
            port = f"port{i}"
            _run(
                f"ip -n {switch} link add name {port} type veth peer name {INTERFACE} netns {host}"
            )
            _run(f"ip -n {switch} link set dev {port} master bridge0 up")
            _run(f"ip -n {host} address add {SUBNET}.{i + 1}/24 dev {INTERFACE}")
            _run(f"ip -n {host} link set dev {INTERFACE} up")
            _run(f"ip -n {host} link set dev lo up")
            if megabits:
                _run(f"tc -n {switch} qdisc add dev {port} root {_limit(megabits)}")
                _run(f"tc -n {host} qdisc add dev {INTERFACE} root {_limit(megabits)}")
        yield hosts


def launch(ranks: int, program: Sequence[str], megabits: float | None = None) -> None:
    """Runs Python with the arguments `program` on each rank."""
    if os.geteuid():
        sys.exit("error: network namespaces need root")
    shared = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "MASTER_ADDR": f"{SUBNET}.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",  # NCCL would go round the links
    }
    with _network(ranks, megabits) as hosts, contextlib.ExitStack() as cleanup:
        processes = []
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, *program]
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(cleanup.enter_context(subprocess.Popen(command, env=shared | own)))
            cleanup.callback(processes[-1].kill)
        while set(codes := [process.poll() for process in processes]) != {0}:
            if any(codes):
                sys.exit("error: a rank failed")
            time.sleep(0.2)


def is_rank() -> bool:
    return "RANK" in os.environ


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--megabits", type=float, help="each link's rate a second, each way")
    parser.add_argument("program", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    launch(arguments.ranks, arguments.program, arguments.megabits)
