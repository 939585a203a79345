"""Labels for the stages of a step in `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext

import torch

_NO_LABEL = nullcontext()


def stage(name: str) -> AbstractContextManager[object]:
    # A label costs microseconds even with no profiler, which a small model would notice.
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"sparsegrad::{name}")
    return _NO_LABEL
