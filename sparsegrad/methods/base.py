"""The class that every method extends."""

from abc import ABC, abstractmethod
from typing import ClassVar

from sparsegrad.methods.step import Step
from sparsegrad.ops.interface import Sparse


class Method(ABC):
    """A way to choose a sparse part of the ranks' values and average it.

    Attributes hold options. What changes from step to step goes in `step.memory`, so that one
    object can serve several models.
    """

    # If not, `step.layer_norms` are this rank's own, and the agreement takes only a few bytes.
    pools_norms: ClassVar[bool] = True

    @abstractmethod
    def reduce(self, step: Step) -> Sparse:
        """Runs on all ranks at once, and returns the same average on each.

        The ranks' residuals must have lost what it returns, as `step.average` arranges.
        """

    def check(self, ranks: int) -> None:  # noqa: B027 (most methods work at any size)
        """Raises at registration if the method cannot run on this many ranks."""

    def describe(self) -> str:
        """The name and the options, which the ranks compare with each other."""
        options = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | None)
        )
        return f"{type(self).__name__}({', '.join(options)})"
