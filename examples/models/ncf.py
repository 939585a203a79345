"""Neural collaborative filtering (He et al., 2017)."""

import itertools

import torch
from torch import Tensor, nn


class NCF(nn.Module):
    """A matrix factorisation beside an MLP of 256-256-128-64, at the default 64 factors.

    31,832,577 parameters for MovieLens-20M's 138,493 users and 26,744 items.
    """

    def __init__(self, users: int, items: int, factors: int = 64, dropout: float = 0.5) -> None:
        super().__init__()
        widths = [multiple * factors for multiple in (4, 4, 2, 1)]
        self.user_factors = _embedding(users, factors)
        self.item_factors = _embedding(items, factors)
        self.user_features = _embedding(users, widths[0] // 2)
        self.item_features = _embedding(items, widths[0] // 2)
        self.mlp = nn.Sequential()
        for inputs, outputs in itertools.pairwise(widths):
            self.mlp.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        self.output = nn.Linear(factors + widths[-1], 1)

    def forward(self, pairs: Tensor) -> Tensor:
        """From (..., 2) pairs of a user and an item to (...) scores."""
        users, items = pairs.unbind(-1)
        product = self.user_factors(users) * self.item_factors(items)
        features = self.mlp(torch.cat([self.user_features(users), self.item_features(items)], -1))
        return self.output(torch.cat([product, features], -1)).squeeze(-1)


def _embedding(rows: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(rows, width)
    nn.init.normal_(embedding.weight, std=0.01)
    return embedding
