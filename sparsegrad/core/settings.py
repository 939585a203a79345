"""The options that stay fixed, and that all ranks must share."""

from dataclasses import dataclass
from functools import cached_property

import torch

from sparsegrad import checks
from sparsegrad.methods import Method

WIRE_DTYPES = (None, torch.bfloat16, torch.float32)  # float16 lacks the range


@dataclass(frozen=True)
class Settings:
    method: Method
    warmup_steps: int = 0
    local_clip: float | None = None
    wire_dtype: torch.dtype | None = None
    context: str = ""  # anything else that the ranks must share

    def __post_init__(self) -> None:
        checks.whole_number("warmup_steps", self.warmup_steps, least=0)
        if self.local_clip is not None:
            checks.positive("local_clip", self.local_clip)
        if self.wire_dtype not in WIRE_DTYPES:
            raise ValueError(
                f"wire_dtype must be torch.bfloat16 or torch.float32, got {self.wire_dtype!r}"
            )

    @cached_property
    def description(self) -> str:
        """Equal on two ranks exactly when their settings are."""
        clip = self.local_clip and float(self.local_clip)
        text = (
            f"method={self.method.describe()}, warmup_steps={self.warmup_steps}, "
            f"local_clip={clip}, wire_dtype={self.wire_dtype}"
        )
        return f"{text}, {self.context}" if self.context else text
