"""Momentum damping: what SGD really does, and that the user's optimizer looks untouched."""

import copy

import pytest
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD

import sparsegrad
from sparsegrad import optim
from sparsegrad.guards import LoopGuard
from support import processes
from support.promises import SHAPES, layered
from support.ranks import Weights, flat, wrap

USERS = {"lr": 0.1, "momentum": 0.9}
DAMPED = {"lr": 0.3, "momentum": 0.7}


def train(group, make_optimizer, steps=4, pass_optimizer=True, closure=False, **options):
    """The final weights, and the gradients that led to them."""
    ddp = wrap(Weights(SHAPES), group)
    optimizer = make_optimizer(ddp.parameters(), group)
    sparsegrad.register(ddp, optimizer if pass_optimizer else None, **options)
    settings = [{**g, "params": None} for g in optimizer.param_groups]
    delivered = []
    for step in range(steps):

        def backward(step=step):
            optimizer.zero_grad()
            ddp(layered(SHAPES, group.rank(), step)).backward()
            delivered.append(flat(p.grad for p in ddp.parameters()))

        optimizer.step(backward if closure else backward())
        assert torch.equal(flat(p.grad for p in ddp.parameters()), delivered[-1])
        assert [{**g, "params": None} for g in optimizer.param_groups] == settings
    return flat(ddp.parameters()), delivered


def replay(gradients, kind=SGD, **settings):
    weights = torch.zeros_like(gradients[0])
    optimizer = kind([weights], **settings)
    for weights.grad in gradients:
        optimizer.step()
    return weights


class Subclass(SGD):
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        assert self.param_groups[0]["momentum"] == 0.9
        return super().step(closure)


class Renamed(SGD):
    pass


class Wrapper:
    """Like Accelerate's: it holds on to `step` before the hook is registered."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.step, self.zero_grad = optimizer.step, optimizer.zero_grad


class Make:
    """A picklable recipe for an optimizer."""

    def __init__(self, kind=SGD, wrapper=None, **settings):
        self.kind, self.wrapper, self.settings = kind, wrapper, settings

    def __call__(self, parameters, group):
        if self.wrapper is ZeroRedundancyOptimizer:
            return self.wrapper(parameters, self.kind, group, **self.settings)
        optimizer = self.kind(parameters, **self.settings)
        return self.wrapper(optimizer) if self.wrapper else optimizer


@pytest.mark.parametrize("closure", [False, True], ids=["plain", "closure"])
@pytest.mark.parametrize(
    ("how", "extra"),
    [
        ({}, {}),
        ({}, {"nesterov": True, "weight_decay": 0.01}),
        ({}, {"dampening": 0.5}),
        ({"foreach": True}, {}),
        ({"fused": True}, {}),
        ({"kind": Subclass}, {}),
        ({"wrapper": Wrapper}, {}),
        ({"wrapper": ZeroRedundancyOptimizer}, {}),
    ],
    ids=lambda options: "-".join(options),
)
def test_sparse_steps_are_damped(pool, how, extra, closure):
    for weights, delivered in pool.run(2, train, Make(**USERS, **how, **extra), closure=closure):
        torch.testing.assert_close(weights, replay(delivered, **DAMPED, **extra))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Make(**USERS), {"density": 1}),
        (Make(**USERS), {"warmup_steps": 4}),
        (Make(**USERS), {"pass_optimizer": False}),
        (Make(lr=0.1, momentum=0.5), {}),
        (Make(lr=0.1), {}),
        (Make(torch.optim.RMSprop, **USERS), {}),
    ],
)
def test_otherwise_the_optimizer_is_left_alone(pool, make, options):
    weights, delivered = pool.run(2, train, make, **options)[0]
    assert torch.equal(weights, replay(delivered, make.kind, **make.settings))


def test_a_subclass_is_damped_in_a_process_that_has_made_no_plain_sgd():
    new = processes.Pool(1)
    [(weights, delivered)] = new.run(1, train, Make(Renamed, **USERS))
    new.close()
    torch.testing.assert_close(weights, replay(delivered, **DAMPED))


def first_step_size(group, variant):
    model = torch.nn.Linear(10, 10, bias=False)
    stepped = model.weight.detach().clone() if variant == "master copy" else model.weight
    optimizer, ddp = SGD([stepped], **USERS), wrap(model, group)
    states = [sparsegrad.register(ddp, optimizer)]
    if variant == "registered twice":
        with pytest.raises(RuntimeError, match="only be called once"):
            sparsegrad.register(ddp, optimizer)
    if variant == "wrapped again":
        ddp(torch.ones(10)).sum().backward()
        del ddp
        ddp = wrap(model, group)
        states.append(sparsegrad.register(ddp, None))
    ddp(torch.ones(10)).sum().backward()
    stepped.grad, before = model.weight.grad, stepped.detach().clone()
    optimizer.step()
    return float((before - stepped.detach()).sum() / stepped.grad.sum())


@pytest.mark.parametrize(
    ("variant", "size"), [("master copy", 0.3), ("registered twice", 0.3), ("wrapped again", 0.1)]
)
def test_damping_follows_the_hook_that_runs_and_the_optimizer_that_was_passed(pool, variant, size):
    assert pool.run(1, first_step_size, variant) == [pytest.approx(size)]


def damping(weight):
    follower = optim.Follower([weight], [weight], LoopGuard())
    follower.start()
    follower.damping = True
    return follower


class Rig:
    """One weight with a constant gradient, and a switch in place of the hook."""

    def __init__(self, kind=SGD):
        self.weight = torch.zeros(1, dtype=torch.float64)
        self.weight.grad = torch.ones_like(self.weight)
        self.optimizer, self.follower = kind([self.weight], **USERS), damping(self.weight)

    def move(self):
        before = self.weight.item()
        self.optimizer.step()
        return before - self.weight.item()


def test_the_step_size_is_the_users_across_changes_between_dense_and_sparse():
    rig = Rig()
    for _ in range(100):
        rig.move()
    for rig.follower.damping in (True, False, False, True, True, False):
        assert rig.move() == pytest.approx(0.1 / (1 - 0.9))


def test_a_subclass_keeps_what_it_stores_on_itself():
    rig = Rig(Subclass)
    assert [rig.move(), rig.move()] == pytest.approx([0.3, 0.3 * 1.7])
    assert rig.optimizer.calls == 2


def test_schedulers_see_and_set_the_users_values():
    rig = Rig()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(rig.optimizer, 0.5)
    rig.move()
    scheduler.step()
    assert rig.optimizer.param_groups[0]["lr"] == 0.05
    assert rig.move() == pytest.approx(0.15 * 1.7)


def test_an_interrupt_inside_step_leaks_nothing(monkeypatch):
    rig = Rig()
    before = copy.deepcopy(rig.optimizer.state_dict())

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SGD, "_init_group", interrupt)
        with pytest.raises(KeyboardInterrupt):
            rig.optimizer.step()
    assert rig.optimizer.state_dict() == before
    assert rig.move() == pytest.approx(0.3)


def test_two_hooks_damp_a_group_once_and_leave_other_groups_alone():
    a, b, other = (torch.zeros(1) for _ in range(3))
    optimizer = SGD([{"params": [a, b]}, {"params": [other]}], **USERS)
    _followers = damping(a), damping(b)
    a.grad = b.grad = other.grad = torch.ones(1)
    optimizer.step()
    assert flat([a, b, other]).tolist() == pytest.approx([-0.3, -0.3, -0.1])


def test_an_optimizer_that_replaces_the_first_is_damped_too():
    rig = Rig()
    rig.move()
    rig.optimizer = SGD([rig.weight], **USERS)
    assert rig.move() == pytest.approx(0.3)


def test_a_compiled_step_is_damped():
    rig = Rig()
    rig.optimizer.step = torch.compile(rig.optimizer.step, backend="aot_eager")
    assert [rig.move(), rig.move(), rig.move()] == pytest.approx([0.3, 0.3 * 1.7, 0.3 * 2.19])
    rig.follower.damping = False
    assert rig.move() == pytest.approx(0.9 * 0.3 * 2.19 + 0.1)
