"""Catching up as docs/quality.md defines it: entry by entry, and one missed step at a time."""

import torch
from torch.optim import SGD


def replay(gradients, kind=SGD, *, start=None, past=200, longest_wait=400, most_gain=3, **settings):
    """The weights after these flat gradients, whose nonzero entries count as delivered.

    `past` is the number of steps that the hook had taken before them.
    """
    weights = torch.zeros_like(gradients[0]) if start is None else start.clone()
    optimizer = kind([weights], **settings)
    group, state = optimizer.param_groups[0], optimizer.state[weights]
    waited = torch.zeros_like(weights)
    for number, gradient in enumerate(gradients, past + 1):
        weights.grad = gradient.clone()
        optimizer.step()
        missed = waited.clamp(max=longest_wait - 1).where(gradient != 0, 0)
        waited = (waited + 1).where(gradient == 0, 0)
        if missed.any() and kind is SGD:
            _run_sgd_on(weights, state, group, missed, 1 + (most_gain - 1) * min(1, number / 200))
        elif missed.any():
            _run_adam_on(weights, state, group, missed)
    return weights


def _run_sgd_on(weights, state, group, missed, most_gain):
    buffer, momentum, gain = state["momentum_buffer"], group["momentum"], 1
    for step in range(int(missed.max()) if momentum else 0):
        late, added = missed > step, momentum ** (step + 1)
        part = min(1, (most_gain - gain) / added)  # of this step, where it meets the limit
        if part <= 0:
            break
        gain += part * added
        moved = part * momentum * buffer[late]
        weights[late] -= group["lr"] * moved * (momentum if group["nesterov"] else 1)
        buffer[late] *= 1 - part * (1 - momentum)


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
