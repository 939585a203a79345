"""SparDL: its rounds, its messages and its residuals."""

import math

import pytest
import torch

from sparsegrad import SparDL
from sparsegrad.ops import plan
from sparsegrad.ops.interface import Segment, as_table
from support import threads
from support.promises import SHAPES, assert_kept, entries, layered, noise, trace

SHAPES_OF_TEAMS = [(2, 1), (3, 1), (4, 2), (4, 4), (6, 2), (6, 3), (7, 1), (14, 7), (16, 4)]


def logged(exchange, **options):
    stats = trace(exchange, steps=1, **options).stats[0]
    return stats, exchange.log[1:]  # after the one check that the ranks have the same tensors


@pytest.mark.parametrize(("ranks", "teams"), SHAPES_OF_TEAMS)
def test_rounds_are_the_papers_and_no_message_outgrows_its_quota(ranks, teams):
    size, k = ranks // teams, round(0.05 * entries(SHAPES))
    quota = math.ceil(k / size)
    [code] = plan.coded_sizes(as_table([Segment(0, entries(SHAPES) // size + 1, quota, 0)]), 1)

    def doubling(members):
        return [min(1 << j, members - (1 << j)) for j in range(math.ceil(math.log2(members)))]

    between = doubling(teams) if teams.bit_count() > 1 else [1] * len(doubling(teams))
    blocks_by_round = doubling(size)[::-1] + between + doubling(size)
    for stats, log in threads.run(ranks, logged, method=SparDL(teams), density=0.05):
        assert [peers for peers, _ in log] == [ranks - 1] + [1] * len(blocks_by_round)
        assert stats.rounds == len(log)
        for (_, sent), blocks in zip(log[1:], blocks_by_round, strict=True):
            assert sent <= blocks * (2 * quota + code + 1)


def alike_on_all_ranks(shapes, rank, step):
    return noise(shapes, 0, step) + 0.1 * noise(shapes, rank + 1, step)


@pytest.mark.parametrize("gradients", [layered, alike_on_all_ranks])
@pytest.mark.parametrize(
    ("ranks", "method"),
    [(5, SparDL()), (4, SparDL(2)), (4, SparDL(4, "bruck")), (6, SparDL(3)), (6, SparDL(6))],
    ids=str,
)
def test_the_result_is_nearly_full(ranks, method, gradients):
    traces = threads.run(ranks, trace, gradients, steps=100, method=method, density=0.05)
    assert_kept(traces)
    k = round(0.05 * entries(SHAPES))
    counts = [int(delivered.count_nonzero()) for delivered in traces[0].delivered]
    assert max(counts) <= k
    assert sum(counts) / len(counts) >= 0.9 * k


@pytest.mark.parametrize(("ranks", "teams"), SHAPES_OF_TEAMS)
def test_outside_the_result_each_rank_keeps_its_own_value(world, ranks, teams):
    for one in world(ranks, trace, steps=1, method=SparDL(teams), wire_dtype=torch.float32):
        outside = one.delivered[0] == 0
        assert torch.equal(one.residual[0][outside], one.fed[0][outside])


def one_large_layer(shapes, rank, step):
    return noise(shapes, rank, step) * torch.tensor([100.0, 1, 1, 1]).repeat_interleave(1000)


def test_striping_lets_one_layer_take_all_of_k(world):
    result = world(4, trace, one_large_layer, [(1000,)] * 4, steps=1, method="spardl")[0]
    assert result.delivered[0][:1000].count_nonzero() == 40


def test_with_fewer_entries_than_blocks_every_block_gets_its_turn(world):
    result = world(4, trace, noise, [(4,)], steps=4, method="spardl", density=0.25)[0]
    assert torch.stack(result.delivered).count_nonzero(0).tolist() == [1, 1, 1, 1]


def test_suggest_teams_trades_rounds_for_bytes():
    assert SparDL.suggest_teams(64, 10**3, latency=1e-2, bandwidth=1e9) == 64
    assert SparDL.suggest_teams(64, 10**7, latency=1e-6, bandwidth=1e7) <= 2
    assert 2 < SparDL.suggest_teams(64, 10**5, latency=1e-3, bandwidth=1e8) < 64
    assert SparDL.suggest_teams(7, 10**7, latency=1e-6, bandwidth=1e7) == 1
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        SparDL.suggest_teams(4, 100, latency=1e-3, bandwidth=0)
