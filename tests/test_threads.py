"""The kernels on PyTorch's intra-op threads: the same bits at any count."""

import contextlib

import pytest
import torch

from sparsegrad import _core
from sparsegrad.ops import cpu
from sparsegrad.ops.interface import GRADIENT_DTYPES, Segment, as_table

SIZES = [3, 900_001, 0, *[700] * 300, 1_300_000]
SEGMENTS = as_table(
    [
        Segment(1, 800_000, 8_000, 0),
        *(Segment(900_004 + 700 * i, 700, (1, 7, 700)[i % 3], i % 2) for i in range(300)),
        Segment(1_110_100, 1_200_000, 30_000, 0),
    ]
)
INPUTS = {
    "random": torch.randn,
    "ties": lambda n: torch.randint(-2, 3, (n,)).float(),  # the candidates overflow their room
    "mostly zeros": lambda n: torch.randn(n) * (torch.arange(n) % 9000 < 40) + 0,
}


@contextlib.contextmanager
def on_threads(count):
    torch.set_num_threads(count)
    try:
        assert _core.threads() == count
        yield
    finally:
        torch.set_num_threads(1)


def every_kernel(kind, threads):
    torch.manual_seed(0)
    residual = INPUTS[kind](sum(SIZES))
    buckets = [INPUTS[kind](n).to(GRADIENT_DTYPES[i % 3]) for i, n in enumerate(SIZES)]
    starts = torch.tensor(SIZES).cumsum(0) - torch.tensor(SIZES)
    places = torch.tensor([(n, starts[i], i, 0) for i, n in enumerate(SIZES)])
    model, other = (cpu.bind(residual, b, places) for b in (buckets, [b + 1 for b in buckets]))
    table = torch.rand(1, 7)
    with on_threads(threads):
        results = [model.measure(), model.select(SEGMENTS, 0, 0.7), cpu.topk(residual, 50_000)]
        positions = results[1]
        values = model.take(positions, torch.bfloat16)
        model.deliver(positions, values, 3.0)
        cpu.catch_up([model, other], positions, torch.zeros_like(positions).int(), table)
        model.accumulate(0.1)
        results += [values, model.count_reaching(torch.tensor([0.5, 2.0]))]
        model.release(1.5)
    return [*results, residual, *buckets]


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kernel_gives_the_same_bits(kind):
    alone = every_kernel(kind, 1)
    for threads in (2, 3, 20):
        assert all(map(torch.equal, every_kernel(kind, threads), alone, strict=False))


def test_all_threads_flush_denormals_if_the_caller_does():
    residual, bucket = torch.zeros(2**20), torch.full([2**20], 1e-40)
    with on_threads(2):
        model = cpu.bind(residual, [bucket], torch.tensor([(2**20, 0, 0, 0)]))
        model.measure()  # the threads now exist
        flushes = torch.set_flush_denormal(True)
        model.accumulate(1.0)
        torch.set_flush_denormal(False)
    assert residual.count_nonzero() == (0 if flushes else 2**20)
