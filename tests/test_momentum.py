"""Catching up: what SGD and Adam really do, and that their settings are untouched."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam, AdamW

import sparsegrad
from sparsegrad import ops
from sparsegrad.core.delays import Delays
from sparsegrad.core.residual import Residual
from support.oracle import replay
from support.promises import SHAPES, layered, noise
from support.ranks import Weights, flat, wrap

USERS = {"lr": 0.1, "momentum": 0.9}
ADAMS = {"lr": 0.01, "betas": (0.9, 0.8)}
SIZES = [math.prod(shape) for shape in SHAPES]


def train(group, make_optimizer, steps=6, pass_optimizer=True, closure=False, start=0, **options):
    """The final weights, and the gradients that led to them."""
    ddp = wrap(Weights(SHAPES, start=start), group)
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


def assert_caught_up(weights, delivered, *kind, **settings):
    torch.testing.assert_close(weights, replay(delivered, *kind, **settings))
    untouched = replay(delivered, *kind, **settings | {"longest_wait": 1})
    assert not torch.allclose(weights, untouched, atol=1e-3)


class Renamed(SGD):
    pass


class OwnStep(SGD):
    def step(self, closure=None):
        return super().step(closure)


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
        ({}, {"dampening": 0.5, "maximize": True, "nesterov": None}),
        ({"foreach": True}, {}),
        ({"fused": True}, {}),
        ({"kind": Renamed}, {}),
        ({"wrapper": Wrapper}, {}),
        ({"wrapper": ZeroRedundancyOptimizer}, {}),
    ],
    ids=lambda options: "-".join(options),
)
def test_sgd_catches_up(pool, how, extra, closure):
    for result in pool.run(2, train, Make(**USERS, **how, **extra), closure=closure):
        assert_caught_up(*result, sizes=SIZES, **USERS, **extra)


@pytest.mark.parametrize(
    ("kind", "how", "extra"),
    [
        (Adam, {}, {}),
        (Adam, {}, {"betas": (0.0, 0.0), "eps": 0.1}),
        (Adam, {"fused": True}, {"weight_decay": 0.1}),
        (AdamW, {"foreach": True}, {"weight_decay": 0.1, "maximize": True}),
        (AdamW, {"wrapper": ZeroRedundancyOptimizer}, {}),
    ],
)
def test_adam_catches_up(pool, kind, how, extra):
    for result in pool.run(2, train, Make(kind, **how, **ADAMS | extra)):
        assert_caught_up(*result, kind, **ADAMS | extra)


@pytest.mark.parametrize("method", ["exdyna", "spardl", "topk"])
def test_it_follows_any_methods_positions_after_a_warm_up(pool, method):
    for result in pool.run(3, train, Make(**USERS), method=method, warmup_steps=2):
        assert_caught_up(*result, sizes=SIZES, **USERS)


@pytest.mark.parametrize(("start", "is_clipped"), [(0, True), (2, True), (100, False)])
def test_sgds_momentum_is_clipped_only_where_it_is_large_beside_the_weights(
    pool, start, is_clipped
):
    result = pool.run(2, train, Make(**USERS), steps=15, start=start)[0]
    run = USERS | {"start": torch.full_like(result[0], start), "sizes": SIZES}
    assert_caught_up(*result, **run)
    assert torch.allclose(result[0], replay(result[1], **run, reach=1e9)) != is_clipped


def one_late_entry(group, start, gradient, lr):
    """How far it moves the first of two weights, having waited for 59 steps."""
    ddp = wrap(Weights([(2,)], start=start), group)
    optimizer = SGD(ddp.parameters(), lr, momentum=0.75)
    sparsegrad.register(ddp, optimizer, density=0.01, method="cltk")
    for step in range(60):
        optimizer.zero_grad()
        ddp(torch.tensor([gradient, 0] if step == 59 else [0, 1e-20])).backward()
        optimizer.step()
    return start - float(flat(ddp.parameters())[0])


@pytest.mark.parametrize(
    ("start", "gradient", "lr", "moved"),
    [(8, 0.25, 1, 1), (8, 1, 1, 2), (8, 4, 1, 4), (0, 1, 0.5, 2**-0.5), (0, 1, 0, 0)],
    ids=["the whole way", "a quarter of the weights", "one plain step", "from zero", "at no rate"],
)
def test_how_far_a_late_entry_goes(pool, start, gradient, lr, moved):
    assert pool.run(1, one_late_entry, start, gradient, lr) == [pytest.approx(moved)]


def test_a_wait_counts_up_to_four_times_the_mean(pool):
    # In bfloat16 some of so many means would be zero, which the oracle takes for not delivered.
    options = {"steps": 25, "density": 0.4, "wire_dtype": torch.float32}
    result = pool.run(2, train, Make(**USERS), **options)[0]
    assert_caught_up(*result, sizes=SIZES, **USERS, longest_wait=10)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Make(**USERS), {"density": 1}),
        (Make(AdamW), {"warmup_steps": 6}),
        (Make(**USERS), {"pass_optimizer": False}),
        (Make(lr=0.1), {}),
        (Make(Adam, amsgrad=True), {}),
        (Make(torch.optim.RMSprop, **USERS), {}),
        (Make(OwnStep, **USERS), {}),
    ],
)
def test_otherwise_the_optimizer_is_left_alone(pool, make, options):
    weights, delivered = pool.run(2, train, make, **options)[0]
    assert torch.equal(weights, replay(delivered, make.kind, longest_wait=1, **make.settings))


def with_plain_pytorch(group, make):
    ops.for_device, usual = (lambda device: ops.pytorch), ops.for_device
    try:
        return train(group, make)
    finally:
        ops.for_device = usual


@pytest.mark.parametrize("make", [Make(**USERS), Make(AdamW, **ADAMS)], ids=["SGD", "AdamW"])
def test_the_plain_pytorch_operations_give_the_same_bits(pool, make):
    assert torch.equal(pool.run(2, with_plain_pytorch, make)[0][0], pool.run(2, train, make)[0][0])


class Layers(nn.Module):
    """Three like parameters in channels-last order, whose gradients are its input."""

    SHAPE = (6, 5, 3, 3)

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(self.SHAPE, dtype=dtype) for _ in range(3))
        self.to(memory_format=torch.channels_last)

    def forward(self, seed, unused=None):
        used = [(i, weight) for i, weight in enumerate(self.weights) if i != unused]
        return sum((w * noise([self.SHAPE], i, seed).view(self.SHAPE)).sum() for i, w in used)


def as_stored(tensor):
    return flat([tensor.permute(0, 2, 3, 1)])


def assert_each_caught_up(parameters, recipes, backward, *optimizers):
    starts, history = list(map(as_stored, parameters)), []
    for step in range(5):
        for optimizer in optimizers:
            optimizer.zero_grad()
        backward(step)
        history.append([p.grad is not None and as_stored(p.grad) for p in parameters])
        for optimizer in optimizers:
            optimizer.step()
    for i, recipe in enumerate(recipes):
        if recipe:
            delivered = [gradients[i] for gradients in history]
            assert_caught_up(as_stored(parameters[i]), delivered, start=starts[i], **recipe)


def groups_and_optimizers(group):
    ddp = wrap(Layers(), group)
    a, b, c = ddp.parameters()
    sgd = SGD([{"params": [c]}, {"params": [a], "lr": 0.3, "momentum": 0.5}], **USERS)
    adam = Adam([b], **ADAMS)
    sparsegrad.register(ddp, [sgd, adam], density=0.1)
    recipes = {"lr": 0.3, "momentum": 0.5}, {"kind": Adam, **ADAMS}, USERS
    assert_each_caught_up([a, b, c], recipes, lambda step: ddp(step).backward(), sgd, adam)


def an_unused_parameter(group):
    ddp = wrap(Layers(), group, find_unused_parameters=True)
    optimizer = SGD(ddp.parameters(), **USERS)
    sparsegrad.register(ddp, optimizer, density=0.1, method="spardl")
    recipes = None, USERS, USERS
    assert_each_caught_up([*ddp.parameters()], recipes, lambda s: ddp(s, 0).backward(), optimizer)


def two_backwards_a_step(group):
    ddp = wrap(Layers(), group)
    optimizer = SGD(ddp.parameters(), **USERS)
    sparsegrad.register(ddp, optimizer, density=0.1)

    def backward(step):
        ddp(step).backward()
        ddp(100 + step).backward()

    assert_each_caught_up([*ddp.parameters()], [USERS] * 3, backward, optimizer)


def master_copies_in_another_order(group):
    ddp = wrap(Layers(torch.bfloat16), group)
    masters = [p.detach().float() for p in ddp.parameters()]
    optimizer = SGD(masters[::-1], **USERS)
    sparsegrad.register(ddp, optimizer, density=0.1)

    def backward(step):
        ddp.zero_grad()
        ddp(step).backward()
        for master, parameter in zip(masters, ddp.parameters(), strict=True):
            master.grad = parameter.grad.float()

    assert_each_caught_up(masters, [USERS] * 3, backward, optimizer)


def a_later_optimizer_whose_buffers_are_replaced(group):
    ddp = wrap(Layers(), group)
    sparsegrad.register(ddp, SGD(ddp.parameters()), density=0.1)
    optimizer = SGD(ddp.parameters(), **USERS)

    def backward(step):
        ddp(step).backward()
        for state in optimizer.state.values():
            state["momentum_buffer"] = state["momentum_buffer"].contiguous().clone()

    assert_each_caught_up([*ddp.parameters()], [USERS] * 3, backward, optimizer)


def registered_twice_and_wrapped_again(group):
    first = wrap(Layers(), group)
    optimizer = SGD(first.parameters(), **USERS)
    _kept = sparsegrad.register(first, optimizer, density=0.1)
    first(0).backward()
    model = first.module
    del first
    ddp = wrap(model, group)
    sparsegrad.register(ddp, optimizer, density=0.1)
    with pytest.raises(RuntimeError, match="only be called once"):
        sparsegrad.register(ddp, optimizer)
    assert_each_caught_up([*ddp.parameters()], [USERS] * 3, lambda s: ddp(s).backward(), optimizer)


def a_compiled_step(group):
    ddp = wrap(Layers(), group)
    optimizer = SGD(ddp.parameters(), **USERS)
    sparsegrad.register(ddp, optimizer, density=0.1)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    assert_each_caught_up([*ddp.parameters()], [USERS] * 3, lambda s: ddp(s).backward(), optimizer)


@pytest.mark.parametrize(
    "script",
    [
        groups_and_optimizers,
        an_unused_parameter,
        two_backwards_a_step,
        master_copies_in_another_order,
        a_later_optimizer_whose_buffers_are_replaced,
        registered_twice_and_wrapped_again,
        a_compiled_step,
    ],
)
def test_in_a_script_with(pool, script):
    assert pool.run(2, script) == [None, None]  # the ranks assert


def masters_with_and_without_a_restart(group):
    def start(weights=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh(), nn.LayerNorm(16))
        model.load_state_dict(weights or model.state_dict())
        ddp, masters = wrap(model, group), [p.detach().clone() for p in model.parameters()]
        optimizer = SGD(masters, lr=0.1, momentum=0.9)
        return ddp, masters, optimizer, sparsegrad.register(ddp, optimizer, density=0.1)

    def train(ddp, masters, optimizer, _state):
        torch.manual_seed(1)
        for _ in range(20):
            ddp.zero_grad()
            (ddp(torch.randn(4, 16)) - torch.randn(4, 16)).square().mean().backward()
            for master, parameter in zip(masters, ddp.parameters(), strict=True):
                master.grad = parameter.grad.clone()
            optimizer.step()
            for master, parameter in zip(masters, ddp.parameters(), strict=True):
                parameter.data.copy_(master)
        return flat(masters)

    first = start()
    train(*first)
    second = start(first[0].module.state_dict())
    for old, new in zip(first[2:], second[2:], strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    return train(*first), train(*second)


def test_master_copies_that_began_equal_resume_bit_for_bit(pool):
    assert torch.equal(*pool.run(1, masters_with_and_without_a_restart)[0])


def clamped_by_a_step_hook(group):
    ddp = wrap(Layers(), group)
    optimizer = SGD(ddp.parameters(), **USERS)
    optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-1, 1) for p in ddp.parameters()])
    sparsegrad.register(ddp, optimizer, density=0.1)
    for step in range(4):
        optimizer.zero_grad()
        ddp(step).backward()
        optimizer.step()
    return float(flat(ddp.parameters()).abs().max())


def test_the_scripts_own_step_hooks_have_the_last_word(pool):
    assert pool.run(1, clamped_by_a_step_hook) == [1]


def skipped_for_another_models_overflow(group):
    ddp, other = wrap(Layers(), group), nn.Parameter(torch.ones(1))
    optimizer, scaler = Adam([*ddp.parameters(), other], fused=True), torch.GradScaler("cpu")
    sparsegrad.register(ddp, optimizer, density=0.1, grad_scaler=scaler)
    for step, factor in enumerate([1, 1, 1, torch.inf]):
        before = flat(ddp.parameters())
        optimizer.zero_grad()
        scaler.scale(ddp(step) + factor * other.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return torch.equal(before, flat(ddp.parameters()))


def test_nothing_moves_in_a_step_that_the_scaler_skips(pool):
    assert pool.run(1, skipped_for_another_models_overflow) == [True]


def waits_after_join(group):
    ddp = wrap(Layers(), group)
    optimizer = SGD(ddp.parameters(), **USERS)
    state = sparsegrad.register(ddp, optimizer, density=0.1)
    with Join([ddp]):
        for step in range(2 + 3 * group.rank()):
            optimizer.zero_grad()
            ddp(step).backward()
            optimizer.step()
    return state.full_state_dict()["all"]["memory"]


def test_a_rank_that_has_joined_keeps_count_of_the_waits(pool):
    assert len(set(pool.run(2, waits_after_join))) == 1


def test_waits_are_right_when_their_clock_wraps_around():
    waits = Delays(Residual({"layer": torch.zeros(3)}, torch.device("cpu")))
    waits.advance(torch.tensor([0]), 0.01)
    waits._clock = 2**15 - 3
    waits.advance(torch.tensor([1]), 0.01)
    for _ in range(5):
        waits.advance(torch.tensor([2]), 0.01)
    assert waits.advance(torch.tensor([0, 1, 2]), 0.01).missed.tolist() == [399, 5, 0]
