"""Which family's rule applies to an optimizer. A family is a module, such as `sgd`."""

import inspect
from typing import Protocol

from torch import Tensor
from torch.optim import Optimizer

from sparsegrad.optimizers import adam, sgd
from sparsegrad.optimizers.catchup import Rule
from sparsegrad.optimizers.groups import Group


class Family(Protocol):
    @property
    def KIND(self) -> type[Optimizer]: ...

    @property
    def STATE(self) -> tuple[str, ...]:
        """The names of a parameter's momentum and, if it has one, its variance."""

    def rules(
        self, optimizer: Optimizer, group: Group, parameters: list[Tensor]
    ) -> dict[Tensor, Rule]:
        """For those that have momentum, among parameters of a group that have just been stepped."""


FAMILIES: tuple[Family, ...] = (sgd, adam)


def family_of(optimizer: Optimizer) -> Family | None:
    """AdamW is an Adam. A subclass with its own `step` may do anything with the rates and state."""
    step = inspect.unwrap(type(optimizer).step)
    return next((one for one in FAMILIES if step is inspect.unwrap(one.KIND.step)), None)
