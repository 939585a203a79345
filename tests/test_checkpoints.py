"""Saving and resuming the hook's state."""

import copy
import io
import math
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import sparsegrad
from sparsegrad.core.checkpoint import FORMAT
from sparsegrad.ops.shares import masks
from support import processes
from support.audit import METHODS, batch, every_method, gradients, loss_of, mlp, vector
from support.ranks import wrap

STATES = Path(__file__).parent / "states"


def to_bytes(anything):
    file = io.BytesIO()
    torch.save(anything, file)
    return file.getvalue()


def from_bytes(saved):
    return torch.load(io.BytesIO(saved), weights_only=True)


class Run:
    def __init__(self, group, method="auto", model=None, bucket_cap_mb=0.002, **options):
        torch.manual_seed(0)
        self.rank, self.model = group.rank(), model or mlp()
        self.ddp = wrap(self.model, group, bucket_cap_mb)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.hook = sparsegrad.register(
            self.ddp, self.optimizer, method=method, density=0.05, **options
        )
        self._parts = {"model": self.model, "optimizer": self.optimizer, "hook": self.hook}

    def train(self, steps):
        for step in steps:
            self.optimizer.zero_grad()
            loss_of(self.ddp, batch(self.rank, step)).backward()
            self.optimizer.step()
        return vector(self.model.parameters())

    def owed(self):
        return vector(map(self.hook.residual, self.model.parameters()))

    def save(self):
        return to_bytes({name: part.state_dict() for name, part in self._parts.items()})

    def load(self, saved):
        for name, part in self._parts.items():
            part.load_state_dict(from_bytes(saved)[name])
        return self


def save_on_the_way(group, method, stop):
    run = Run(group, method, warmup_steps=2)
    run.train(range(stop))
    run.hook.density = 0.08
    return run.save(), run.train(range(stop, 12))


def resume(group, method, stop, saved):
    run = Run(group, method, bucket_cap_mb=25, warmup_steps=2).load(saved[group.rank()])
    return run.train(range(stop, 12))


@pytest.fixture(scope="module")
def new_processes():
    pool = processes.Pool(4)
    yield pool
    pool.close()


@every_method
@pytest.mark.parametrize("stop", [2, 7], ids=["as warm-up ends", "later"])
def test_resuming_in_new_processes_with_other_buckets_is_exact(pool, new_processes, method, stop):
    saved, expected = zip(*pool.run(4, save_on_the_way, method, stop), strict=True)
    for weights in new_processes.run(4, resume, method, stop, saved):
        assert torch.equal(weights, expected[0])


def through_distributed_checkpoint(group, folder):
    first, second = Run(group, "exdyna"), Run(group, "exdyna")
    first.train(range(4))
    dcp.save({"hook": first.hook}, checkpoint_id=folder, process_group=group)
    dcp.load({"hook": second.hook}, checkpoint_id=folder, process_group=group)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    return torch.equal(first.train(range(4, 8)), second.train(range(4, 8)))


def test_torch_distributed_checkpoint_keeps_the_ranks_apart(pool, tmp_path):
    assert all(pool.run(6, through_distributed_checkpoint, tmp_path))


def save_full(group, method):
    run = Run(group, method)
    run.train(range(4))
    return to_bytes(run.hook.full_state_dict()), run.owed()


def pay_out(group, method, saved):
    """All that is delivered after loading, when nothing more is fed."""
    run, total = Run(group, method), 0
    run.hook.load_state_dict(from_bytes(saved))
    for run.hook.density in (0.05, 0.05, 1):
        run.optimizer.zero_grad()
        (0 * loss_of(run.ddp, batch(0, 0))).backward()
        total = total + gradients(run.model.parameters())
    return total


@every_method
@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 6)])
def test_a_full_state_keeps_what_is_owed_at_another_world_size(pool, method, before, after):
    saved, owed = zip(*pool.run(before, save_full, method), strict=True)
    assert len(set(saved)) == 1
    paid = pool.run(after, pay_out, method, saved[0])[0]
    torch.testing.assert_close(paid, sum(owed) / before, atol=1e-7, rtol=1e-5)


def load_rank_zeros(group, method, saved):
    run = Run(group, method, warmup_steps=2).load(saved)
    owed, before = run.owed(), loss_of(run.model, batch(0, 0)).item()
    weights = run.train(range(3, 25))
    return owed, weights, loss_of(run.model, batch(0, 0)).item() / before


@pytest.mark.parametrize(
    ("saved_with", "method", "ranks"),
    [
        *((m, m, 4) for m in METHODS.values()),
        ("sumtopk", "deft", 3),
        ("deft", "sumtopk", 3),
        ("exdyna", "exdyna", 3),
        ("exdyna", sparsegrad.ExDyna(8), 4),
    ],
    ids=str,
)
def test_saving_on_rank_zero_and_loading_everywhere_trains_on(pool, saved_with, method, ranks):
    saved, _ = pool.run(4, save_on_the_way, saved_with, 3)[0]
    owed, weights, progress = zip(*pool.run(ranks, load_rank_zeros, method, saved), strict=True)
    assert owed[0].any()
    sums = masks(0, 4)[0].has(torch.arange(len(owed[0]))) & (saved_with == "sumtopk")
    assert torch.equal(owed[0].where(~sums | (ranks != 4), 0), owed[-1])
    assert torch.equal(weights[0], weights[-1])
    assert progress[0] < 0.5


def owed_after_loading(group, saved):
    return Run(group).load(saved).owed()


@pytest.mark.parametrize("ranks", [1, 3, 4, 6])
def test_rank_zeros_sums_count_once_at_any_world_size(pool, ranks):
    saved, _ = pool.run(4, save_on_the_way, "auto", 5)[0]
    residual = vector(from_bytes(saved)["hook"]["rank0"]["residual"].values())
    expected = residual.where(masks(0, 4)[1].has(torch.arange(len(residual))), residual / 4)
    torch.testing.assert_close(sum(pool.run(ranks, owed_after_loading, saved)) / ranks, expected)


class Variant(sparsegrad.SumTopK):
    pass


def test_a_subclass_of_sumtopk_counts_rank_zeros_sums_once_too(pool):
    saved, _ = pool.run(2, save_on_the_way, Variant(), 3)[0]
    (first, *_), (second, *_) = pool.run(2, load_rank_zeros, Variant(), saved)
    sums = masks(0, 2)[0].has(torch.arange(len(first)))
    assert first[sums].any()
    assert torch.equal(second, first.where(~sums, 0))


def full_state_on_rank_zero_alone(group):
    run = Run(group)
    run.train(range(2))
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="must be called on every rank"):
            run.hook.full_state_dict(timeout=0.2)
    run.train(range(2, 4))
    return run.hook.full_state_dict()["steps"]


def test_a_full_state_on_rank_zero_alone_raises_and_harms_nothing(pool):
    assert pool.run(3, full_state_on_rank_zero_alone) == [4, 4, 4]


def full_state_with_a_late_rank(group):
    run = Run(group)
    run.train(range(3))
    torch.distributed.barrier(group)
    time.sleep(2 * group.rank())
    with pytest.raises(RuntimeError, match="pass a longer timeout"):
        run.hook.full_state_dict(timeout=0.05)
    return run.hook.full_state_dict()["steps"]


def test_a_rank_that_comes_too_late_raises_too_and_all_can_try_again(pool):
    assert pool.run(2, full_state_with_a_late_rank) == [3, 3]


@pytest.mark.parametrize("method", ["exdyna", METHODS["b-sag"]], ids=str)
def test_ranks_that_have_swapped_their_states_train_on_together(pool, method):
    first, second, *rest = (saved for saved, _ in pool.run(4, save_on_the_way, method, 11))
    weights = pool.run(4, resume, method, 0, [second, first, *rest])
    assert all(torch.equal(one, weights[0]) for one in weights)


def load_in_chunks_under_inference_mode(group):
    first, second = Run(group), Run(group)
    first.train(range(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparsegrad.core.checkpoint, "CHUNK", 100)
        saved = from_bytes(first.save())
    second.model.load_state_dict(saved["model"])
    second.optimizer.load_state_dict(saved["optimizer"])
    with torch.inference_mode():
        second.hook.load_state_dict(saved["hook"])
    return torch.equal(first.train(range(3, 6)), second.train(range(3, 6)))


def test_a_state_in_many_chunks_loads_even_under_inference_mode(pool):
    assert pool.run(1, load_in_chunks_under_inference_mode) == [True]


def reset(group):
    run = Run(group, "exdyna")
    fresh = to_bytes(run.hook.state_dict())
    run.train(range(3))
    run.hook.reset()
    return to_bytes(run.hook.state_dict()) == fresh


def test_reset_gives_a_fresh_state(pool):
    assert all(pool.run(2, reset))


def change_layout(group):
    def convolution(memory_format):
        layers = nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 4, 2)
        return Run(group, model=nn.Sequential(*layers).to(memory_format=memory_format))

    first, second = convolution(torch.channels_last), convolution(torch.contiguous_format)
    first.train(range(2))
    second.hook.load_state_dict(from_bytes(to_bytes(first.hook)))  # the object pickles as its state
    return first.owed(), second.owed()


def test_a_state_does_not_depend_on_memory_format(pool):
    assert torch.equal(*pool.run(1, change_layout)[0])


DAMAGE = [
    (lambda s, own: s.pop("format"), "not a sparsegrad state"),
    (lambda s, own: s.update(format=FORMAT + 1), "later release"),
    (lambda s, own: s.pop("steps"), "damaged.*no 'steps'"),
    (lambda s, own: s.update(steps=-1), "damaged.*steps"),
    (lambda s, own: s.update(density=7), "damaged.*density"),
    (lambda s, own: s.pop("rank0"), "damaged.*one residual"),
    (lambda s, own: own.update(memory=[own["memory"][0][:-30]]), "damaged.*checksum"),
    (lambda s, own: own["residual"]["4.bias"].fill_(math.nan), "damaged.*4.bias has inf or NaN"),
    (lambda s, own: own["residual"].update({"4.bias": [0.0] * 12}), "4.bias is not a float32"),
    (lambda s, own: own["residual"].update({"4.bias": torch.ones(1)}), r"4.bias is \(1,\) there"),
    (lambda s, own: own["residual"].pop("4.bias"), "another model's: 4.bias is absent there"),
    (lambda s, own: own["residual"].update(x=torch.ones(1)), "another model's: x is"),
]


def load_damaged(group):
    run = Run(group, "exdyna")
    run.train(range(2))
    old = run.hook.state_dict()
    run.train(range(2, 4))
    before = to_bytes(run.hook.state_dict())
    for damage, message in DAMAGE:
        state = copy.deepcopy(old)
        damage(state, state["rank0"])
        with pytest.raises(ValueError, match=message):
            run.hook.load_state_dict(state)
    return to_bytes(run.hook.state_dict()) == before


def test_a_state_that_does_not_fit_raises_and_changes_nothing(pool):
    assert pool.run(1, load_damaged) == [True]


SAVED_BIAS = {
    (1, "rank"): [-0.48467, -0.12072, 0.06143, 0.18376],
    (1, "full"): [-0.27624, 0.0834, 0.12157, 0.06783],
    (2, "rank"): [-0.48467, -0.13588, 0.0714, 0.20492],
    (2, "full"): [-0.27624, 0.08283, 0.12392, 0.08551],
}


def open_released(group, path, folder):
    """The state as the hook saves it again. With a folder, it comes by distributed checkpoint."""
    run = Run(group, "exdyna", model=nn.Linear(12, 4))
    saved = torch.load(path, weights_only=True)
    if folder:
        saved[f"rank{group.rank()}"] = saved.pop("rank0")
        dcp.save({"hook": saved}, checkpoint_id=folder, process_group=group)
        dcp.load({"hook": run.hook}, checkpoint_id=folder, process_group=group)
    else:
        run.hook.load_state_dict(saved)
    reopened = run.hook.state_dict()
    run.train(range(2))
    return reopened


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize(("kind", "distributed"), [("rank", 0), ("rank", 1), ("full", 0)])
def test_states_of_every_released_format_open_whole(pool, tmp_path, version, kind, distributed):
    path = STATES / f"format{version}-{kind}.pt"
    state = pool.run(2, open_released, path, distributed and tmp_path)[0]
    assert (state["steps"], state["density"]) == (3, 0.1)
    bias = SAVED_BIAS[version, kind]
    assert state["rank0"]["residual"]["bias"].tolist() == pytest.approx(bias, abs=1e-4)
    memory = from_bytes(b"".join(state["rank0"]["memory"]))
    assert set(memory["method"]) == ({"loads", "threshold_ratio"} if kind == "rank" else set())
    waits = memory["waits"] and memory["waits"]["bias"].tolist()
    assert waits == {1: {}, 2: [3, 3, 3, 1]}[version]


def open_under_the_default(group, path):
    run = Run(group, model=nn.Linear(12, 4))
    run.hook.load_state_dict(torch.load(path, weights_only=True))
    owed = run.owed()
    return owed, run.train(range(2))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize(("kind", "key"), [("rank", "rank0"), ("full", "all")])
def test_they_open_whole_under_the_default_method_too(pool, version, kind, key):
    path = STATES / f"format{version}-{kind}.pt"
    saved = vector(torch.load(path, weights_only=True)[key]["residual"].values())
    owed, weights = zip(*pool.run(3, open_under_the_default, path), strict=True)
    assert all(torch.equal(one, saved) for one in owed)
    assert all(torch.equal(one, weights[0]) for one in weights)
