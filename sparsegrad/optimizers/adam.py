"""The rule for Adam and AdamW."""

import functools
import math

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from sparsegrad.optimizers.catchup import Rule
from sparsegrad.optimizers.groups import Group

KIND = Adam
STATE = ("exp_avg", "exp_avg_sq")


def rules(optimizer: Optimizer, group: Group, parameters: list[Tensor]) -> dict[Tensor, Rule]:
    if group["amsgrad"]:
        return {}
    lr = float(group["lr"])
    beta1, beta2 = map(float, group["betas"])

    @functools.cache
    def rule_at(step: float) -> Rule:
        correction = math.sqrt(1 - beta2**step)
        rate = lr * correction / (1 - beta1**step)
        return Rule(beta1, rate, beta2, group["eps"] * correction)

    steps = torch.stack([optimizer.state[p]["step"] for p in parameters]).tolist()
    taken = zip(parameters, steps, strict=True)
    return {parameter: rule_at(step) for parameter, step in taken if step}
