"""The default method as a whole. test_promises.py and the tests of DDP run it too."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.optim import SGD, Adam, RMSprop

import sparsegrad
from sparsegrad import SumTopK
from sparsegrad.methods.step import Step
from sparsegrad.ops.shares import masks
from support import threads
from support.promises import SHAPES, assert_kept, entries, layered, noise, trace
from support.ranks import Weights, wrap

TABLE = [(500, 24), (30, 10)]


def shared_but_small(shapes, rank, step):
    """On each rank, the 100 entries that all ranks share are only the second largest."""
    gradient = torch.zeros(entries(shapes))
    gradient[100 * (rank + 1) : 100 * (rank + 2)] = 1.5
    gradient[:100] = 1
    return gradient


def test_it_selects_on_the_sum(world):
    options = {
        "shapes": [(10_000,)],
        "steps": 1,
        "method": SumTopK(2.5),
        "wire_dtype": torch.float32,
    }
    delivered = world(6, trace, shared_but_small, **options)[0].delivered[0]
    assert (delivered[:100] == 1).sum() >= 95


def live_rows(shapes, rank, step):
    """Two rows of a table, which have nearly all of the norm, and a small layer."""
    gradient = noise(shapes, rank, step)
    gradient[48 : 500 * 24] = 0
    gradient[:48] *= 1000
    return gradient


def own_rows(shapes, rank, step):
    gradient = torch.zeros(entries(shapes))
    gradient[120 * rank : 120 * (rank + 1)] = noise([(120,)], rank, step)
    return gradient


def one_column(shapes, rank, step):
    return noise(shapes, rank, step) * (torch.arange(entries(shapes)) % 24 == 0)


def on_one_rank(shapes, rank, step):
    return noise(shapes, rank, step) * (rank == 1)


@pytest.mark.parametrize("ranks", [2, 3, 8, 16])
@pytest.mark.parametrize("gradients", [noise, live_rows, own_rows, one_column, on_one_rank])
@pytest.mark.parametrize("k", [1, 7, 123])
def test_it_delivers_nearly_k_in_three_rounds(world, ranks, gradients, k):
    traces = world(ranks, trace, gradients, TABLE, steps=3, density=k / entries(TABLE))
    assert_kept(traces)
    for delivered, stats in zip(traces[0].delivered, traces[0].stats, strict=True):
        assert 0.95 * k <= delivered.count_nonzero() <= k
        assert stats.rounds == 3


def test_layers_that_stay_mostly_zero_are_soon_searched_only_once(monkeypatch):
    def few_live_rows(shapes, rank, step):  # with a large norm, which earns a large quota
        values = noise(shapes, rank, step)
        values[:20] = 10
        values[20:10_000] = 0
        return values

    searches, select_among = Counter(), Step.select_among

    def counted(step, *arguments):
        searches[step.rank, step.number] += 1
        return select_among(step, *arguments)

    monkeypatch.setattr(Step, "select_among", counted)
    traces = threads.run(2, trace, few_live_rows, [(10_000,), (40_000,)], steps=8, density=0.02)
    assert_kept(traces)
    assert all(950 <= stats.selected <= 1000 for stats in traces[0].stats)
    assert searches[0, 0] > 1
    assert {searches[rank, step] for rank in (0, 1) for step in range(4, 8)} == {1}


def in_one_share(shapes, rank, step):
    return noise(shapes, rank, step) * masks(2, 4)[0].has(torch.arange(entries(shapes)))


def test_entries_that_crowd_into_one_share_are_delivered_all_the_same(world):
    traces = world(4, trace, in_one_share, TABLE)
    assert_kept(traces)
    assert [int(one.count_nonzero()) for one in traces[0].delivered] == [123] * 5


def few(shapes, rank, step):
    return noise(shapes, rank, step) * (torch.arange(entries(shapes)) < 40)


def test_with_fewer_than_k_entries_all_are_delivered_in_three_rounds(world):
    for stats in world(4, trace, few, TABLE)[0].stats:
        assert (stats.selected, stats.rounds) == (40, 3)


def fixed_entries(count):
    def gradients(shapes, rank, step):
        order = torch.randperm(entries(shapes), generator=torch.Generator().manual_seed(0))
        return (order < count) * (1 + noise(shapes, rank, step) / 10)

    return gradients


def test_just_under_k_entries_take_three_rounds():
    traces = threads.run(8, trace, fixed_entries(170), [(20_000,)], steps=10)
    assert {stats.rounds for stats in traces[0].stats} == {3}


def test_no_entry_starves_where_parcels_overflow():
    traces = threads.run(8, trace, fixed_entries(280), [(20_000,)], steps=60)
    assert sum(one.residual[-1] for one in traces).abs().max() / 8 < 6


def cancelling(shapes, rank, step):
    return torch.tensor([1.0 - 2 * rank] * 400 + [0.01] * 9600)


def test_offers_that_cancel_do_not_empty_the_step(world):
    traces = world(2, trace, cancelling, [(10_000,)], steps=1)
    assert_kept(traces)
    assert traces[0].stats[0].selected == 100


def with_a_stale_overflow(group):
    heads = torch.nn.ModuleList(Weights([(500,)]) for _ in range(2))
    heads.forward = lambda head, gradient: heads[head](gradient)
    ddp = wrap(heads, group, find_unused_parameters=True)
    state, flags = sparsegrad.register(ddp, None), []
    for head, value in [(0, 1.0), (1, 1.0), (1, math.inf), (0, 1.0), (0, 1.0)]:
        heads[head].zero_grad()
        ddp(head, torch.full([500], value)).backward()
        flags.append(state.stats.last.nonfinite_steps)
    return flags


def test_an_old_nan_in_an_unused_parameter_spoils_no_later_step(pool):
    assert pool.run(2, with_a_stale_overflow) == [[0, 0, 1, 0, 0]] * 2


@pytest.mark.parametrize(("wire_dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-7)])
def test_a_wire_dtype_gives_values_at_that_precision(world, wire_dtype, error):
    traces = world(3, trace, few, TABLE, steps=1, wire_dtype=wire_dtype)
    fed = torch.stack([one.fed[0] for one in traces])
    assert ((traces[0].delivered[0] - fed.mean(0)).abs() <= error * fed.abs().mean(0)).all()


def test_a_ranks_bytes_do_not_grow_with_the_ranks():
    def sent(ranks):
        stats = threads.run(ranks, trace, noise, [(50_000,)] * 6, steps=2)[0].stats[-1]
        assert stats.agreement_bytes == 4 * (ranks - 1)
        return (stats.bytes_sent - stats.agreement_bytes) * ranks / (ranks - 1)

    on_two, on_sixteen = sent(2), sent(16)
    assert on_two < 8 * 300_000 / 200
    assert on_sixteen < 1.03 * on_two


def steady(shapes, rank, step):
    """With an entry that dwarfs the rest, and a layer that is far below the others."""
    gradient = layered(shapes, 0, 0)
    gradient[100] = 300
    gradient[-660:] *= 1e-4
    return gradient


@pytest.mark.parametrize("squared", [False, True])
def test_every_layer_is_served_and_the_residual_stays_bounded(squared):
    traces = threads.run(3, trace, steady, steps=400, density=0.05, method=SumTopK(squared=squared))
    delivered = sum(traces[0].delivered) / 400
    for ours, wanted in zip(
        *(t.split([*map(math.prod, SHAPES)]) for t in (delivered, steady(SHAPES, 0, 0))),
        strict=True,
    ):
        assert (ours - wanted).norm() <= 0.8 * wanted.norm()
    assert (delivered - steady(SHAPES, 0, 0)).norm() <= 0.02 * steady(SHAPES, 0, 0).norm()


def test_offers_must_be_at_least_one():
    with pytest.raises(ValueError, match="offers must be at least 1"):
        SumTopK(offers=0.5)


def quotas_under(group, method, optimizers):
    ddp = wrap(Weights([(1000,)] * 2), group)
    made = [kind([p], lr=0.1) for kind, p in zip(optimizers, ddp.parameters(), strict=False)]
    sparsegrad.register(ddp, made or None, method=method, density=0.1)
    ddp(torch.tensor([1.0, 3.0]).repeat_interleave(1000)).backward()
    return [int(p.grad.count_nonzero()) for p in ddp.parameters()]


def wrapped_sgd(parameters, lr):
    return SimpleNamespace(param_groups=SGD(parameters, lr).param_groups)


@pytest.mark.parametrize(
    ("method", "optimizers", "quotas"),
    [
        ("auto", [SGD, SGD], [20, 180]),
        ("auto", [wrapped_sgd, SGD], [20, 180]),
        ("auto", [SGD, Adam], [50, 150]),
        ("auto", [RMSprop, RMSprop], [50, 150]),
        ("auto", [], [50, 150]),
        ("deft", [SGD, SGD], [50, 150]),
    ],
)
def test_auto_squares_the_norms_only_under_sgd(pool, method, optimizers, quotas):
    assert pool.run(2, quotas_under, method, optimizers) == [pytest.approx(quotas, abs=3)] * 2
