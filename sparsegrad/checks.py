"""Checks of the numbers that users pass."""

import math
import numbers
from typing import Any


def _require(name: str, value: Any, kind: type, wanted: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")


def whole_number(name: str, value: Any, least: int) -> int:
    _require(name, value, numbers.Integral, "an integer")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return int(value)


def positive(name: str, value: Any) -> float:
    _require(name, value, numbers.Real, "a number")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


def fraction(name: str, value: Any) -> float:
    _require(name, value, numbers.Real, "a number in (0, 1]")
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be in (0, 1], such as 0.01 for 1%, got {value!r}")
    return float(value)
