"""Nothing is lost, ranks agree, and density is the one asked for: every method, at many sizes."""

import math
from unittest import mock

import pytest
import torch

from sparsegrad import DEFT, CLTk, ExDyna, SparDL, SumTopK, Threshold, TopK, ops
from support import threads
from support.promises import (
    SHAPES,
    Trace,
    assert_kept,
    assert_same_bits,
    bits,
    entries,
    layered,
    noise,
    trace,
)
from support.ranks import Weights, flat, make_rank, wrap

WORLD_SIZES = [1, 2, 3, 4, 5, 6, 7, 14, 16, 64]  # threads from 7 up
PLAIN_METHODS = [SumTopK(), DEFT(), ExDyna(), TopK(), CLTk(), Threshold(2.5)]
EVERY_METHOD = [*PLAIN_METHODS, SparDL(), SparDL(2), SparDL(2, "bruck")]


def describe(value):
    return value.describe() if hasattr(value, "describe") else None


def methods_at(ranks):
    teams = [t for t in range(1, ranks + 1) if ranks % t == 0]
    by_bruck = [SparDL(t, "bruck") for t in teams if t in (2, 4)]  # "auto" covers the odd ones
    return [*PLAIN_METHODS, *map(SparDL, teams), *by_bruck]


everywhere = pytest.mark.parametrize(
    ("ranks", "method"),
    [
        pytest.param(p, m, marks=[pytest.mark.slow] * (p > 7))
        for p in WORLD_SIZES
        for m in methods_at(p)
    ],
    ids=describe,
)
every_method = pytest.mark.parametrize("method", EVERY_METHOD, ids=describe)


def assert_density(traces, method, density, shapes=SHAPES):
    k = max(1, round(density * entries(shapes)))
    for step, stats in enumerate(traces[0].stats):
        nonzero = sum(one.fed[step] for one in traces).count_nonzero()
        if stats.dense_steps:  # a union has no bound, and neither has a model of a few entries
            assert isinstance(method, TopK | Threshold) or entries(shapes) < 10
        elif isinstance(method, DEFT | CLTk):
            assert stats.selected == k
        elif isinstance(method, SumTopK):
            assert 0.95 * min(k, nonzero) <= stats.selected <= k
        elif isinstance(method, SparDL):
            assert stats.selected <= k
        elif isinstance(method, ExDyna):
            assert 0.95 * k <= stats.selected <= math.ceil(1.25 * k)
        elif isinstance(method, TopK):
            assert k <= stats.selected <= k * len(traces)


def zero_on_one_rank(shapes, rank, step):
    return layered(shapes, rank, step) * (rank != 0)


def zero_on_all(shapes, rank, step):
    return layered(shapes, rank, step) * (step == 1)


def embedding_rows(shapes, rank, step):
    gradient = noise(shapes, rank, step).view(shapes[0])
    return (gradient * (gradient[:, :1] > 2.3)).view(-1)


CASES = {
    "ordinary": {"density": 0.01},
    "fewer entries than ranks": {"density": 0.3, "shapes": [(2,), ()]},
    "k is 1": {"density": 1e-9},
    "k is 3": {"density": 3 / entries(SHAPES)},
    "zero on one rank": {"density": 0.02, "gradients": zero_on_one_rank},
    "zero on all": {"density": 0.02, "gradients": zero_on_all},
    "embedding": {"density": 0.02, "gradients": embedding_rows, "shapes": [(400, 16)]},
}


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_promises(world, ranks, method, case):
    options = CASES[case]
    steps = 2 if ranks == 64 else 4
    traces = world(ranks, trace, method=method, steps=steps, **options)
    assert_kept(traces)
    assert_density(traces, method, options["density"], options.get("shapes", SHAPES))


@every_method
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rerun_gives_the_same_bits(world, ranks, method):
    assert_same_bits([world(ranks, trace, method=method)[0] for _ in range(2)])


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wire_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_stays_owed(world, method, dtype, wire_dtype):
    assert_kept(world(6, trace, method=method, dtype=dtype, wire_dtype=wire_dtype))


def near_float16_limit(shapes, rank, step):
    return noise(shapes, rank, step).abs().clamp(max=3) * 2e4


def test_what_float16_cannot_hold_stays_owed(world):
    traces = world(2, trace, near_float16_limit, dtype=torch.float16, steps=8)
    assert_kept(traces)
    assert traces[0].delivered[-1].max() == torch.finfo(torch.float16).max


def extreme(shapes, rank, step):
    return noise(shapes, rank, step) * (1e-30, 1e30)[step // 2]


@every_method
def test_tiny_and_huge_gradients(world, method):
    traces = world(2, trace, extreme, method=method, steps=4)
    assert_kept(traces)
    assert_density(traces, method, 0.01)


@every_method
def test_the_plain_pytorch_operations_deliver_the_same(method):
    on_each = [threads.run(4, trace, method=method)[0]]
    with mock.patch.object(ops, "for_device", return_value=ops.pytorch):
        on_each.append(threads.run(4, trace, method=method)[0])
    assert_same_bits(on_each)
    assert torch.equal(on_each[0].residual[-1], on_each[1].residual[-1])


def changing_density(link, densities, **options):
    rank, result = make_rank(link, SHAPES, **options), Trace()
    for step, density in enumerate(densities):
        rank.state.density = density
        result.record(rank, layered(SHAPES, rank.rank, step))
    return result


@every_method
def test_density_one_flushes_the_residual(world, method):
    traces = world(4, changing_density, [0.01, 0.1, 0.001, 1, 0.01], method=method)
    assert_kept(traces)
    assert [stats.dense_steps for stats in traces[0].stats] == [0, 0, 0, 1, 0]
    assert all(t.residual[2].any() and not t.residual[3].any() for t in traces)


def test_density_can_change_between_steps(world):
    densities = [0.01, 0.1, 0.001]
    stats = world(3, changing_density, densities)[0].stats
    assert [s.selected for s in stats] == [round(d * entries(SHAPES)) for d in densities]


def plain_ddp(group, steps):
    ddp, delivered = wrap(Weights(SHAPES), group), []
    for step in range(steps):
        ddp.zero_grad()
        ddp(layered(SHAPES, group.rank(), step)).backward()
        delivered.append(flat(p.grad for p in ddp.parameters()))
    return delivered


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_dense_steps_are_those_of_plain_ddp(pool, ranks):
    expected = pool.run(ranks, plain_ddp, 3)[0]
    assert torch.equal(
        bits(pool.run(ranks, trace, density=1, steps=3)[0].delivered), bits(expected)
    )
    warmed = pool.run(ranks, trace, warmup_steps=3, steps=4)[0]
    assert torch.equal(bits(warmed.delivered[:3]), bits(expected))
    assert [stats.dense_steps for stats in warmed.stats] == [1, 1, 1, 0]


def with_a_bad_step(link, bad, **options):
    rank, result = make_rank(link, SHAPES, **options), Trace()
    for step in range(4):
        if step == 2:
            gradient = layered(SHAPES, rank.rank, 99)
            gradient[700] = bad if rank.rank == 1 else 0
            assert not rank.step(gradient).isfinite().any()
            assert rank.state.stats.last.nonfinite_steps == 1
        result.record(rank, layered(SHAPES, rank.rank, step))
    return result


@every_method
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_nonfinite_step_reaches_all_ranks_and_leaves_no_trace(world, method, bad):
    traces = world(4, with_a_bad_step, bad, method=method)
    assert_kept(traces)
    assert_same_bits([traces[0], world(4, trace, method=method, steps=4)[0]])


def one_large_rank(shapes, rank, step):
    return noise(shapes, rank, step) * (1e-3 if rank else 1)


@pytest.mark.parametrize("warmup_steps", [0, 2])
def test_local_clip_caps_each_ranks_own_gradient(world, warmup_steps):
    traces = world(3, trace, one_large_rank, local_clip=0.5, warmup_steps=warmup_steps)
    for one in traces:
        one.fed = [g.double() * min(1, 0.5 / g.double().norm()) for g in one.fed]
    assert_kept(traces)
