"""DEFT: its plan, and what that delivers across DDP's buckets."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment
from support.promises import SHAPES, entries, noise, trace
from support.ranks import ProcessRank


def make_plan(sizes, norms, k, owners):
    sizes, norms = torch.tensor(sizes), torch.tensor(norms, dtype=torch.float32)
    table = plan.deft(sizes, norms, k, owners)
    return list(map(Segment._make, table.tolist()))


layers = st.lists(
    st.tuples(st.integers(0, 9) | st.integers(0, 10**10), st.floats(0, 2.0**100, width=32)),
    min_size=1,
)


@given(layers, st.integers(1, 70), st.data())
def test_segments_tile_the_model_and_quotas_sum_to_k(layers, ranks, data):
    sizes, norms = zip(*layers, strict=True)
    k = data.draw(st.integers(0, sum(sizes)) | st.integers(0, min(100, sum(sizes))))
    segments = make_plan(sizes, norms, k, range(ranks))

    edges = list(itertools.accumulate((s.length for s in segments), initial=0))
    assert [s.start for s in segments] == edges[:-1]
    assert set(itertools.accumulate(sizes)) <= set(edges)
    assert edges[-1] == sum(sizes)
    assert sum(s.quota for s in segments) == k
    for segment in segments:
        assert (k >= len(segments)) <= segment.quota <= segment.length
        assert segment.length <= math.ceil(sum(sizes) / ranks)
        assert 0 <= segment.owner < ranks


def test_quotas_follow_the_norms_and_a_full_layer_passes_its_surplus_on():
    segments = make_plan([1000, 1000, 5, 1000], [1, 3, 2, 0], 408, [0])
    assert [s.quota for s in segments] == [101, 301, 5, 1]


def test_with_too_few_to_go_round_the_largest_norms_win():
    assert [s.quota for s in make_plan([10, 99, 10, 10], [1, 4, 2, 3], 2, [0])] == [0, 1, 0, 1]


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
@pytest.mark.parametrize("norms", [[1.0] * 40, [1e4] + [1.0] * 39], ids=["even", "one dominates"])
def test_no_rank_gets_much_more_than_its_share(ranks, norms):
    sizes, k = [50_000] + [10_000 * (1 + i % 7) for i in range(39)], 16_000
    segments = make_plan(sizes, norms, k, range(ranks))
    busiest = max(sum(s.quota for s in segments if s.owner == rank) for rank in range(ranks))
    assert busiest <= 2 * k / ranks + 1


def test_bins_follow_the_order_of_the_owners():
    first, second = (make_plan([90, 50, 30], [1, 2, 3], 20, o) for o in ([4, 7, 9], [7, 9, 4]))
    assert [{4: 7, 7: 9, 9: 4}[s.owner] for s in first] == [s.owner for s in second]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_exactly_k_positions_arrive_in_every_step(pool, ranks):
    result = pool.run(ranks, trace, method="deft", density=0.03, wire_dtype=torch.float32)[0]
    assert {int(d.count_nonzero()) for d in result.delivered} == {round(0.03 * entries(SHAPES))}


EQUAL_LAYERS = [(1000,)] * 6
SCALES = torch.tensor([4.0, 32, 1, 16, 2, 8])


def count_by_layer(group):
    rank = ProcessRank(group, EQUAL_LAYERS, method="deft", density=0.05, wire_dtype=torch.float32)
    counts, buckets = [], []
    for step in range(4):
        gradient = noise(EQUAL_LAYERS, rank.rank, step).view(6, -1) * SCALES[:, None]
        counts.append(rank.step(gradient.view(-1)).view(6, -1).count_nonzero(1))
        buckets.append(len(rank.ddp.reducer._get_zeros_like_grad_buckets()))
    return counts, buckets


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_larger_norms_get_more_positions_across_buckets(pool, ranks):
    counts, buckets = pool.run(ranks, count_by_layer)[0]
    assert buckets == [1, 6, 6, 6]  # DDP has regrouped, to a bucket for each layer
    for by_layer in counts:
        assert (by_layer[SCALES.argsort()].diff() > 0).all()


def test_an_owner_takes_its_own_largest_and_all_ranks_values_are_averaged(pool):
    traces = pool.run(2, trace, noise, [(2000,)], steps=1, method="deft", wire_dtype=torch.float32)
    fed = torch.stack([one.fed[0] for one in traces]).view(2, 2, 1000)  # rank, half, entry
    owners = []
    for half, delivered in enumerate(traces[0].delivered[0].view(2, 1000)):
        chosen = delivered.nonzero().view(-1)
        tops = fed[:, half].abs().topk(10).indices.sort().values
        owners.append(tops.tolist().index(chosen.tolist()))
        assert torch.equal(delivered[chosen], fed[:, half, chosen].mean(0))
    assert sorted(owners) == [0, 1]
