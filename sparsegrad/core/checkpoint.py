"""The saved form of an Averager's state. docs/checkpoints.md describes it.

Every release opens every earlier format: a change needs a new number, a migration here, and a saved
example in tests/states/.
"""

import io
import pickle
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegrad import checks

FORMAT = 2
CHUNK = 2**26  # torch.save cannot pickle a long run of bytes in one piece
FULL = "all"  # in place of a rank's key, for the mean over the ranks


class Saved(NamedTuple):
    rank: int | None  # None for the mean over the ranks
    ranks: int
    method: str
    steps: int
    density: float
    residual: Mapping[str, Tensor]  # by parameter, in logical order
    memory: dict[str, Any]
    delays: Mapping[str, Tensor]  # like the residual, or empty


def pack(saved: Saved) -> dict[str, Any]:
    """torch.distributed.checkpoint shapes this layout: it would merge the ranks' tensors if their
    keys were equal, and it loads only the keys that a fresh state has, and needs them all. So
    whatever may come and go, or is new since format 1, is inside the one value `memory`.
    """
    memory = io.BytesIO()
    delays = {name: delay.cpu() for name, delay in _copies(saved.delays).items()}
    torch.save({"method": saved.memory, "waits": delays}, memory)
    residual = _copies(saved.residual)
    shared = {name: getattr(saved, name) for name in ("ranks", "method", "steps", "density")}
    packed = memory.getbuffer()
    chunks = tuple(bytes(packed[at : at + CHUNK]) for at in range(0, len(packed), CHUNK))
    own = {"residual": residual, "memory": chunks, "crc": zlib.crc32(packed)}
    return {"format": FORMAT, **shared, FULL if saved.rank is None else f"rank{saved.rank}": own}


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}


def unpack(state: Any, layers: Mapping[str, Tensor]) -> Saved:
    """Checks all of a state, for a model with these parameters."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError("this is not a sparsegrad state: it has no format version")
    if state["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"this sparsegrad state has format {state['format']!r} and this release reads "
            f"1 to {FORMAT}: it is damaged, or from a later release"
        )
    try:
        saved = _read(state)
    except KeyError as error:
        raise ValueError(f"damaged sparsegrad state: it has no {error}") from error
    except (TypeError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(f"damaged sparsegrad state: {error}") from error
    _check_model(saved.residual, layers)
    _check_model(saved.delays or saved.residual, layers)
    return saved


def _read(state: Mapping[str, Any]) -> Saved:
    keys = [key for key in state if re.fullmatch(rf"{FULL}|rank\d+", key)]
    if len(keys) != 1:
        raise ValueError(f"it should have one residual, and has {len(keys)}")
    own = state[keys[0]]
    packed = own["memory"] if state["format"] == 1 else b"".join(own["memory"])
    if zlib.crc32(packed) != own["crc"]:
        raise ValueError("its memory does not match its checksum")
    residual = dict(own["residual"])
    for name, owed in residual.items():
        if not isinstance(owed, Tensor) or owed.dtype != torch.float32:
            raise TypeError(f"the residual of {name} is not a float32 tensor")
        if not owed.isfinite().all():
            raise ValueError(f"the residual of {name} has inf or NaN")
    memory = torch.load(io.BytesIO(packed), weights_only=True)
    if state["format"] == 1:  # it has no delays, and its `damped` flag no longer has a meaning
        memory = {"method": memory, "waits": {}}
    return Saved(
        rank=None if keys[0] == FULL else int(keys[0].removeprefix("rank")),
        ranks=checks.whole_number("ranks", state["ranks"], least=1),
        method=str(state["method"]),
        steps=checks.whole_number("steps", state["steps"], least=0),
        density=checks.fraction("density", state["density"]),
        residual=residual,
        memory=dict(memory["method"]),
        delays=dict(memory["waits"]),
    )


def _check_model(residual: Mapping[str, Tensor], layers: Mapping[str, Tensor]) -> None:
    for name in [*layers, *residual]:
        saved, ours = (tuple(d[name].shape) if name in d else "absent" for d in (residual, layers))
        if saved != ours:
            raise ValueError(
                f"this sparsegrad state is another model's: {name} is {saved} there and {ours} here"
            )
