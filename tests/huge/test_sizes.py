"""Sizes past 2^30 bytes and 2^31 entries."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsegrad


def test_topk_beyond_2_31_entries():
    values = torch.full((2**31 + 10**6,), 0.5, dtype=torch.bfloat16)
    large = torch.cat([torch.arange(7, len(values), 4001), torch.arange(2**31 - 3, 2**31 + 3)])
    values[large] = -2
    large = large.unique()
    assert torch.equal(sparsegrad.topk(values, len(large)), large)
    assert torch.equal(sparsegrad.topk(values, len(large) + 3), torch.cat([torch.arange(3), large]))


def train_a_large_layer(group, method):
    model = nn.Linear(2**15, 2**13 + 100, bias=False)
    assert model.weight.nbytes > 2**30
    ddp = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.5)
    state = sparsegrad.register(ddp, optimizer, method=method, density=0.001)
    inputs = torch.randn(2, 2**15, generator=torch.Generator().manual_seed(group.rank()))
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = ddp(inputs).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert state.stats.last.selected == round(0.001 * model.weight.numel())
    return losses, model.weight.detach().sum(1)


def test_a_gradient_of_over_a_gigabyte_trains_on_two_ranks(pool):
    for method in ("deft", "exdyna", "spardl"):
        (losses, weights), (_, other_weights) = pool.run(2, train_a_large_layer, method)
        assert losses == sorted(losses, reverse=True)
        assert losses[-1] < losses[0]
        assert torch.equal(weights, other_weights)
