"""Callbacks for training frameworks. Each module needs its framework; this package needs none."""

import inspect
from typing import Any

from sparsegrad.ddp.hook import register

# In seconds. Frameworks save on every rank, so a rank that is missing is only slow.
SAVE_TIMEOUT = 1800


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuses a misspelt option where it is written, before the framework starts any process."""
    known = [name for name in inspect.signature(register).parameters if name != "ddp"]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"SparsegradCallback has no option {unknown[0]!r}; it takes {', '.join(known)}"
        )
    return options
