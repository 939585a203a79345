"""Top-k, CLT-k and the hard threshold choose what their definitions say."""

import math

import pytest
import torch

from sparsegrad import Threshold
from support.promises import noise, trace

K = 20


def top(values):
    return values.abs() >= values.abs().topk(K).values[-1]


def small_noise(shapes, rank, step):
    return 0.04 * noise(shapes, rank, step)


@pytest.mark.parametrize(
    ("method", "chosen"),
    [
        ("topk", lambda values, step: torch.stack([top(v) for v in values]).any(0)),
        ("cltk", lambda values, step: top(values[step % len(values)])),
        ("threshold", lambda values, step: (values.abs() >= 1 / (2 * math.sqrt(K))).any(0)),
        (Threshold(0.13), lambda values, step: (values.abs() >= 0.13).any(0)),
    ],
    ids=["topk", "cltk", "threshold", "Threshold(0.13)"],
)
def test_the_mean_arrives_at_the_chosen_positions(pool, method, chosen):
    traces = pool.run(
        3, trace, small_noise, [(1500,), (500,)], method=method, wire_dtype=torch.float32
    )
    owed = torch.zeros(3, 2000)
    for step, delivered in enumerate(traces[0].delivered):
        values = owed + torch.stack([one.fed[step] for one in traces])
        mask = chosen(values, step)
        torch.testing.assert_close(delivered, values.mean(0) * mask)
        assert traces[0].stats[step].selected == mask.sum()
        owed = values * ~mask
