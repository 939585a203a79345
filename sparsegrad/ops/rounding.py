"""Rounding to a narrower dtype, as `sg_store` does in the C core."""

import torch
from torch import Tensor


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A saturating copy: what `dtype` cannot hold stays owed instead of becoming infinite."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype)
