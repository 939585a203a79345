"""The public names, and what they say to bad use."""

import math
import re

import pytest
import torch
from torch import nn

import sparsegrad
from sparsegrad import ExDyna, SparDL, Threshold
from support.programs import ROOT
from support.promises import SHAPES, assert_kept, entries, layered, trace
from support.ranks import ProcessRank, Weights, flat, wrap

BAD_OPTIONS = [
    *(({"density": d}, rf"density must be in \(0, 1\].*got {d}") for d in (0, -1, 1.5, math.nan)),
    ({"density": "0.01"}, "density must be a number.*got '0.01'"),
    ({"method": "dfet"}, "unknown method 'dfet'.*'deft'"),
    ({"method": SparDL}, "an instance of sparsegrad.Method"),
    ({"method": SparDL(teams=3)}, "teams must divide the 2 ranks, got 3"),
    ({"warmup_steps": -1}, "warmup_steps must be at least 0"),
    ({"warmup_steps": 0.5}, "warmup_steps must be an integer"),
    ({"local_clip": 0}, "local_clip must be positive"),
    ({"wire_dtype": torch.float16}, "wire_dtype must be torch.bfloat16 or torch.float32"),
    ({"grad_scaler": 65536}, "grad_scaler must be a GradScaler"),
    ({"optimizer": 0.01}, "optimizer must be a torch.optim.Optimizer.*got float"),
]


def refuse_bad_options(group):
    ddp = wrap(nn.Linear(3, 3), group)
    for options, message in BAD_OPTIONS:
        with pytest.raises((TypeError, ValueError), match=message):
            sparsegrad.register(ddp, **{"optimizer": None, **options})
    state = sparsegrad.register(ddp, None)  # the refusals have left nothing behind
    with pytest.raises(RuntimeError, match="only be called once"):
        sparsegrad.register(ddp, None)
    with pytest.raises(ValueError, match="density must be in"):
        state.density = 2
    with pytest.raises(ValueError, match="not a parameter"):
        state.residual(torch.ones(3))
    return state.density


def test_bad_options_are_refused_by_name(pool):
    assert pool.run(2, refuse_bad_options) == [0.01, 0.01]


def test_a_model_that_is_not_ddp():
    with pytest.raises(TypeError, match=r"DistributedDataParallel, got Linear"):
        sparsegrad.register(nn.Linear(3, 3), None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ExDyna(blocks=0), "blocks must be at least 1"),
        (lambda: SparDL(teams=0), "teams must be at least 1"),
        (lambda: SparDL(3, "recursive"), "power of two"),
        (lambda: SparDL(2, "ring"), "got 'ring'"),
        (lambda: Threshold(-1), "must be positive"),
    ],
)
def test_bad_options_of_a_method(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def in_pytorchs_form(group):
    ddp = wrap(Weights(SHAPES), group)
    ddp.register_comm_hook(sparsegrad.HookState(ddp, None, method="sumtopk"), sparsegrad.hook)
    ddp(layered(SHAPES, group.rank(), 0)).backward()
    return flat(p.grad for p in ddp.parameters())


def test_pytorchs_own_form_gives_what_register_and_auto_give(pool):
    assert torch.equal(
        pool.run(2, in_pytorchs_form)[0], pool.run(2, trace, steps=1)[0].delivered[0]
    )


def stats_after_three_steps(group):
    rank = ProcessRank(group, SHAPES, warmup_steps=1)
    for step in range(3):
        rank.step(layered(SHAPES, rank.rank, step))
    return rank.state.stats


def test_stats(pool):
    stats = pool.run(2, stats_after_three_steps)[0]
    n, k = entries(SHAPES), round(0.01 * entries(SHAPES))
    assert (stats.last.selected, stats.last.density) == (k, k / n)
    assert (stats.total.steps, stats.total.dense_steps, stats.total.selected) == (3, 1, n + 2 * k)
    assert (stats.last.dense_bytes, stats.total.dense_bytes) == (4 * n, 12 * n)
    assert 2 * k < stats.last.bytes_sent < 4 * k + stats.last.agreement_bytes
    assert 0 < stats.last.selection_seconds < stats.total.selection_seconds
    assert 0 < stats.last.exchange_seconds < stats.total.exchange_seconds
    assert re.search(rf"entries selected +{k} +{n + 2 * k:,}\n", str(stats))


class TwoHalves(sparsegrad.Method):
    def reduce(self, step):
        halves = [step.average(half) for half in torch.arange(step.entries).chunk(2)]
        return sparsegrad.Sparse(*map(torch.cat, zip(*halves, strict=True)))


def test_a_step_cannot_turn_dense_once_values_have_moved(pool):
    options = {"method": TwoHalves(), "dtype": torch.bfloat16, "wire_dtype": torch.float32}
    assert_kept(pool.run(2, trace, shapes=[(100,)], **options))


def trace_the_documented_method(group):
    page = (ROOT / "docs/methods/new.md").read_text()
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return trace(group, method=names["EvenSlices"](), wire_dtype=torch.float32)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_method_in_the_docs_keeps_the_promises(pool, ranks):
    traces = pool.run(ranks, trace_the_documented_method)
    assert_kept(traces)
    assert {int(d.count_nonzero()) for d in traces[0].delivered} == {round(0.01 * entries(SHAPES))}
