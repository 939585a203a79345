"""Ranks that disagree, die or dawdle."""

import datetime
import os
import random
import signal
import time
from unittest import mock

import pytest
import torch

from sparsegrad import ExDyna, SparDL
from sparsegrad.comm import gloo
from support import processes
from support.audit import every_method
from support.promises import SHAPES, layered, trace
from support.ranks import ProcessRank, make_rank


def disagree(link, usual, odd):
    rank_number = link.rank() if callable(link.rank) else link.rank
    rank = make_rank(link, SHAPES, **(odd if rank_number == 1 else usual))
    with pytest.raises(RuntimeError, match="the ranks disagree") as raised:
        rank.step(layered(SHAPES, rank.rank, 0))
    assert not rank.residual().any()
    return str(raised.value)


@pytest.mark.parametrize("ranks", [4, 18])
@pytest.mark.parametrize(
    ("usual", "odd", "named"),
    [
        ({}, {"density": 0.02}, "density: rank 0 has 0.01; rank 1 has 0.02"),
        ({}, {"method": "topk"}, "rank 1 has method=TopK()"),
        ({"method": "spardl"}, {"method": SparDL(2)}, "rank 1 has method=SparDL(teams=2"),
        ({"method": "exdyna"}, {"method": ExDyna(64)}, "rank 1 has method=ExDyna(blocks=64)"),
        ({}, {"warmup_steps": 5}, "warmup_steps=5"),
        ({}, {"local_clip": 1}, "local_clip=1.0"),
        ({}, {"wire_dtype": torch.float32}, "wire_dtype=torch.float32"),
    ],
)
def test_ranks_that_disagree_all_raise_before_any_gradient_moves(world, ranks, usual, odd, named):
    assert all(named in message for message in world(ranks, disagree, usual, odd))


def resume_on_one_rank_only(group):
    rank = ProcessRank(group, SHAPES)
    if group.rank() == 0:
        rank.state.load_state_dict({**rank.state.state_dict(), "steps": 9})
    with pytest.raises(RuntimeError) as raised:
        rank.step(layered(SHAPES, rank.rank, 0))
    return str(raised.value)


def test_a_state_loaded_on_one_rank_only(pool):
    for message in pool.run(2, resume_on_one_rank_only):
        assert "steps taken: rank 0 has 9; rank 1 has 0" in message


def die_in_a_round(group, method, how, rounds):
    """Rank 1 dies just before its exchange number `rounds` of the second step."""
    rank = ProcessRank(group, SHAPES, method=method)
    rank.step(layered(SHAPES, rank.rank, 0))
    exchange = rank.state._averager.exchange
    count = exchange._count

    def count_then_die(*args):
        count(*args)
        if exchange.rounds == rounds:
            os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else 1 / 0

    if rank.rank == 1:
        exchange._count = count_then_die
    for step in range(1, 3):
        rank.step(layered(SHAPES, rank.rank, step))


@pytest.mark.parametrize(
    ("method", "how", "rounds"),
    [
        ("deft", "killed", 2),
        ("deft", "raises", 4),
        ("exdyna", "raises", 1),
        ("spardl", "killed", 1),
        ("spardl", "raises", 3),
        ("topk", "killed", 3),
        ("cltk", "raises", 2),
        ("threshold", "killed", 1),
    ],
)
def test_the_others_raise_when_a_rank_dies(method, how, rounds):
    first, dead, last = processes.run_to_exit(3, die_in_a_round, method, how, rounds)
    assert dead == (-signal.SIGKILL if how == "killed" else "ZeroDivisionError")
    assert first == last == "RuntimeError"


def outwait(group):
    ProcessRank(group, SHAPES)  # a first DDP is slow to build, which must not count as silence
    torch.distributed.barrier(group)
    brief = torch.distributed.new_group(timeout=datetime.timedelta(seconds=2))
    rank = ProcessRank(brief, SHAPES)
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            rank.step(layered(SHAPES, 0, 0))
    torch.distributed.barrier(group)
    return rank.state.stats.total.steps


def test_a_silent_peer_costs_the_groups_timeout_and_no_more():
    pool = processes.Pool(2)
    try:
        assert pool.run(2, outwait) == [0, 0]
    finally:
        pool.close()


def with_a_message_of_the_scripts_own(group):
    rank, letter = ProcessRank(group, SHAPES), torch.tensor([7.0 * group.rank()])
    if rank.rank == 0:
        pending = torch.distributed.irecv(letter, group=group, group_src=1)
    rank.step(layered(SHAPES, rank.rank, 0))
    if rank.rank == 1:
        pending = torch.distributed.isend(letter, group=group, group_dst=0)
    pending.wait()
    return float(letter), {os.sched_getscheduler(thread) for thread in gloo.socket_threads()}


def test_a_step_leaves_the_scripts_own_messages_and_gloos_threads_as_they_were(pool):
    for letter, policies in pool.run(2, with_a_message_of_the_scripts_own):
        assert letter == 7
        assert policies == {os.SCHED_OTHER}


def one_transfer_at_a_time(group, method):
    def blocking(operations):
        for one in operations:
            peer = {
                "group_dst" if one.op is torch.distributed.isend else "group_src": one.group_peer
            }
            one.op(one.tensor, group=one.group, tag=one.tag, **peer).wait()
        return []

    rank = ProcessRank(group, SHAPES, method=method)
    rank.state._averager.exchange._is_gloo = False
    with mock.patch("torch.distributed.batch_isend_irecv", blocking):
        return rank.step(layered(SHAPES, rank.rank, 0))


@pytest.mark.parametrize("method", ["deft", "spardl"])
def test_rounds_end_even_if_a_backend_runs_a_batch_one_by_one(pool, method):
    expected = pool.run(5, trace, method=method, steps=1)[0].delivered[0]
    assert all(torch.equal(one, expected) for one in pool.run(5, one_transfer_at_a_time, method))


def dawdling(link, **options):
    rank, pauses = make_rank(link, SHAPES, **options), random.Random(os.getpid())
    exchange = rank.state._averager.exchange
    count = exchange._count
    exchange._count = lambda *args: (count(*args), time.sleep(pauses.choice([0, 0, 0.002, 0.01])))
    return [rank.step(layered(SHAPES, rank.rank, step)) for step in range(5)]


@every_method
def test_random_delays_change_nothing(pool, method):
    expected = pool.run(4, trace, method=method)[0].delivered
    for delivered in pool.run(4, dawdling, method=method):
        assert all(map(torch.equal, delivered, expected, strict=False))
