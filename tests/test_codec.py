"""The wire format of positions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegrad.comm.pairs import PairFormat
from sparsegrad.ops import cpu, plan, pytorch
from sparsegrad.ops.interface import Segment, Sparse, as_table
from support.cuda import PLACES, kernels_on

RANKS = 3
beside_the_cpu = pytest.mark.parametrize("other", ["pytorch", *PLACES])


def backend(name):
    return {"cpu": cpu, "pytorch": pytorch}.get(name) or kernels_on(name)


@st.composite
def choices(draw):
    """A segment, and the positions chosen in it."""
    start = draw(st.integers(0, 2**40))
    length = draw(st.integers(1, 40) | st.integers(1, 3000) | st.integers(1, 2**47))
    offsets = draw(st.sets(st.integers(0, length - 1), max_size=80))
    owner = draw(st.integers(0, RANKS - 1))
    return Segment(start, length, len(offsets), owner), [start + o for o in sorted(offsets)]


def encode_all(ops, chosen):
    table = as_table([segment for segment, _ in chosen])
    messages = []
    for rank, size in enumerate(plan.coded_sizes(table, RANKS)):
        own = [p for segment, positions in chosen if segment.owner == rank for p in positions]
        messages.append(ops.encode(table, rank, torch.tensor(own, dtype=torch.int64), size))
    return table, torch.cat(messages)


@beside_the_cpu
@given(st.lists(choices(), max_size=5))
def test_back_ends_write_the_same_bytes_and_read_them_back(other, chosen):
    table, messages = encode_all(cpu, chosen)
    assert torch.equal(messages, encode_all(backend(other), chosen)[1])
    for ops in (cpu, backend(other)):
        assert ops.decode(table, RANKS, messages).tolist() == [p for _, ps in chosen for p in ps]


def decode_or_none(ops, table, messages):
    try:
        return ops.decode(table, RANKS, messages).tolist()
    except ValueError as error:
        if "damaged" not in str(error):
            raise
        return None


@beside_the_cpu
@given(choices(), st.data())
def test_flipped_bits_raise_or_give_positions_in_range(other, choice, data):
    segment, _ = choice
    table, messages = encode_all(cpu, [choice])
    if len(messages):
        for bit in data.draw(st.lists(st.integers(0, 8 * len(messages) - 1), max_size=3)):
            messages[bit // 8] ^= 1 << bit % 8
    positions = decode_or_none(cpu, table, messages)
    assert positions == decode_or_none(backend(other), table, messages)
    if positions is not None:
        assert len(positions) == segment.quota
        assert positions == sorted(set(positions))
        assert all(0 <= position - segment.start < segment.length for position in positions)


@pytest.mark.parametrize("name", ["cpu", "pytorch", *PLACES])
@pytest.mark.parametrize(
    "damage",
    [lambda m: m[:-1], lambda m: torch.cat([m, m[:1]]), torch.zeros_like, lambda m: m | 255],
    ids=["short", "long", "zeros", "ones"],
)
def test_a_damaged_message_raises(name, damage):
    ops = backend(name)
    table, messages = encode_all(ops, [(Segment(0, 1000, 4, 0), [3, 4, 500, 999])])
    with pytest.raises(ValueError, match="damaged message"):
        ops.decode(table, RANKS, damage(messages))


@pytest.mark.parametrize(
    ("positions", "message"),
    [([1], "fewer"), ([1, 2, 3], "more"), ([2, 1], "ascend"), ([1, 100], "out of range")],
)
def test_the_encoder_refuses_positions_that_do_not_fit(positions, message):
    with pytest.raises(ValueError, match=message):
        encode_all(cpu, [(Segment(0, 100, 2, 0), positions)])


@pytest.mark.parametrize("density", [0.5, 0.1, 0.03, 0.01, 0.003, 0.001])
def test_a_position_costs_within_0_6_bit_of_the_entropy(density):
    n = 10**7
    k = round(density * n)
    least = (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)) / math.log(2)
    [size] = plan.coded_sizes(as_table([Segment(0, n, k, 0)]), 1)
    assert 8 * size <= least + 0.6 * k


def test_a_whole_segment_costs_nothing():
    assert plan.coded_sizes(as_table([Segment(7, 100, 100, 0)]), 1) == [0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_pairs_survive_the_wire_and_a_short_message_raises(dtype):
    pairs = Sparse(torch.tensor([2, 50, 51]), torch.tensor([1.5, -2, 0.25], dtype=dtype))
    layout = PairFormat(cpu, dtype, [[Segment(0, 40, 1, 0), Segment(40, 300, 2, 0)]])
    message = layout.pack(pairs)
    assert all(map(torch.equal, layout.unpack([message]), pairs, strict=False))
    with pytest.raises(ValueError, match="damaged message"):
        layout.unpack([message[:3]])
