"""Bytes and rounds, as `stats` counts them. benchmarks/wire.py checks those at the interface."""

import pytest
import torch

from models.resnet import resnet18
from sparsegrad import SparDL, Threshold
from sparsegrad.ops import plan
from support import threads
from support.promises import SHAPES, entries, layered, trace
from support.ranks import make_rank

RESNET18 = [tuple(p.shape) for p in resnet18().parameters()]
SMALL_RESNET = [tuple(p.shape) for p in resnet18(width=24).parameters()]


def last_stats(link, shapes=SHAPES, **options):
    rank = make_rank(link, shapes, **options)
    for step in range(2):
        rank.step(layered(shapes, rank.rank, step))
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


@pytest.mark.parametrize("ranks", [2, 16, 17])
@pytest.mark.parametrize(("method", "rounds"), [("deft", 4), ("cltk", 4), ("exdyna", 5)])
def test_rounds(world, ranks, method, rounds):
    assert world(ranks, last_stats, method=method)[0].rounds == rounds + (ranks > 16)


def test_the_agreement_is_a_small_part_at_64_ranks():
    # Its size depends on the number of layers alone, so 64 ranks need not hold the full model.
    stats = threads.run(64, last_stats, [(50,)] * len(RESNET18))
    sizes, k = torch.tensor([entries([s]) for s in RESNET18]), round(0.001 * entries(RESNET18))
    segments = plan.deft(sizes, sizes.sqrt(), k, range(64))
    payload = (sum(plan.coded_sizes(segments, 64)) + 4 * k) * 63 / 64
    assert max(s.agreement_bytes for s in stats) < 0.05 * payload


@pytest.mark.parametrize(
    "method",
    ["deft", "exdyna", "topk", "cltk", Threshold(1e-4), "spardl", SparDL(3), SparDL(6)],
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
