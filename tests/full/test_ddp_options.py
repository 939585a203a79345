"""The five promises under DDP's options and on unusual models, for every method."""

import contextlib
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sparsegrad
from support.audit import DENSITY, Audit, batch, every_method, gradients, loss_of, mlp
from support.promises import assert_kept, assert_nothing_lost, assert_same_bits
from support.ranks import wrap


class Branches(nn.Module):
    """The first input picks a branch, so one may be used on all ranks, on some or on none."""

    def __init__(self, fixed=False):
        super().__init__()
        self.branches, self.head = nn.ModuleList(mlp() for _ in range(3)), nn.Linear(12, 12)
        self.fixed = fixed

    def forward(self, inputs):
        return self.head(self.branches[0 if self.fixed else int(100 * inputs[0, 0]) % 3](inputs))


class Checkpointed(nn.Module):
    def __init__(self, reentrant, times=1):
        super().__init__()
        self.first, self.block, self.reentrant, self.times = (
            nn.Linear(12, 12),
            mlp(),
            reentrant,
            times,
        )

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(self.times):
            hidden = checkpoint(self.block, hidden, use_reentrant=self.reentrant)
        return hidden


class ManyTypes(nn.Module):
    def __init__(self, *dtypes, sparse=False):
        super().__init__()
        self.usual = mlp()
        self.others = nn.ModuleList(nn.Linear(12, 12, dtype=dtype) for dtype in dtypes)
        self.table = nn.Embedding(50, 12, sparse=sparse)

    def forward(self, inputs):
        outputs = self.usual(inputs) + self.table((100 * inputs[:, 0]).long() % 50)
        for layer in self.others:
            outputs = outputs + layer(inputs.to(layer.weight.dtype)).abs().float()
        return outputs


def tied_frozen_ignored():
    model = nn.Sequential(nn.Linear(12, 12), mlp(), nn.Linear(12, 12))
    model[2].weight = model[0].weight
    model[1][0].requires_grad_(False)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.2.weight"])
    return model


def three_megabytes():
    return nn.Sequential(
        nn.Linear(12, 520), nn.Linear(520, 520), nn.Linear(520, 520), nn.Linear(520, 12)
    )


def channels_last():
    layers = nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 5, 2)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


UNUSED, VIEWS, STATIC = (
    {name: True} for name in ["find_unused_parameters", "gradient_as_bucket_view", "static_graph"]
)
SCENARIOS = {
    "bucket views": (mlp, VIEWS),
    "lazy buckets": (mlp, {"lazy_bucket_allocation": True}),
    "batched copies": (mlp, {"batched_grad_copy": True}),
    "batched copies with unused": (Branches, UNUSED | {"batched_grad_copy": True}),
    "a list of bucket sizes": (mlp, {"bucket_cap_mb": None, "bucket_cap_mb_list": [0.001, 0.004]}),
    "buffers not synchronised": (mlp, {"forward_sync_buffers": False}),
    "static graph": (mlp, STATIC),
    "static graph with unused": (lambda: Branches(fixed=True), STATIC),
    "unused": (Branches, UNUSED),
    "unused with bucket views": (Branches, UNUSED | VIEWS),
    "no_sync": (mlp, VIEWS),
    "no_sync with unused": (Branches, UNUSED),
    "compiled": (three_megabytes, {"bucket_cap_mb": 1}),  # the least that the compiler takes
    "checkpointing": (lambda: Checkpointed(reentrant=False, times=2), {}),
    "reentrant checkpointing": (lambda: Checkpointed(reentrant=True, times=2), STATIC),
    "tied, frozen and ignored": (tied_frozen_ignored, {}),
    "channels last": (channels_last, {}),
    "channels last with bucket views": (channels_last, VIEWS),
    "mixed dtypes": (lambda: ManyTypes(torch.bfloat16, torch.float16), {}),
    "float64, complex and COO": (
        lambda: ManyTypes(torch.float64, torch.complex64, sparse=True),
        {},
    ),
}


def run_scenario(group, name, method):
    make_model, ddp_options = SCENARIOS[name]
    audit = Audit(group, make_model(), method, ddp_options=ddp_options)
    ddp = torch.compile(audit.ddp, backend="aot_eager") if name == "compiled" else audit.ddp

    def backward(model, step, weight=1.0):
        if "no_sync" in name:
            with getattr(model, "no_sync", contextlib.nullcontext)():
                loss_of(model, batch(audit.rank, 50 + step)).backward()
        (weight * loss_of(model, batch(audit.rank, step))).backward()

    for step in range(6):
        if step == 3:
            audit.model.zero_grad()
            backward(ddp, step, math.inf if audit.rank == 1 else 1.0)
            assert not any(
                gradients([p]).isfinite().all() for p in audit.parameters() if p.grad is not None
            )
            assert torch.equal(audit.owed(), audit.trace.residual[-1])
        audit.model.zero_grad(set_to_none=step % 2 == 1)
        audit.step(lambda model, step=step: backward(model, step), ddp)

    audit.state.density = DENSITY / (1 + audit.rank)
    with pytest.raises(RuntimeError, match="disagree on density"):
        backward(ddp, 0)
    return audit.trace, audit.state.stats.dense_parameters


@every_method
@pytest.mark.parametrize("name", SCENARIOS)
def test_promises(pool, name, method):
    traces, dense_parameters = zip(*pool.run(2, run_scenario, name, method), strict=True)
    assert_nothing_lost(traces)
    assert_same_bits(traces)
    if "COO" in name:
        others = (f"others.{i}.{kind}" for i in range(2) for kind in ("weight", "bias"))
        assert dense_parameters[0] == (*others, "table.weight")
    else:
        assert dense_parameters[0] == ()
        assert_kept(traces)
    if method in ("deft", "cltk", "exdyna", "spardl"):
        assert all(s.selected == round(DENSITY * s.entries) for s in traces[0].stats)


def stale_gradient(group, ddp_options):
    """The script never clears `.grad`, and uses the first branch only in the first step."""
    audit = Audit(group, Branches(), "deft", ddp_options=ddp_options)
    first = list(audit.model.branches[0].parameters())
    seen = []
    for step in range(4):
        inputs = batch(audit.rank, step)
        inputs[0, 0] = 0.015 * (step > 0)
        audit.state.density = 1 if step == 2 else DENSITY
        loss_of(audit.ddp, inputs).backward()
        seen.append(
            (gradients(first), torch.cat([audit.state.residual(p).view(-1) for p in first]))
        )
    return seen


@pytest.mark.parametrize("ddp_options", [UNUSED, UNUSED | VIEWS], ids=["copies", "views"])
def test_an_unused_parameters_old_gradient_is_not_counted_again(pool, ddp_options):
    first, *later = pool.run(2, stale_gradient, ddp_options)[0]
    assert all(part.any() for part in first)
    for seen in later:
        assert all(map(torch.equal, seen, first, strict=False))


def alternate_heads(group, dtype, ddp_options):
    """Each head has its own optimizer, so the other's last gradient is never cleared."""
    model = Branches().to(dtype)
    model.head.requires_grad_(False)
    audit = Audit(group, model, "deft", ddp_options=ddp_options, density=1, local_clip=0.01)
    norms = []
    for step in range(6):
        head, inputs = model.branches[step % 2], batch(0, step).to(dtype)
        inputs[0, 0] = 0.015 * (step % 2)
        head.zero_grad()
        (loss_of(audit.ddp, inputs) * (math.inf if step == 2 else 1)).backward()
        norms.append(float(gradients(head.parameters()).norm()))
        torch._foreach_mul_([p.grad for p in head.parameters()], 1e4)
    return norms


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("ddp_options", [UNUSED, UNUSED | VIEWS], ids=["copies", "views"])
def test_an_unused_parameters_old_gradient_neither_overflows_nor_clips(pool, dtype, ddp_options):
    expected = [0.01, 0.01, math.nan, 0.01, 0.01, 0.01]
    norms = pool.run(2, alternate_heads, dtype, ddp_options)[0]
    assert norms == pytest.approx(expected, rel=1e-4, nan_ok=True)


def register_while_accumulating(group):
    ddp = wrap(Branches(), group, **UNUSED)
    inputs = batch(group.rank(), 0)
    with ddp.no_sync():
        inputs[0, 0] = 0
        loss_of(ddp, inputs).backward()
    state = sparsegrad.register(ddp, None)
    inputs[0, 0] = 0.015
    loss_of(ddp, inputs).backward()
    model, residual = ddp.module, weakref.ref(state._averager.residuals)
    del ddp, state
    gc.collect()
    return gradients(model.parameters()), residual() is None


def test_use_is_tracked_from_before_registration_until_the_model_is_unwrapped(pool):
    delivered, freed = zip(*pool.run(2, register_while_accumulating), strict=True)
    assert torch.equal(*delivered)
    assert all(freed)


def buckets_alive_after_steps(group):
    ddp, storages = wrap(mlp(), group, lazy_bucket_allocation=True), []
    optimizer = torch.optim.AdamW(ddp.parameters())

    def watching(state, bucket):
        storages.append(StorageWeakRef(bucket.buffer().untyped_storage()))
        return sparsegrad.hook(state, bucket)

    ddp.register_comm_hook(sparsegrad.HookState(ddp, optimizer), watching)
    for step in range(5):
        optimizer.zero_grad()
        loss_of(ddp, batch(group.rank(), step)).backward()
        optimizer.step()
    return [not storage.expired() for storage in storages]


def test_lazily_allocated_buckets_are_freed(pool):
    for alive in pool.run(2, buckets_alive_after_steps):
        assert len(alive) > 5
        assert not any(alive)


def mostly_unused(group):
    audit = Audit(group, Branches(fixed=True), "deft", ddp_options=UNUSED, density=0.9)
    audit.step(lambda model: loss_of(model, batch(audit.rank, 0)).backward())
    return audit.trace, sum(p.numel() for p in audit.parameters() if p.grad is not None)


def test_k_beyond_what_was_used_selects_all_that_was(pool):
    traces, used = zip(*pool.run(2, mostly_unused), strict=True)
    assert_kept(traces)
    assert traces[0].stats[0].selected == used[0]


def uneven_inputs(group, method, batches, ddp_options):
    model = Branches() if ddp_options == UNUSED else mlp()
    audit = Audit(group, model, method, ddp_options=ddp_options, warmup_steps=1)
    with Join([audit.ddp]):
        for step in range(batches[audit.rank]):
            audit.state.density = 1 if step == 3 else DENSITY / (1 + step)  # unseen by the joined
            audit.model.zero_grad()
            audit.step(lambda model, step=step: loss_of(model, batch(audit.rank, step)).backward())
    audit.model.zero_grad()
    audit.step(lambda model: loss_of(model, batch(audit.rank, 9)).backward())  # all are back
    return audit.trace


@every_method
@pytest.mark.parametrize("ddp_options", [{}, UNUSED], ids=["plain", "unused"])
@pytest.mark.parametrize("batches", [(2, 6, 4, 6), (0, 6, 0, 3)], ids=str)
def test_join(pool, method, batches, ddp_options):
    traces = pool.run(4, uneven_inputs, method, batches, ddp_options)
    balance = sum(sum(one.fed) - one.residual[-1] for one in traces) / 4
    torch.testing.assert_close(balance, sum(traces[1].delivered), atol=1e-7, rtol=1e-5)
    for one in traces:
        steps = [*range(len(one.delivered) - 1), -1]
        assert all(torch.equal(one.delivered[step], traces[1].delivered[step]) for step in steps)
    if method == "deft":
        for step, stats in enumerate(traces[1].stats[:-1]):
            assert stats.dense_steps or stats.selected == round(
                DENSITY / (1 + step) * stats.entries
            )


def joined_from_the_start(group):
    audit = Audit(group, Branches(), "deft", ddp_options=UNUSED)
    audit.ddp.reducer._get_local_used_map().fill_(-1)  # as its uninitialized memory may be
    inputs, have_gradients = batch(audit.rank, 0), []
    with Join([audit.ddp]):
        for step in range(2 if audit.rank else 0):
            inputs[0, 0] = (audit.rank - step + 0.5) / 100  # branches 1 and 2, then 0 and 1
            audit.model.zero_grad()
            loss_of(audit.ddp, inputs).backward()
            have_gradients.append([b[0].weight.grad is not None for b in audit.model.branches])
    return have_gradients


def test_a_joined_rank_has_no_say_in_which_parameters_were_used(pool):
    used = [[False, True, True], [True, True, False]]
    assert pool.run(3, joined_from_the_start) == [[], used, used]


def alone_after_join(group):
    audit = Audit(group, mlp(), "cltk", wire_dtype=torch.float32)
    with Join([audit.ddp]):
        for step in range(3 * audit.rank):
            audit.model.zero_grad()
            audit.step(lambda model, step=step: loss_of(model, batch(1, step)).backward())
    return audit.trace


def test_a_joined_rank_owns_nothing(pool):
    trace = pool.run(2, alone_after_join)[1]
    for delivered, owed in zip(trace.delivered, trace.residual, strict=True):
        assert 2 * delivered[delivered != 0].abs().min() >= owed.abs().max()


def two_models(group, method):
    """One feeds the other, so both hooks run in one backward on one group."""
    first, second = Audit(group, mlp(), method), Audit(group, mlp(), method, density=0.1)
    for step in range(4):
        inputs = batch(first.rank, step)
        fed = [
            audit.own_gradient(lambda _, x=inputs: loss_of(second.twin, first.twin(x)).backward())
            for audit in (first, second)
        ]
        first.model.zero_grad()
        second.model.zero_grad()
        loss_of(second.ddp, first.ddp(inputs)).backward()
        first.record(fed[0])
        second.record(fed[1])
    return first.trace, second.trace


@every_method
def test_two_models_in_one_process(pool, method):
    for traces in zip(*pool.run(2, two_models, method), strict=True):
        assert_kept(traces)


def in_two_subgroups(world, method):
    """Even ranks train one model while odd ranks train another."""
    groups = [torch.distributed.new_group(ranks) for ranks in ([0, 2, 4], [1, 3, 5])]
    group = groups[world.rank() % 2]
    audit = Audit(group, mlp(), method)
    for step in range(3 + world.rank() % 2):
        audit.model.zero_grad()
        audit.step(lambda model, step=step: loss_of(model, batch(world.rank(), step)).backward())
    assert audit.state.full_state_dict()["ranks"] == 3
    torch.distributed.barrier()
    torch.distributed.destroy_process_group(group)
    return audit.trace


@pytest.mark.parametrize("method", ["deft", "spardl"])  # all other tests run in one subgroup
def test_subgroups_side_by_side(pool, method):
    traces = pool.run(6, in_two_subgroups, method)
    assert_kept(traces[0::2])
    assert_kept(traces[1::2])


def only_float64(group):
    audit = Audit(group, mlp().double(), "deft", local_clip=0.1)
    for step in range(3):
        audit.model.zero_grad()
        audit.step(
            lambda model, step=step: loss_of(model, batch(audit.rank, step).double()).backward()
        )
    audit.trace.fed = [0.1 * fed / fed.norm() for fed in audit.trace.fed]
    return audit.trace, str(audit.state.stats)


def test_a_model_with_nothing_for_the_kernels_is_averaged_and_clipped_densely(pool):
    traces, printed = zip(*pool.run(2, only_float64), strict=True)
    assert_nothing_lost(traces)
    assert not traces[0].residual[-1].any()
    assert "always averaged densely: 0.weight, 0.bias" in printed[0]


def refusals(group):
    ddp = wrap(mlp(), group, find_unused_parameters=True, skip_all_reduce_unused_params=True)
    with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
        sparsegrad.register(ddp, None)

    model = mlp()
    model[0].requires_grad_(False)
    ddp = wrap(model, group)
    model[0].requires_grad_(True)
    sparsegrad.register(ddp, None)
    with pytest.raises(RuntimeError, match="not those that DDP was built with"):
        loss_of(ddp, batch(0, 0)).backward()

    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        ddp = wrap(mlp(), group)
    with pytest.raises(ValueError, match="python_reducer") as refusal:
        sparsegrad.register(ddp, None)
    return str(refusal.value)


def test_modes_that_cannot_work_are_refused_by_name(pool):
    assert all("cannot work with" in message for message in pool.run(2, refusals))
    pool.close()  # that mode leaves the compiler's settings changed
