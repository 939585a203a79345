"""Bytes that a rank sends in a step, counted at its network interface. Needs root on Linux:

python benchmarks/wire.py

Each rank gets a network namespace of its own, with a veth link to a bridge in another.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sparsegrad
from common import SHAPES, GivenGradients, GradientSource, print_header, print_row

INTERFACE = "link0"
WARM_UP, STEPS = 5, 10


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def network(ranks: int) -> Iterator[list[str]]:
    """Yields the names of the ranks' namespaces."""
    switch, *hosts = (f"sparsegrad-{os.getpid()}-{i}" for i in range(ranks + 1))
    with contextlib.ExitStack() as cleanup:
        for name in (switch, *hosts):
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add name bridge0 up type bridge")
        for i, host in enumerate(hosts):
            ip(f"-n {switch} link add name port{i} type veth peer name {INTERFACE} netns {host}")
            ip(f"-n {switch} link set dev port{i} master bridge0 up")
            ip(f"-n {host} address add 10.77.0.{i + 1}/24 dev {INTERFACE}")
            ip(f"-n {host} link set dev {INTERFACE} up")
            ip(f"-n {host} link set dev lo up")
        yield hosts


def interface_bytes() -> int:
    dist.barrier()
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


def measure(method: str, density: float, source: GradientSource) -> None:
    ddp = DistributedDataParallel(GivenGradients(SHAPES["resnet18"](), torch.float32))
    state = sparsegrad.register(ddp, None, method=method, density=density)

    def run(steps: int) -> torch.Tensor:
        for _ in range(steps):
            ddp.zero_grad()
            ddp(source.draw()).backward()
        return torch.tensor([interface_bytes(), state.stats.total.bytes_sent])

    before = run(WARM_UP)
    own = (run(STEPS) - before) / STEPS
    ranks = dist.get_world_size()
    everyone = [torch.empty(2) for _ in range(ranks)]
    dist.all_gather(everyone, own)
    seen, counted = torch.stack(everyone).T
    unit = round(density * state.stats.last.entries) * (ranks - 1) / ranks
    if dist.get_rank() == 0:
        ratios = seen.mean() / unit, seen.max() / seen.mean(), counted.sum() / seen.sum()
        print_row(ranks, method, f"{seen.mean():,.0f}", *(f"{ratio:.3f}" for ratio in ratios))


def run_rank(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", arguments.rendezvous, rank=arguments.rank, world_size=arguments.ranks[0]
    )
    source = GradientSource(SHAPES["resnet18"](), torch.float32, arguments.rank)
    for method in arguments.method:
        measure(method, arguments.density, source)
    dist.destroy_process_group()


def launch(ranks: int) -> None:
    with network(ranks) as hosts, tempfile.TemporaryDirectory() as folder:
        script = [
            sys.executable,
            *sys.argv,
            f"--ranks={ranks}",
            f"--rendezvous=file://{folder}/store",
        ]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE}
        processes = [
            subprocess.Popen(["ip", "netns", "exec", host, *script, f"--rank={i}"], env=environment)
            for i, host in enumerate(hosts)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 (wait for all)
            sys.exit("a rank failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--method", nargs="+", default=["deft", "exdyna", "cltk", "spardl"])
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--rendezvous", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank is not None:
        run_rank(arguments)
        return
    print_header("P", "Method", "Bytes", "/ k(P-1)/P", "Busiest / mean", "stats / interface")
    for ranks in arguments.ranks:
        launch(ranks)


if __name__ == "__main__":
    main()
