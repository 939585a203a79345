"""The parts of the default method: shares, quotas, selection within a share, and parcels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegrad.comm.parcels import ParcelFormat
from sparsegrad.ops import plan
from sparsegrad.ops.interface import QUOTA, Sparse
from sparsegrad.ops.shares import Shares, masks

layer_sizes = st.lists(st.sampled_from([0, 1, 2, 7, 33, 500, 20_000]), min_size=1, max_size=6)
ENTRIES = 35_040


def share_of(rank, ranks, entries):
    return masks(rank, ranks)[0].has(torch.arange(entries)).nonzero().view(-1)


def dense(sparse, entries):
    return torch.zeros(entries).index_add_(0, *sparse)


@given(layer_sizes, st.integers(1, 20))
def test_every_entry_has_one_owner_and_every_owner_a_fair_share_of_each_layer(sizes, ranks):
    owned = [share_of(rank, ranks, sum(sizes)) for rank in range(ranks)]
    assert torch.equal(torch.cat(owned).sort().values, torch.arange(sum(sizes)))
    for rank, positions in enumerate(owned):
        shares = Shares(torch.tensor(sizes), rank, ranks)
        assert torch.equal(torch.searchsorted(positions, shares.edges).diff(), shares.own.sizes)
        assert (shares.own.sizes - torch.tensor(sizes) / ranks).abs().max() < 2


@pytest.mark.parametrize("width", [8, 24, 64, 768, 4096])
def test_a_column_of_a_matrix_is_shared_among_the_owners(width):
    column = torch.arange(800) * width
    assert all(75 <= masks(rank, 8)[0].has(column).sum() <= 125 for rank in range(8))


def quotas(weights, rooms, total, seed):
    rooms, weights = torch.tensor(rooms), torch.tensor(weights, dtype=torch.float64)
    return plan.apportion(Shares(rooms, 0, 1).edges, weights, rooms, total, seed)[:, QUOTA]


@given(layer_sizes, st.integers(0, 50_000), st.data())
def test_quotas_fill_the_total_within_their_rooms(rooms, total, data):
    weights = [data.draw(st.sampled_from([0, 1e-60, 1, 3, 1e60])) for _ in rooms]
    found = quotas(weights, rooms, total, data.draw(st.integers(0, 2**40)))
    assert found.sum() == min(total, sum(rooms))
    assert ((found >= 0) & (found <= torch.tensor(rooms))).all()


def test_quotas_below_one_are_met_on_average():
    weights = [0.1, 0.2, 0.7, 2.0]
    mean = sum(quotas(weights, [100] * 4, 3, seed) for seed in range(2000)) / 2000
    assert mean.tolist() == pytest.approx(weights, abs=0.02)


@given(st.integers(1, 30_000), st.integers(1, 9), st.sampled_from([2, 3, 4, 8, 16, 32]), st.data())
def test_what_is_packed_arrives_and_the_rest_stays(entries, ranks, bits, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    owners = range(ranks)
    capacity = data.draw(st.integers(1, -(-entries // ranks)))
    parcels = ParcelFormat(entries, capacity, bits, ranks)
    positions = (torch.rand(entries) < data.draw(st.floats(0, 1))).nonzero().view(-1)
    given_values = torch.randn(len(positions)) * data.draw(st.sampled_from([1e-30, 1, 1e30]))
    unsent = Sparse(positions, given_values.clone())
    arrived = parcels.unpack(parcels.pack(unsent, owners), owners)

    counts = [int(masks(owner, ranks)[0].has(positions).sum()) for owner in owners]
    assert len(arrived.positions) == sum(min(capacity, n) for n in counts)
    assert torch.equal(unsent.values, given_values - dense(arrived, entries)[positions])
    assert torch.isin(arrived.positions, positions).all()
    assert (unsent.values.abs() <= given_values.abs()).all()


def left_over(values, bits):
    unsent = Sparse(torch.arange(len(values)), values.clone())
    ParcelFormat(len(values), len(values), bits, 1).pack(unsent, [0])
    return unsent.values


@pytest.mark.parametrize(("bits", "most"), [(3, 0.25), (4, 0.12), (16, 0.003), (32, 0)])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_heavy_tails_are_sent_to_a_small_relative_error(bits, most, scale):
    torch.manual_seed(0)
    values = scale * torch.randn(5000).sign() * torch.rand(5000) ** -0.5
    assert (left_over(values, bits) / values).square().mean().sqrt() <= most


def test_a_tiny_value_does_not_spoil_the_others():
    values = torch.tensor([1e-12, *torch.linspace(-3, 3, 30)])
    assert left_over(values, 4).norm() < 0.2 * values.norm()


def test_a_huge_value_does_not_spoil_the_others():
    values = torch.tensor([1e6, *[1, -1] * 20])
    assert (left_over(values, 4) / values).abs().max() < 0.9
    assert left_over(values, 4)[0].abs() < 0.07e6


def test_parcels_for_one_owner_are_summed():
    torch.manual_seed(0)
    parcels, own, entries = ParcelFormat(ENTRIES, 3000, 32, 3), share_of(1, 3, 35_040), 35_040
    terms = [
        Sparse(own[torch.randperm(len(own))[:n].sort().values], torch.randn(n))
        for n in (3000, 0, 2000)
    ]
    expected = sum(dense(term, entries) for term in terms)
    total = parcels.unpack(torch.cat([parcels.pack(t, [1]) for t in terms]), [1] * 3)
    assert torch.equal(total.positions, expected.nonzero().view(-1))
    assert torch.equal(dense(total, entries), expected)


@pytest.mark.parametrize("bits", [2, 4, 16, 32])
def test_a_damaged_parcel_raises_or_gives_sound_entries(bits):
    torch.manual_seed(0)
    parcels, positions = ParcelFormat(ENTRIES, 50, bits, 1), torch.arange(40, 35_040, 700)
    sound, raised = parcels.pack(Sparse(positions, torch.randn(50)), [0]), 0
    for bit in range(8 * len(sound)):
        damaged = sound.clone()
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            at, values = parcels.unpack(damaged, [0])
        except ValueError:
            raised += 1
            continue
        assert (at.diff() > 0).all()
        assert at[-1] < ENTRIES
        assert values.isfinite().all()
    assert raised
    with pytest.raises(ValueError, match="wrong length"):
        parcels.unpack(sound[:-1], [0])
