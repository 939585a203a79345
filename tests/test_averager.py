"""`Averager`, with no DDP."""

import io
import math
import weakref

import pytest
import torch

from sparsegrad import Averager, SparDL, Threshold
from support.promises import SHAPES, Trace, assert_kept, assert_same_bits, entries, layered, trace
from support.ranks import AveragerRank

DENSITY = 0.02
K = round(DENSITY * entries(SHAPES))
EXACT = ["deft", "exdyna", "cltk"]
AT_MOST = ["auto", "spardl", SparDL(3)]
every_method = pytest.mark.parametrize(
    "method", [*EXACT, *AT_MOST, "topk", Threshold(2.5)], ids=str
)


def across_a_save(group, method, save):
    """Six steps. After the third come a NaN on one rank, and then a new Averager."""
    rank, result = AveragerRank(group, SHAPES, method=method, density=DENSITY), Trace()
    for step in range(6):
        if step == 3:
            bad = layered(SHAPES, rank.rank, 99)
            bad[7] = math.nan if rank.rank == 1 else 0
            assert rank.step(bad).isnan().all()
            assert torch.equal(rank.residual(), result.residual[-1])
            file = io.BytesIO()
            torch.save(getattr(rank.state, save)(), file)
            rank = AveragerRank(group, SHAPES, method=method, density=0.5)
            rank.state.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        result.record(rank, layered(SHAPES, rank.rank, step))
    return result


@every_method
@pytest.mark.parametrize("save", ["state_dict", "full_state_dict"])
def test_the_promises_hold_across_a_save(pool, method, save):
    traces, again = (pool.run(3, across_a_save, method, save) for _ in range(2))
    assert_kept(traces)
    assert_same_bits([traces[0], again[0]])
    selected = {stats.selected for stats in traces[0].stats}
    assert method not in EXACT or selected == {K}
    assert method not in AT_MOST or 0 < min(selected) <= max(selected) <= K
    if save == "state_dict":
        under_ddp = pool.run(3, trace, steps=6, method=method, density=DENSITY)[0]
        assert all(map(torch.equal, traces[0].delivered, under_ddp.delivered, strict=True))


def described():
    return {"a": torch.ones(20, 30), "b": torch.ones(600)}


WRONG = {
    "too few": (lambda a, b: [a], ValueError, "takes 2 tensors, got 1"),
    "too many": (lambda a, b: [a, b, b.clone()], ValueError, "takes 2 tensors, got 3"),
    "shape": (lambda a, b: [a.T, b], ValueError, r"a must have the shape \(20, 30\)"),
    "dtype": (lambda a, b: [a, b.half()], TypeError, "b must be torch.float32, got torch.float16"),
    "device": (lambda a, b: [a, b.to("meta")], ValueError, "b must be on cpu"),
    "None": (lambda a, b: [a, None], TypeError, "b must be a tensor, got NoneType"),
    "sparse": (lambda a, b: [a, b.to_sparse()], TypeError, "b must be a dense tensor"),
    "a mapping": (lambda a, b: {"a": a, "b": b}, TypeError, "a sequence of tensors, got dict"),
    "shared": (lambda a, b: [a, a.view(-1)], ValueError, "a and b share memory"),
    "expanded": (lambda a, b: [a, b[:1].expand(600)], ValueError, "entries of b share memory"),
}


def with_one_rank_wrong(group, name):
    spoil, error, message = WRONG[name]
    averager, tensors = Averager(described(), group=group), list(described().values())
    averager.average(described().values())
    before = averager.residual("a")
    if group.rank() != 1:
        spoil, error, message = (lambda *both: both), RuntimeError, "rank 1 was given the wrong"
    with pytest.raises(error, match=message):
        averager.average(spoil(*tensors))
    assert all((tensor == 1).all() for tensor in tensors)
    assert torch.equal(averager.residual("a"), before)
    averager.average(tensors)
    return averager.stats.total.steps


@pytest.mark.parametrize("name", WRONG)
def test_wrong_tensors_on_one_rank_raise_on_all_and_change_nothing(pool, name):
    assert pool.run(3, with_one_rank_wrong, name) == [2] * 3


def with_another_mapping(group):
    tensors = described() | ({"c": torch.ones(3)} if group.rank() == 2 else {})
    with pytest.raises(RuntimeError) as raised:
        Averager(tensors, group=group).average(tensors.values())
    return str(raised.value)


def test_ranks_with_different_mappings_all_raise(pool):
    for message in pool.run(3, with_another_mapping):
        assert "disagree on the tensors: rank 0 has no more; rank 2 has 'c'" in message


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ([torch.ones(2)], {}, TypeError, "must be a mapping"),
        ({}, {}, ValueError, "on one device, found none"),
        ({"count": torch.tensor(3)}, {}, TypeError, "count, because it is torch.int64"),
        (described(), {"always_dense": ["c"]}, ValueError, "'c', which names none"),
        (described(), {"always_dense": "a"}, TypeError, "a list of names"),
        (described(), {}, RuntimeError, "init_process_group"),
    ],
)
def test_wrong_arguments(tensors, options, error, message):
    with pytest.raises(error, match=message):
        Averager(tensors, **options)


FORMS = {
    "as described": lambda t: t,
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "with gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "a parameter": torch.nn.Parameter,
    "from inference mode": torch.inference_mode()(torch.clone),
}


def in_a_form(group, form):
    torch.manual_seed(group.rank())
    averager = Averager({"w": torch.empty(8, 6, 5, 4)}, group=group, density=0.1)
    for _ in range(3):
        tensor = FORMS[form if group.rank() else "as described"](torch.randn(8, 6, 5, 4))
        averager.average([tensor])
    result, given = tensor.detach().clone(), weakref.ref(tensor.untyped_storage())
    del tensor
    assert given() is None
    return result


@pytest.mark.parametrize("form", FORMS)
def test_tensors_may_come_in_any_form_and_are_not_kept(pool, form):
    expected = pool.run(2, in_a_form, "as described")[0]
    assert 0 < expected.count_nonzero() <= 96
    assert all(torch.equal(result, expected) for result in pool.run(2, in_a_form, form))


def of_many_kinds(group, density):
    dtypes = torch.float32, torch.float32, torch.float64, torch.complex64, torch.bfloat16
    tensors = {str(i): torch.full([400], 2.0 * group.rank(), dtype=d) for i, d in enumerate(dtypes)}
    tensors["large"] = torch.full([300_000], 2.0 * group.rank())
    averager = Averager(tensors, group=group, density=density, always_dense=["1"])
    averager.average(tensors.values())
    assert averager.stats.dense_parameters == ("1", "2", "3")
    assert not averager.residual("2").any()
    return [name for name, tensor in tensors.items() if (tensor == 1).all()]


def test_what_is_dense_is_averaged_in_full(pool):
    assert pool.run(2, of_many_kinds, 0.01) == [["1", "2", "3"]] * 2
    assert pool.run(2, of_many_kinds, 1) == [["0", "1", "2", "3", "4", "large"]] * 2


def after_use_by_autograd(group):
    weight = torch.ones(500, requires_grad=True)
    loss = weight.square().sum()
    Averager({"weight": weight}, group=group).average([weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_sees_the_change(pool):
    pool.run(1, after_use_by_autograd)


def profiled(group):
    rank = AveragerRank(group, SHAPES)
    with torch.profiler.profile() as profile:
        rank.step(layered(SHAPES, rank.rank, 0))
    return {event.name for event in profile.events() if event.name.startswith("sparsegrad::")}


def test_the_stages_are_labelled_for_the_profiler(pool):
    stages = "measure", "agree", "reduce", "select", "exchange", "deliver"
    assert pool.run(2, profiled)[0] == {f"sparsegrad::{stage}" for stage in stages}
