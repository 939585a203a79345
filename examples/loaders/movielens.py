"""MovieLens (Harper and Konstan, 2015) as implicit feedback: any rating is a positive."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from loaders.ratings import read_ratings

TRAINING_NEGATIVES, TEST_NEGATIVES = 4, 100


class Unrated:
    """Draws items that a user has not rated, uniformly and without retries."""

    def __init__(self, users: Tensor, items: Tensor, item_count: int) -> None:
        """`users` and `items` list each rated pair once."""
        self._item_count = item_count
        rated = users.bincount()
        self._unrated, self._first = item_count - rated, rated.cumsum(0) - rated
        pairs = (users * item_count + items).sort().values
        # Taking away its place in its user's list leaves how many unrated items precede an item.
        self._gaps = pairs - torch.arange(len(pairs)) + self._first[pairs // item_count]

    def draw(self, users: Tensor, generator: torch.Generator | None = None) -> Tensor:
        nth = torch.randint(2**62, users.shape, generator=generator) % self._unrated[users]
        passed = torch.searchsorted(self._gaps, users * self._item_count + nth, right=True)
        return nth + passed - self._first[users]


@dataclass
class Interactions:
    """Each rated (user, item) with the label 1, and fresh negatives for that user with 0."""

    users: Tensor
    items: Tensor
    unrated: Unrated

    def __len__(self) -> int:
        return len(self.users) * (1 + TRAINING_NEGATIVES)

    def __getitem__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        ratings, is_rated = indices % len(self.users), indices < len(self.users)
        users = self.users[ratings]
        items = self.items[ratings].where(is_rated, self.unrated.draw(users))
        return torch.stack([users, items], 1), is_rated.float()


def movielens(path: Path) -> tuple[Interactions, TensorDataset, int, int]:
    """The training set, the test set, and the numbers of users and items.

    A test example is a user's last item and then 100 unrated ones, the same in every run.
    """
    user_ids, item_ids, times = read_ratings(path)
    user_ids, users = user_ids.unique(return_inverse=True)
    item_ids, items = item_ids.unique(return_inverse=True)
    user_count, item_count = len(user_ids), len(item_ids)

    pairs, pair_of_row = (users * item_count + items).unique(return_inverse=True)
    times = torch.zeros_like(pairs).scatter_reduce(0, pair_of_row, times, "max", include_self=False)
    pairs = pairs[times.argsort(stable=True)]  # ties go by item, so the rows' order does not matter
    users, items = pairs // item_count, pairs % item_count
    most, user = users.bincount().max(0)
    if most == item_count:
        raise ValueError(f"{path}: user {user_ids[user]} rated every item, so has no negatives")
    if most == 1:
        raise ValueError(f"{path}: every user has one rating, which leaves none to train on")

    rows = torch.arange(len(pairs))
    last = torch.zeros_like(user_ids).scatter_reduce(0, users, rows, "max")
    earlier = rows != last[users]
    train = Interactions(
        users[earlier], items[earlier], Unrated(users[earlier], items[earlier], item_count)
    )

    test_users = torch.arange(user_count)[:, None].repeat(1, 1 + TEST_NEGATIVES)
    candidates = Unrated(users, items, item_count).draw(
        test_users, torch.Generator().manual_seed(0)
    )
    candidates[:, 0] = items[last]
    labels = torch.zeros(candidates.shape).index_fill(1, torch.tensor(0), 1)
    test = TensorDataset(torch.stack([test_users, candidates], 2), labels)
    return train, test, user_count, item_count
