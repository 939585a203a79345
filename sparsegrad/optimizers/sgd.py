"""The rule for SGD with momentum."""

from torch import Tensor
from torch.optim import SGD, Optimizer

from sparsegrad.optimizers.catchup import Rule
from sparsegrad.optimizers.groups import Group

KIND = SGD
STATE = ("momentum_buffer",)


def rules(optimizer: Optimizer, group: Group, parameters: list[Tensor]) -> dict[Tensor, Rule]:
    rule = Rule(group["momentum"], float(group["lr"]), nesterov=bool(group["nesterov"]))
    return dict.fromkeys(parameters, rule) if 0 < rule.decay < 1 else {}
