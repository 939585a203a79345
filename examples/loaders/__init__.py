"""The example data sets, one a file."""

from typing import Protocol

from torch import Tensor


class Examples(Protocol):
    """A training or test set that makes whole batches, as `TensorDataset` does."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> tuple[Tensor, ...]:
        """The inputs and targets of these examples. Any randomness is PyTorch's global one."""
