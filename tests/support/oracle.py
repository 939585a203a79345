"""Catching up as docs/quality.md defines it: entry by entry, and one missed step at a time."""

import torch
from torch.optim import SGD


def replay(
    gradients, kind=SGD, *, start=None, sizes=None, longest_wait=400, reach=0.25, **settings
):
    """The weights after these flat gradients, whose nonzero entries count as delivered.

    They are one layer, unless `sizes` cuts them into several.
    """
    weights = torch.zeros_like(gradients[0]) if start is None else start.clone()
    optimizer = kind([weights], **settings)
    group, state = optimizer.param_groups[0], optimizer.state[weights]
    waited = torch.zeros_like(weights)
    for gradient in gradients:
        weights.grad = gradient.clone()
        optimizer.step()
        missed = waited.clamp(max=longest_wait - 1).where(gradient != 0, 0)
        waited = (waited + 1).where(gradient == 0, 0)
        if missed.any() and kind is SGD:
            peaks = torch.cat([_peak(layer) for layer in weights.split(sizes or len(weights))])
            _clip_sgd(weights, state, group, missed > 0, reach * peaks)
            _run_sgd_on(weights, state, group, missed)
        elif missed.any():
            _run_adam_on(weights, state, group, missed)
    return weights


def _peak(layer):
    sample = [abs(float(layer[i * 2654435761 % len(layer)])) for i in range(min(64, len(layer)))]
    return torch.full_like(layer, max([*sample, 4 * max(1, len(layer)) ** -0.5]))


def _clip_sgd(weights, state, group, late, furthest):
    buffer, momentum, lr = state["momentum_buffer"], group["momentum"], group["lr"]
    whole_way = lr * buffer.abs() / (1 - momentum)
    share = (furthest / whole_way).clamp(1 - momentum, 1).where(late, 1)
    excess = (1 - share) * buffer
    weights += lr * (excess + momentum * excess if group["nesterov"] else excess)
    buffer -= excess


def _run_sgd_on(weights, state, group, missed):
    buffer, momentum = state["momentum_buffer"], group["momentum"]
    for step in range(int(missed.max())):
        late = missed > step
        buffer[late] *= momentum
        weights[late] -= group["lr"] * buffer[late] * (momentum if group["nesterov"] else 1)


def _run_adam_on(weights, state, group, missed):
    (beta1, beta2), steps = group["betas"], float(state["step"])

    def update():
        deviation = (state["exp_avg_sq"] / (1 - beta2**steps)).sqrt() + group["eps"]
        return group["lr"] * state["exp_avg"] / (1 - beta1**steps) / deviation

    weights += update()
    wait = missed.double() + 1
    state["exp_avg_sq"] *= (1 - beta2**wait) / (wait * (1 - beta2))
    weights -= update()
    for step in range(int(missed.max())):
        late = missed > step
        state["exp_avg"][late] *= beta1
        weights[late] -= update()[late]
