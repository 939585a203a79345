"""Bytes and rounds, as `stats` counts them. benchmarks/wire.py checks those at the interface."""

import pytest
import torch

from costs import METHODS, Job
from models.resnet import resnet18
from sparsegrad import SparDL, Threshold
from sparsegrad.comm import routes
from sparsegrad.core.agreement import Report, agree
from sparsegrad.ops import plan
from support import threads
from support.promises import SHAPES, entries, layered, noise, trace
from support.ranks import make_rank

RESNET18 = [tuple(p.shape) for p in resnet18().parameters()]
SMALL_RESNET = [tuple(p.shape) for p in resnet18(width=24).parameters()]


def last_stats(link, shapes=SHAPES, gradients=layered, steps=2, **options):
    rank = make_rank(link, shapes, **options)
    for step in range(steps):
        rank.step(gradients(shapes, rank.rank, step))
    return rank.state.stats.last


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(
    ("method", "most"), [("deft", 5.6), ("exdyna", 5.6), ("cltk", 5.6), ("spardl", 7)]
)
def test_bytes_for_each_selected_entry(world, ranks, method, most):
    sent = [s.bytes_sent for s in world(ranks, last_stats, SMALL_RESNET, method=method)]
    mean = sum(sent) / ranks
    assert mean <= most * 0.01 * entries(SMALL_RESNET) * (ranks - 1) / ranks
    if method == "deft":
        assert max(sent) <= 1.5 * mean


@pytest.mark.parametrize("ranks", [2, 3, 16, 17])
@pytest.mark.parametrize(("method", "rounds"), [("deft", 4), ("cltk", 4), ("exdyna", 5)])
def test_rounds(world, ranks, method, rounds):
    assert world(ranks, last_stats, method=method)[0].rounds == rounds + (ranks > 16) - (ranks == 2)


@pytest.mark.parametrize("ranks", [2, 3, 7, pytest.param(66, marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", METHODS)
def test_the_benchmarks_model_gives_the_rounds_and_bytes(world, ranks, method):
    shapes = [(20_000,)] * 10
    # Only in the first step are the ranks' choices independent, as the model takes Top-k's to be.
    steps = 1 if method == "topk" else 2
    stats = world(ranks, last_stats, shapes, method=method, gradients=noise, steps=steps)
    rounds = Job(entries(shapes), len(shapes), 0.01, ranks).sparse(method)
    assert {s.rounds for s in stats} == {len(rounds)}
    mean = sum(s.bytes_sent for s in stats) / ranks
    assert mean == pytest.approx(sum(one.bytes for one in rounds), rel=0.05)


@pytest.mark.parametrize(
    ("ranks", "widest"), [*((p, 3) for p in range(1, 40)), (17, 16), (257, 16), (1024, 16)]
)
def test_stages_bring_every_rank_word_of_all_in_few_messages(ranks, widest):
    known = [[rank] for rank in range(ranks)]
    for stage in zip(*(routes.stages(r, ranks, widest) for r in range(ranks)), strict=True):
        sent = {(rank, target) for rank, own in enumerate(stage) for target in own.targets}
        assert sent == {(source, rank) for rank, own in enumerate(stage) for source in own.sources}
        assert all(known[peer] == [*group] for s in stage for peer, group in s.sources.items())
        assert max(len(own.targets) for own in stage) <= 2 * widest
        known = [[r for source in own.sources for r in known[source]] for own in stage]
    assert known == [[*range(ranks)]] * ranks
    assert widest ** (len(routes.stages(0, ranks, widest)) - 1) < max(2, ranks)


@pytest.mark.parametrize("ranks", [5, 19])
def test_norms_pool_to_their_root_mean_square_and_a_joined_rank_is_seen(ranks):
    def own(rank):  # the last layer is used by one rank alone
        return torch.tensor([rank + 1.0, -2.0, 3.0 if rank == 4 else -0.0])

    def agreed(exchange):
        report = Report(0.01, 1.0, 0, False, joined=exchange.rank == 0)
        return agree(exchange, "", report, own(exchange.rank))

    expected = torch.stack([own(rank) for rank in range(ranks)]).square().mean(0).sqrt()
    first, *others = threads.run(ranks, agreed)
    assert torch.allclose(first.norms, expected * torch.tensor([1, -1, 1]), rtol=0.01)
    assert all(torch.equal(other.norms, first.norms) for other in others)
    assert all(one.active == [*range(1, ranks)] for one in (first, *others))


def test_the_plan_for_1024_ranks_has_few_segments_and_even_loads():
    sizes, k = torch.tensor([entries([s]) for s in RESNET18]), round(0.01 * entries(RESNET18))
    segments = plan.deft(sizes, sizes.sqrt(), k, range(1024))
    assert len(segments) <= 5 * 1024
    assert max(plan.loads(segments, 1024)[1]) <= 2 * k / 1024 + 1


def test_the_agreement_is_a_small_part_at_64_ranks():
    # Its size depends on the number of layers alone, so 64 ranks need not hold the full model.
    stats = threads.run(64, last_stats, [(50,)] * len(RESNET18), method="deft")
    sizes, k = torch.tensor([entries([s]) for s in RESNET18]), round(0.001 * entries(RESNET18))
    segments = plan.deft(sizes, sizes.sqrt(), k, range(64))
    payload = (sum(plan.coded_sizes(segments, 64)) + 4 * k) * 63 / 64
    assert max(s.agreement_bytes for s in stats) < 0.05 * payload


@pytest.mark.parametrize(
    "method",
    ["auto", "deft", "exdyna", "topk", "cltk", Threshold(1e-4), "spardl", SparDL(3), SparDL(6)],
    ids=str,
)
@pytest.mark.parametrize("density", [0.3, 0.6, 0.9, 0.999])
@pytest.mark.parametrize(
    ("dtype", "wire_dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_no_method_sends_more_than_dense(world, method, density, dtype, wire_dtype):
    options = {"method": method, "density": density, "dtype": dtype, "wire_dtype": wire_dtype}
    traces = world(6, trace, steps=2, **options)
    for step in zip(*(one.stats for one in traces), strict=True):
        assert sum(s.bytes_sent - s.agreement_bytes for s in step) <= sum(
            s.dense_bytes for s in step
        )
        assert len({s.dense_steps for s in step}) == 1
