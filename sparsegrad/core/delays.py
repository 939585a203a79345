"""How many optimizer steps each entry has gone without a delivery."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegrad import ops
from sparsegrad.core.residual import Residual

# An entry that has waited far longer than the mean more likely had no gradient for most of that
# time, like a rare word's embedding. So delays count up to this many means, and this many steps.
MOST_MEAN_DELAYS, LONGEST_DELAY = 4, 1000


class Delayed(NamedTuple):
    """The entries of one sparse step."""

    positions: Tensor  # in the residual, ascending
    missed: Tensor  # the steps since each was last delivered, not counting either end
    most_missed: int


class Delays:
    """Equal on all ranks. It takes no memory until an optimizer with momentum asks."""

    def __init__(self, residual: Residual) -> None:
        self._residual = residual
        self.clear()

    def clear(self) -> None:
        """As after a dense step."""
        self._clock = 0
        self._delivered_at: Tensor | None = None  # the clock's low 16 bits

    @property
    def in_use(self) -> bool:
        return self._delivered_at is not None

    def _zeros(self) -> Tensor:
        flat = self._residual.flat
        return ops.zeros(len(flat), torch.int16, flat.device)

    def advance(self, positions: Tensor, density: float) -> Delayed:
        """Counts a step that delivered these entries."""
        if self._delivered_at is None:
            self._delivered_at = self._zeros()
        most = round(min(MOST_MEAN_DELAYS / density, LONGEST_DELAY)) - 1
        missed = self._clock - self._delivered_at.index_select(0, positions).int()
        self._clock = (self._clock + 1 + 2**15) % 2**16 - 2**15
        self._delivered_at.index_fill_(0, positions, self._clock)
        return Delayed(positions, missed.bitwise_and_(2**16 - 1).clamp_(max=most), most)

    def by_name(self) -> dict[str, Tensor]:
        """Each parameter's delays, modulo 2^16. Empty if nothing has waited."""
        if self._delivered_at is None:
            return {}
        return self._residual.by_name(self._clock - self._delivered_at)

    def load(self, delays: Mapping[str, Tensor]) -> None:
        self.clear()
        if delays:
            self._delivered_at = self._zeros()
            for name, view in self._residual.by_name(self._delivered_at).items():
                view.copy_(-delays[name])
