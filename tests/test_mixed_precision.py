"""Loss scaling."""

import math

import pytest
import torch
from torch.distributed.algorithms import Join

import sparsegrad
from support.audit import Audit, batch, every_method, gradients, loss_of, mlp, vector
from support.promises import assert_kept
from support.ranks import wrap


def make_scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)


def train(group, method, scaled, fused=False):
    """With a scaler, rank 1 also meets a batch that overflows."""
    model, scaler = mlp(), make_scaler() if scaled else torch.amp.GradScaler("cpu", enabled=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=fused)
    audit = Audit(group, model, method, optimizer, grad_scaler=scaler, warmup_steps=1)
    scales = []
    for step in range(8):
        for overflow in [True, False] if scaled and step == 5 else [False]:
            inputs = batch(audit.rank, step)
            fed = audit.own_gradient(lambda twin, x=inputs: loss_of(twin, x).backward())
            optimizer.zero_grad()
            weight = math.inf if overflow and audit.rank == 1 else 1
            scaler.scale(weight * loss_of(audit.ddp, inputs)).backward()
            scaler.step(optimizer)
            scales.append(scaler.get_scale())
            scaler.update()
            if not overflow:
                audit.record(fed)
    return audit.trace, vector(model.parameters()), scales


@every_method
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_an_overflow_costs_one_step_and_scales_change_nothing(pool, method, fused):
    traces, weights, scales = zip(*pool.run(2, train, method, True, fused), strict=True)
    assert_kept(traces)
    assert scales[0] == scales[1] == [1024 * s for s in (1, 1, 2, 2, 4, 4, 2, 2, 4)]
    _, unscaled, _ = pool.run(2, train, method, False, fused)[0]
    assert torch.equal(weights[0], unscaled)
    assert torch.equal(weights[1], unscaled)


def clip_under_a_scale(group):
    scaler, model = make_scaler(), mlp()
    audit = Audit(group, model, "deft", grad_scaler=scaler, local_clip=0.01)
    scaler.scale(loss_of(audit.ddp, batch(0, 0))).backward()
    return float((audit.owed() + gradients(model.parameters()) / 1024).norm())


def test_local_clip_is_free_of_the_scale(pool):
    assert pool.run(1, clip_under_a_scale) == [pytest.approx(0.01)]


def forget_the_scaler(group, fused, pass_optimizer):
    ddp, scaler = wrap(mlp(), group), make_scaler()
    optimizer = torch.optim.AdamW(ddp.parameters(), fused=fused)
    sparsegrad.register(ddp, optimizer if pass_optimizer else None)
    before = vector(ddp.parameters())
    scaler.scale(loss_of(ddp, batch(group.rank(), 0))).backward()
    with pytest.raises(RuntimeError, match="grad_scaler=scaler"):
        scaler.step(optimizer)
    return torch.equal(before, vector(ddp.parameters()))


@pytest.mark.parametrize("style", [(False, True), (True, True), (False, False)])
def test_a_scaler_that_was_not_passed_is_asked_for(pool, style):
    assert pool.run(2, forget_the_scaler, *style) == [True, True]


def replace_the_scaler(group):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    audit = Audit(group, model, "deft", optimizer)
    for step, scale in enumerate([8.0, 1024.0, 1e-40, 2.0]):
        scaler = audit.state.grad_scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        inputs = batch(audit.rank, step)
        fed = audit.own_gradient(lambda twin, x=inputs: loss_of(twin, x).backward())
        optimizer.zero_grad()
        scaler.scale(loss_of(audit.ddp, inputs)).backward()
        scaler.step(optimizer)
        if not audit.state.stats.last.nonfinite_steps:
            audit.record(fed)
    return audit.trace


def test_the_scaler_can_be_replaced_and_a_vanishing_scale_is_an_overflow(pool):
    traces = pool.run(2, replace_the_scaler)
    assert len(traces[0].fed) == 3
    assert_kept(traces)


def overflow_in_the_other_model(group):
    models, scaler = [wrap(mlp(), group) for _ in range(2)], make_scaler()
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], 0.1)
    states = [sparsegrad.register(model, optimizer, grad_scaler=scaler) for model in models]
    for step in range(3):
        optimizer.zero_grad()
        first, second = (loss_of(model, batch(group.rank(), step)) for model in models)
        scaler.scale(first + second * (math.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return [state.stats.total.nonfinite_steps for state in states]


def test_a_step_that_the_scaler_skips_is_not_taken_for_a_thrown_away_batch(pool):
    assert pool.run(2, overflow_in_the_other_model)[0] == [0, 1]


def join_with_a_scaler(group, density):
    model, scaler = mlp(), make_scaler()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    audit = Audit(group, model, "deft", optimizer, grad_scaler=scaler, density=density)
    for batches in [(1, 5)[audit.rank], 2]:  # rank 0's scale falls behind in the first epoch
        with Join([audit.ddp]):
            for step in range(batches):
                inputs = batch(audit.rank, step)
                fed = audit.own_gradient(lambda twin, x=inputs: loss_of(twin, x).backward())
                optimizer.zero_grad()
                scaler.scale(loss_of(audit.ddp, inputs)).backward()
                scaler.step(optimizer)
                scaler.update()
                audit.record(fed)
    return audit.trace, scaler.get_scale()


@pytest.mark.parametrize("density", [0.05, 1])
def test_scalers_that_drift_apart_under_join(pool, density):
    traces, scales = zip(*pool.run(2, join_with_a_scaler, density), strict=True)
    assert scales[0] != scales[1]
    assert torch.equal(traces[0].delivered[-1], traces[1].delivered[-1])
    balance = sum(sum(one.fed) - one.residual[-1] for one in traces) / 2
    torch.testing.assert_close(balance, sum(traces[1].delivered), atol=1e-7, rtol=1e-5)
