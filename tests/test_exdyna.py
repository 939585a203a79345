"""ExDyna: its density, its threshold and its balance."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegrad import ExDyna
from sparsegrad.ops import plan
from support.promises import assert_kept, entries, noise, trace
from support.ranks import make_rank

SHAPES = [(300, 100), (50_000,), (200, 100)]


def jumping(shapes, rank, step):
    return noise(shapes, rank, step) * (1e3 if 15 <= step < 30 else 1)


def falling(shapes, rank, step):
    return noise(shapes, rank, step) * (1e-3 if 15 <= step < 30 else 1)


@pytest.mark.parametrize("gradients", [jumping, falling])
@pytest.mark.parametrize("density", [0.01, 0.001])
def test_density_holds_from_step_one_and_through_jumps(world, gradients, density):
    shapes = [(200, 100), (10_000,)]
    traces = world(3, trace, gradients, shapes, steps=50, method="exdyna", density=density)
    assert_kept(traces)
    k = density * entries(shapes)
    counts = [int(delivered.count_nonzero()) for delivered in traces[0].delivered]
    assert max(counts) <= math.ceil(1.25 * k)
    assert sum(counts) / len(counts) == pytest.approx(k, rel=0.05)


def watch_partitions(link, scales, steps, blocks=1024):
    """For each step: how many this rank chose, the least of those, and the most that it left."""
    seen = []

    class Watched(ExDyna):
        def reduce(self, step):
            share = step.share

            def spy(segments, chosen):
                [own] = [s for s in segments if s.owner == step.rank]
                values = step.residual.read(torch.arange(own.start, own.start + own.length)).abs()
                least = float(values[chosen - own.start].min()) if len(chosen) else math.inf
                seen.append(
                    (len(chosen), least, float(values.index_fill(0, chosen - own.start, 0).max()))
                )
                return share(segments, chosen)

            step.share = spy
            return super().reduce(step)

    rank = make_rank(link, SHAPES, method=Watched(blocks), density=0.05)
    for step in range(steps):
        rank.step(noise(SHAPES, rank.rank, step) * scales)
    return torch.tensor(seen)


SKEWS = {
    "ramp": torch.logspace(0, -2, entries(SHAPES)),
    "three levels": torch.tensor([1.3, 1.0, 0.7, 0.05]).repeat_interleave(entries(SHAPES) // 4),
    "hot fifth": 0.03 + (torch.arange(entries(SHAPES)) // 20_000 == 3),
}


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_busiest_rank_settles_near_the_mean_under_one_threshold(world, ranks, skew):
    counts, least_taken, most_left = torch.stack(
        world(ranks, watch_partitions, SKEWS[skew], 60)
    ).unbind(2)
    imbalance = counts.amax(0) / counts.mean(0)
    assert imbalance[0] > 1.5
    assert imbalance[20:].max() <= 1.15
    assert (most_left.amax(0) / least_taken.amin(0))[20:].max() <= 1.03


def test_the_block_count_limits_how_finely_partitions_move(world):
    counts = torch.stack(world(2, watch_partitions, SKEWS["ramp"], 5, blocks=4))[..., 0]
    assert (counts.amax(0) / counts.mean(0)).min() > 1.5


@given(st.lists(st.integers(0, 1000), min_size=1), st.integers(1, 20))
def test_no_run_of_blocks_exceeds_its_share_by_more_than_a_block(loads, parts):
    edges = plan.balance_blocks(torch.tensor(loads), parts).tolist()
    assert edges == sorted(edges)
    assert (edges[0], edges[-1], len(edges)) == (0, len(loads), parts + 1)
    for part in range(parts):
        assert sum(loads[edges[part] : edges[part + 1]]) <= sum(loads) / parts + max(loads)
