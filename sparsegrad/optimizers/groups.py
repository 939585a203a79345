"""Reading the parameter groups of what a script calls its optimizer."""

from typing import Any

from torch import Tensor

type Group = dict[str, Any]


def _groups_of(optimizer: Any) -> list[Group]:
    """For one optimizer, a list or None. Wrappers need not be subclasses of Optimizer."""
    if optimizer is None:
        return []
    if isinstance(optimizer, list | tuple):
        return [group for one in optimizer for group in _groups_of(one)]
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, a list of them or None, "
            f"got {type(optimizer).__name__}"
        )
    return list(optimizer.param_groups)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in _groups_of(optimizer) for parameter in group["params"]]


def is_all_sgd(optimizer: Any) -> bool:
    """Told by a setting that only SGD has, because wrappers hide the class and show the groups."""
    groups = _groups_of(optimizer)
    return bool(groups) and all("dampening" in group for group in groups)
