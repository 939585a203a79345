"""The hook inside loops as people write them."""

import contextlib
import io
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import sparsegrad
from support.audit import Audit, batch, every_method, gradients, loss_of, mlp, vector
from support.promises import assert_kept
from support.ranks import wrap

STEPS = 30


def finish(audit, first_loss):
    with torch.no_grad():
        progress = float(loss_of(audit.model, batch(0, 0)) / first_loss)
    return audit.trace, vector(audit.model.parameters()), progress


def torchvision_style(group, method):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, nesterov=True, weight_decay=1e-4)
    schedules = torch.optim.lr_scheduler
    phases = [
        schedules.LinearLR(optimizer, 0.1, 1, 5),
        schedules.CosineAnnealingLR(optimizer, STEPS),
    ]
    scheduler = schedules.SequentialLR(optimizer, phases, [5])
    audit = Audit(group, model, method, optimizer)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    first_loss = loss_of(model, batch(0, 0)).item()
    for step in range(STEPS):
        inputs = batch(audit.rank, step)
        fed = audit.own_gradient(lambda twin, x=inputs: loss_of(twin, x).backward())
        loss = loss_of(audit.ddp, inputs)
        optimizer.zero_grad()
        loss.backward()
        audit.record(fed)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with torch.no_grad():
            audit.ddp(inputs)  # a forward between backward and step is no fault
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    with torch.no_grad():
        assert loss_of(average, batch(0, 0)) < first_loss
    return finish(audit, first_loss)


def nanogpt_style(group, method):
    model = mlp()
    groups = [{"params": [p for p in model.parameters() if p.dim() == d]} for d in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    audit = Audit(group, model, method, optimizer)
    first_loss = loss_of(model, batch(0, 0)).item()

    def accumulate(model, step):
        for micro_step in range(3):
            model.require_backward_grad_sync = micro_step == 2
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, batch(audit.rank, 3 * step + micro_step)) / 3
            scaler.scale(loss).backward()

    for step in range(STEPS):
        for settings in optimizer.param_groups:
            settings["lr"] = 0.02 * min(1, (step + 1) / 5)
        audit.step(lambda model, step=step: accumulate(model, step))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
    return finish(audit, first_loss)


def with_closure_and_two_optimizers(group, method):
    model = mlp()
    sgd = torch.optim.SGD(model[0].parameters(), 0.05, momentum=0.9)
    adam = torch.optim.Adam(model[1:].parameters(), 0.01)
    audit = Audit(group, model, method, [sgd, adam])
    first_loss = loss_of(model, batch(0, 0)).item()
    for step in range(STEPS):

        def closure(step=step):
            model.zero_grad(set_to_none=False)
            audit.step(lambda model: loss_of(model, batch(audit.rank, step)).backward())

        sgd.step(closure)
        adam.step()
    return finish(audit, first_loss)


@every_method
@pytest.mark.parametrize(
    "loop", [torchvision_style, nanogpt_style, with_closure_and_two_optimizers]
)
def test_it_trains_and_keeps_the_promises(pool, loop, method):
    traces, weights, progress = zip(*pool.run(2, loop, method), strict=True)
    assert_kept(traces)
    assert torch.equal(*weights)
    assert progress[0] < 0.5


def accumulate_without_no_sync(group, method):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    audit = Audit(group, model, method, optimizer)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        fed = 0
        for micro_step in range(3):

            def backward(model, inputs=batch(audit.rank, 3 * step + micro_step)):  # noqa: B008
                loss_of(model, inputs).backward()

            fed = fed + audit.own_gradient(backward)
            backward(audit.ddp)
        audit.record(fed)
        optimizer.step()
    return audit.trace


@every_method
def test_accumulating_over_synchronised_backwards_loses_nothing(pool, method):
    traces = pool.run(2, accumulate_without_no_sync, method)
    balance = sum(sum(one.fed) - one.residual[-1] for one in traces) / 2
    torch.testing.assert_close(balance, sum(traces[0].delivered), atol=1e-6, rtol=1e-5)


def skip_a_batch(group, method, set_to_none, clear_after_forward, pass_optimizer):
    ddp = wrap(mlp(), group)
    optimizer = torch.optim.Adam(ddp.parameters())
    sparsegrad.register(ddp, optimizer if pass_optimizer else None, method=method)

    def backward(step):
        if not clear_after_forward:
            optimizer.zero_grad(set_to_none)
        loss = loss_of(ddp, batch(group.rank(), step))
        if clear_after_forward:
            optimizer.zero_grad(set_to_none)
        loss.backward()

    backward(0)
    optimizer.step()
    before = vector(ddp.parameters())
    backward(1)
    backward(2)
    with pytest.raises(RuntimeError, match=r"cleared without an optimizer step.*no_sync"):
        optimizer.step()
    return torch.equal(before, vector(ddp.parameters()))


@every_method
@pytest.mark.parametrize("style", [(True, False, True), (False, True, True), (False, False, False)])
def test_a_skipped_batch_stops_the_next_step_before_it_is_applied(pool, method, style):
    assert pool.run(2, skip_a_batch, method, *style) == [True, True]


def test_a_skipped_batch_is_caught_even_if_none_of_it_was_delivered(pool):
    assert all(pool.run(2, skip_a_batch, sparsegrad.Threshold(1e9), False, False, True))


def test_accumulating_steps_that_deliver_nothing_is_no_fault(pool):
    [trace] = pool.run(1, accumulate_without_no_sync, sparsegrad.Threshold(1e9))
    assert not trace.delivered[-1].any()


def throw_away(group, habit, set_to_none, **options):
    """The message that stops the loop, if any."""
    ddp = wrap(mlp(), group)
    first, rest = (torch.optim.SGD(m.parameters(), 0.1) for m in (ddp.module[0], ddp.module[1:]))
    sparsegrad.register(ddp, [first, rest], **options)

    def backward(weight=1.0):
        (weight * loss_of(ddp, batch(group.rank(), 0))).backward()

    def clear():
        first.zero_grad(set_to_none)

    actions = {
        "one of two optimizers": [backward, rest.step, clear, backward, first.step],
        "cleared just before the step": [backward, clear, first.step],
        "cleared inside the closure": [lambda: first.step(lambda: (backward(), clear()))],
        "cleared by the closure": [backward, lambda: first.step(lambda: (clear(), backward()))],
        "skipped for NaN": [
            backward,
            lambda: backward(math.nan),
            ddp.zero_grad,
            backward,
            first.step,
        ],
        "zero gradients": [lambda: backward(0), lambda: backward(0), first.step, rest.step],
        "one parameter held back": [
            backward,
            lambda: setattr(ddp.module[0].bias, "grad", None),
            first.step,
        ],
    }
    try:
        for action in actions[habit]:
            action()
    except RuntimeError as error:
        return str(error)
    return None


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "habit",
    [
        "one of two optimizers",
        "cleared just before the step",
        "cleared inside the closure",
        "cleared by the closure",
    ],
)
def test_other_ways_to_throw_gradients_away(pool, habit, set_to_none):
    for message in pool.run(2, throw_away, habit, set_to_none):
        assert "allow_cleared_gradients=True" in message
    assert pool.run(2, throw_away, habit, set_to_none, allow_cleared_gradients=True) == [None] * 2


@pytest.mark.parametrize("density", [1e-9, 0.01, 0.9])
@pytest.mark.parametrize("habit", ["skipped for NaN", "zero gradients", "one parameter held back"])
def test_sound_loops_are_not_stopped(pool, habit, density):
    assert pool.run(2, throw_away, habit, False, density=density) == [None] * 2


def interrupted(group, method, at_step):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    audit = Audit(group, model, method, optimizer)
    for step in range(5):
        optimizer.zero_grad()
        audit.step(lambda model, step=step: loss_of(model, batch(audit.rank, step)).backward())
        if step == at_step:
            with (
                mock.patch.object(torch.optim.SGD, "_init_group", side_effect=KeyboardInterrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                optimizer.step()
            [saved] = optimizer.state_dict()["param_groups"]
            assert (saved["lr"], saved["momentum"]) == (0.05, 0.9)
        optimizer.step()
    return audit.trace, vector(model.parameters())


@every_method
def test_an_interrupt_inside_step_changes_nothing(pool, method):
    traces, weights = zip(*pool.run(2, interrupted, method, 2), strict=True)
    assert_kept(traces)
    assert torch.equal(weights[0], pool.run(2, interrupted, method, None)[0][1])


def gan(group, method, with_the_fix):
    generator, critic = wrap(mlp(), group), mlp()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    sparsegrad.register(generator, optimizers[0], method=method)
    audit = Audit(group, critic, method, optimizers[1])
    for step in range(3):
        fake = generator(batch(audit.rank, step))
        critic.zero_grad()
        audit.step(lambda model, fake=fake: loss_of(model, fake.detach()).backward())
        try:
            optimizers[1].step()
        except RuntimeError as error:
            return str(error)
        generator.zero_grad()
        with audit.ddp.no_sync() if with_the_fix else contextlib.nullcontext():
            (-loss_of(audit.ddp, fake)).backward()
        optimizers[0].step()
    return audit.trace


@every_method
def test_a_gan_is_told_the_fix_and_the_fix_works(pool, method):
    assert all("under ddp.no_sync()" in message for message in pool.run(2, gan, method, False))
    assert_kept(pool.run(2, gan, method, True))


def copy_the_model(group):
    ddp = wrap(mlp(), group)
    state = sparsegrad.register(ddp, None)
    loss_of(ddp, batch(group.rank(), 0)).backward()
    file = io.BytesIO()
    torch.save(ddp, file)
    file.seek(0)
    results = []
    for clone in (AveragedModel(ddp), torch.load(file, weights_only=False)):
        clone.zero_grad()
        loss_of(clone, batch(group.rank(), 1)).backward()
        results.append(bool(gradients(clone.parameters()).all()))
    return results, state.stats.total.steps


def test_a_copied_or_pickled_model_is_plain_ddp(pool):
    assert pool.run(6, copy_the_model)[0] == ([True, True], 1)  # DDP pickles only the default group
