"""sparsegrad.topk, as users call it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegrad import topk


@given(st.lists(st.floats(width=32, allow_nan=False) | st.sampled_from([-1.0, 1.0])), st.data())
def test_it_matches_a_stable_sort(values, data):
    k = data.draw(st.integers(0, len(values)))
    expected = sorted(sorted(range(len(values)), key=lambda i: -abs(values[i]))[:k])
    for dtype in (torch.float32, torch.float64):
        positions = topk(torch.tensor(values, dtype=dtype), k)
        assert positions.dtype == torch.int64
        assert positions.tolist() == expected


def test_positions_follow_logical_order_whatever_the_strides():
    matrix = torch.tensor([[1.0, -9.0, 2.0], [8.0, 3.0, 4.0]], requires_grad=True)
    assert topk(matrix, 2).tolist() == [1, 3]
    assert topk(matrix.T, 2).tolist() == [1, 2]
    assert topk(matrix[:, ::2], 1).tolist() == [2]
    assert topk(matrix[0, 0].expand(5), 2).tolist() == [0, 1]
    assert topk(matrix[0, 0], 1).tolist() == [0]


def test_float64_keeps_its_precision():
    assert topk(torch.tensor([1, 1 + 1e-12], dtype=torch.float64), 1).tolist() == [1]


@pytest.mark.parametrize(
    ("tensor", "k", "error", "message"),
    [
        (torch.ones(3), 4, ValueError, "3 entries, got 4"),
        (torch.ones(3), -1, ValueError, "got -1"),
        (torch.ones(3), 1.5, TypeError, "integer"),
        (torch.ones(3, dtype=torch.complex64), 1, TypeError, "complex64"),
        (torch.ones(3).to_sparse(), 1, TypeError, "sparse_coo"),
        ([1.0], 1, TypeError, "got list"),
    ],
)
def test_bad_arguments(tensor, k, error, message):
    with pytest.raises(error, match=message):
        topk(tensor, k)
