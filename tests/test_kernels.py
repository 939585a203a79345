"""Every instruction set of this CPU, and the CUDA kernels, against the plain-PyTorch operations."""

import math

import pytest
import torch
from torch.utils._pytree import tree_map

from sparsegrad.ops import pytorch
from sparsegrad.ops.interface import GRADIENT_DTYPES, Search, Segment, Sparse, as_table
from sparsegrad.ops.shares import masks

every_dtype = pytest.mark.parametrize("dtype", GRADIENT_DTYPES, ids=str)


def denormals(n, dtype):
    limits = torch.finfo(dtype)
    return torch.randint(-100, 100, (n,)).double() * limits.tiny * limits.eps


INPUTS = {
    "random": lambda n, _: torch.randn(n),
    "ties": lambda n, _: torch.randint(-3, 4, (n,)),
    "zeros": lambda n, _: torch.zeros(n) * torch.randn(n),  # of both signs
    "mostly zeros": lambda n, _: torch.randn(n) * (torch.rand(n) < 0.005),
    "denormals": denormals,
    "ascending": lambda n, _: torch.linspace(0, 1, n),
    "descending": lambda n, _: torch.linspace(-1, 0, n),
    "constant": lambda n, _: torch.full((n,), -0.3),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_same(ours, theirs):
    assert ours.dtype == theirs.dtype
    assert torch.equal(ours, theirs)


class Twins:
    """The same buffers under the kernels and under the reference."""

    def __init__(self, kernels, residual, buckets, places):
        self.buffers = [[t.clone() for t in (residual, *buckets)] for _ in range(2)]
        self.models = [
            ops.bind(own[0], own[1:], torch.tensor(places))
            for ops, own in zip((kernels, pytorch), self.buffers, strict=True)
        ]

    def both(self, operation, *args):
        """Whole buffers are compared, so a write beside a piece shows too."""
        ours, theirs = (getattr(model, operation)(*args) for model in self.models)
        for pair in zip(*self.buffers, strict=True):
            assert_same(*pair)
        if operation == "measure":
            scale = theirs[:, ::2].sum(1, keepdim=True)
            assert ((ours - theirs).abs() <= 1e-5 * scale + 1e-37).all()
        elif theirs is not None:
            tree_map(assert_same, ours, theirs)
        return ours


@every_dtype
@pytest.mark.parametrize("kind", INPUTS)
def test_every_short_length(kernels, kind, dtype, request):
    lengths = range(1024)
    if "host" in request.node.name:  # the shim is slow, so there the cases share the lengths out
        lengths = lengths[3 * list(INPUTS).index(kind) + GRADIENT_DTYPES.index(dtype) :: 24]
    for length in lengths:
        at, bucket_at = length % 17, length % 13  # unaligned, and differently so
        residual = INPUTS[kind](length + 40, torch.float32).float()
        bucket = INPUTS[kind](length + 40, dtype).to(dtype)
        quota = int(torch.randint(length + 1, ())) if length % 2 else length // 50
        values = bucket[bucket_at : bucket_at + length]
        assert_same(kernels.topk(values, quota), pytorch.topk(values, quota))

        twins = Twins(kernels, residual, [bucket], [(length, at, 0, bucket_at)])
        twins.both("measure")
        positions = twins.both("select", as_table([Segment(0, length, quota, 0)]), 0, 0.5)
        twins.both("deliver", positions, twins.both("take", positions, torch.bfloat16), 3.0)


@every_dtype
@pytest.mark.parametrize("kind", INPUTS)
def test_long_inputs(kernels, kind, dtype):
    values = INPUTS[kind](150_001, dtype).to(dtype)
    for k in (1, 150, 5_000, 75_000, 149_999):
        assert_same(kernels.topk(values, k), pytorch.topk(values, k))


def sampled_positions(length, k):
    """Where csrc/estimate.c looks to estimate its floor."""
    samples = min(16384, int(math.sqrt(length) * (1 + math.sqrt(math.sqrt(k)) / 10)))
    random, positions = 1, []
    for i in range(samples):
        random = (random * 1664525 + 1013904223) % 2**32
        positions.append(int((i + (random >> 8) / 2**24) * (length / samples)))
    return torch.tensor(positions)


@pytest.mark.parametrize("length", [600, 1023, 200_000])
@pytest.mark.parametrize("kind", ["random", "ascending", "ties"])
@pytest.mark.parametrize("bait", [0, 1000], ids=["floor too low", "floor too high"])
def test_inputs_that_fool_the_estimate(kernels, length, kind, bait):
    for k in (length // 100, length // 10):
        values = INPUTS[kind](length, torch.float32).float()
        sampled = sampled_positions(length, k)
        values[sampled] = bait * (1 + torch.rand(len(sampled)))
        assert_same(kernels.topk(values, k), pytorch.topk(values, k))
        twins = Twins(kernels, values / 2, [values], [(length, 0, 0, 0)])
        twins.both("select", as_table([Segment(0, length, k, 0)]), 0, 0.5)


@pytest.mark.parametrize("bait", [0, 1000])
def test_candidates_that_fool_the_second_sample(kernels, bait):
    for k in (600, 8000, 16300):
        values = torch.randn(16384)
        values[::32] = bait * (1 + torch.rand(512))
        values[sampled_positions(len(values), k)] = 0  # so that all are candidates
        assert_same(kernels.topk(values, k), pytorch.topk(values, k))


def test_infinity_and_nan_are_the_largest(kernels):
    values = torch.randn(40_000)
    values[[5, 30_000, 20_000]] = torch.tensor([-math.inf, math.nan, math.inf])
    assert kernels.topk(values, 1).tolist() == [30_000]
    assert kernels.topk(values, 2).tolist() == [5, 30_000]
    values.view(torch.int32)[:] = -1  # the largest key there is
    assert kernels.topk(values, 3).tolist() == [0, 1, 2]


@pytest.fixture
def scattered(kernels):
    """Pieces out of order, over buckets of every dtype, with gaps and an empty one."""
    buckets = [torch.randn(50_000).to(dtype) for dtype in GRADIENT_DTYPES]
    places = [
        (700, 90_001, 2, 3),
        (0, 5, 0, 0),
        (40_003, 1, 0, 9_000),
        (1, 0, 1, 49_999),
        (35_000, 50_000, 1, 7),
        (4_000, 95_000, 0, 1),
    ]
    return Twins(kernels, torch.randn(100_000), buckets, places)


SEGMENTS = as_table(
    [
        Segment(3, 500, 20, 1),
        Segment(503, 100, 100, 1),
        Segment(603, 30_000, 300, 0),
        Segment(30_603, 40_000, 777, 1),
        Segment(70_603, 50, 0, 1),
        Segment(75_000, 4_704, 1, 1),
    ]
)


@pytest.mark.parametrize("owner", [0, 1, 2])
@pytest.mark.parametrize("factor", [None, 0.0, 1 / 3])
def test_selection_across_pieces(scattered, owner, factor):
    scattered.both("measure")
    scattered.both("select", SEGMENTS, owner, factor)


@pytest.mark.parametrize("ranks", [1, 2, 7])
@pytest.mark.parametrize("factor", [None, 1 / 3])
def test_selection_within_a_share_across_pieces(scattered, ranks, factor):
    first, second = (SEGMENTS * torch.tensor([1, 1, 1, 0]) for _ in range(2))
    second[:, 2] = torch.tensor([0, 5, 9_000, 1, 50, 0])
    searches = list(map(Search, (first, second), masks(ranks // 2, ranks), strict=True))
    for search, found in zip(
        searches, scattered.both("select_among", searches, factor), strict=True
    ):
        assert search.mask.has(found.positions).all()
        assert_same(found.values, scattered.both("read", found.positions))


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("quota", [1, 700, 30_000])
def test_selection_within_a_share_takes_no_zero(kernels, kind, quota):
    residual, mask = INPUTS[kind](70_001, torch.float32).float(), masks(1, 3)[0]
    twins = Twins(kernels, residual, [torch.zeros(70_001)], [(70_001, 0, 0, 0)])
    [(chosen, _)] = twins.both(
        "select_among", [Search(as_table([Segment(0, 70_001, quota, 0)]), mask)]
    )
    assert len(chosen) == min(quota, mask.has(residual.nonzero()).sum())
    assert residual[chosen].all()


def test_a_rough_measure_reads_all_of_the_gradient_and_estimates_the_residual(kernels):
    n = 1_000_003
    residual, gradient = torch.randn(n) * torch.linspace(0, 2, n), torch.zeros(n)
    gradient[123_457] = 3
    residual[500_000:500_100] = 100
    view = kernels.bind(residual, [gradient], torch.tensor([(n, 0, 0, 0)]))
    rr, _, gg = sum(view.measure(turn)[0] for turn in range(16)) / 16
    assert (float(rr), gg) == (pytest.approx(float(residual.square().sum()), rel=0.02), 9)


@every_dtype
def test_gather_and_scatter_across_pieces(scattered, dtype):
    scattered.both("accumulate", 1e4)  # beyond what float16 holds, once scaled
    scattered.both("count_reaching", torch.tensor([0, 1e-3, 2e4, math.inf]))
    positions = scattered.both("select", SEGMENTS, 1)
    scattered.both("read", positions)
    values = scattered.both("take", positions, dtype)
    scattered.both("deliver", positions, values, 7.0)
    scattered.both("add", positions, values)
    scattered.both("write", positions[::2].contiguous(), values[::2].contiguous())
    scattered.both("release", 7.0)


@every_dtype
@pytest.mark.parametrize("kinds", [2, 3], ids=["SGD", "Adam"])
def test_catch_up(kernels, dtype, kinds):
    sizes = [700, 0, 90_000, 1]
    places = torch.tensor([(size, 0, layer, 0) for layer, size in enumerate(sizes)])
    draws = [torch.randn, torch.randn, torch.rand][:kinds]  # weights, momenta, variances
    before = [[draw(size).to(dtype) for size in sizes] for draw in draws]
    positions = (torch.rand(sum(sizes)) < 0.1).nonzero().view(-1)
    rows, table = torch.randint(-2, 50, positions.shape, dtype=torch.int32), torch.rand(50, 7)
    results = []
    for ops in (kernels, pytorch):
        tensors = [[layer.clone() for layer in kind] for kind in before]
        models = [ops.bind(torch.zeros(max(sizes)), kind, places) for kind in tensors]
        ops.catch_up(models, positions, rows, table)
        results.append(torch.stack([torch.cat(kind) for kind in tensors]))
    assert_same(*results)
    assert (results[0][0] != torch.cat(before[0])).sum() > len(positions) / 2


def test_rows_of_zeros_and_of_negative_zeros_are_all_cleared(kernels):
    rows = torch.randn(900, 24) * (torch.rand(900, 1) < 0.1)
    rows[::3] += 0  # which leaves a negative zero in about half the entries of the others
    for dtype in GRADIENT_DTYPES:
        twins = Twins(kernels, torch.randn(21_600), [rows.view(-1).to(dtype)], [(21_600, 0, 0, 0)])
        twins.both("select", as_table([Segment(5, 10_000, 90, 0)]), 0, 1.0)
        assert not twins.buffers[0][1].view(torch.uint8).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_and_every_tie_between_two(kernels, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[every.isfinite()]
    twins = Twins(kernels, torch.zeros(len(every)), [every], [(len(every), 0, 0, 0)])
    twins.both("accumulate", 1.0)

    halfway = ((every[1:].double() + every[:-1].double()) / 2).float()
    near = [halfway.nextafter(halfway * direction) for direction in (0, 1, 2)]
    values = torch.cat([*near, torch.tensor([3.4e38, -3.4e38])])
    Twins(kernels, values, [values.to(dtype)], [(len(values), 0, 0, 0)]).both("release", 1.0)


@every_dtype
@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
def test_measure_finds_a_nonfinite_entry_anywhere(kernels, dtype, special):
    for length, at in [(1, 0), (17, 16), (40_000, 0), (40_000, 39_999)]:
        bucket = torch.ones(length, dtype=dtype)
        bucket[at] = special
        model = kernels.bind(torch.zeros(length), [bucket], torch.tensor([(length, 0, 0, 0)]))
        assert not model.measure()[0, 2].isfinite()


def test_measure_survives_squares_that_overflow(kernels):
    Twins(kernels, torch.randn(100) * 1e30, [torch.randn(100) * 1e37], [(100, 0, 0, 0)]).both(
        "measure"
    )


@every_dtype
@pytest.mark.parametrize("shape", [(1, 5), (3, 0), (3, 1000), (64, 257)])
def test_average(kernels, dtype, shape):
    rows = torch.randn(shape).to(dtype)
    for pair in zip(kernels.average(rows), pytorch.average(rows), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("counts", [(0, 0), (0, 9), (9, 0), (300, 20), (500, 500)])
def test_merge(kernels, counts):
    a, b = (
        Sparse(torch.randperm(999)[:n].sort().values, torch.randn(n).bfloat16()) for n in counts
    )
    expected = pytorch.merge(a, b)
    for pair in zip(kernels.merge(a, b), expected, strict=True):
        assert_same(*pair)
    assert_same(kernels.union(a.positions, b.positions), expected.positions)
