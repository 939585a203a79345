"""A pretend GPU: real values in the CPU's memory, with a GPU's rules about devices.

PyTorch's fake tensors have those rules too, but no values, and every method branches on some.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 99), torch.device("cpu")
PROPERTIES = {"device": GPU, "is_cpu": False, "is_cuda": True}
READS = {"item", "tolist", "__int__", "__float__", "__bool__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "unique", "equal"}


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "on_gpu")


def _put(result, device):
    for tensor in tree_leaves(result) if device == GPU else ():
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().on_gpu = True
    return result


class Pretending(TorchFunctionMode):
    """Refuses to mix devices. `waits` has the entries fetched by each call that would wait."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            pretended = function.__self__.__name__ in PROPERTIES and is_on_gpu(args[0])
            return PROPERTIES[function.__self__.__name__] if pretended else function(*args)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu"):
            return self._move(*args, *[CPU] * (name == "cpu"), **kwargs)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        source = GPU if any(map(is_on_gpu, tensors)) else CPU
        if name == "copy_":
            self._note_copy(args[1], GPU if is_on_gpu(args[0]) else CPU, **kwargs)
            return function(*args, **kwargs)
        if source == GPU:
            assert all(is_on_gpu(t) or t.dim() == 0 for t in tensors), f"{name} mixes devices"
            if self._would_wait(name, tensors, kwargs):
                self.waits.append(tensors[0].numel() if name in READS else 0)
        target = torch.device(kwargs.get("device") or source)
        if target == GPU and name in ("tensor", "new_tensor", "as_tensor"):
            self.waits.append(0)
        if kwargs.get("device") == GPU:
            kwargs["device"] = CPU
        return _put(function(*args, **kwargs), target)

    @staticmethod
    def _would_wait(name, tensors, kwargs):
        if name in ("__getitem__", "__setitem__"):
            return any(index.dtype == torch.bool for index in tensors[1:])
        if name == "repeat_interleave":
            return "output_size" not in kwargs
        return name in READS | SIZED_BY_VALUES

    def _note_copy(self, tensor, target, non_blocking=False):
        if is_on_gpu(tensor) and target == CPU:
            self.waits.append(tensor.numel())
        elif not is_on_gpu(tensor) and target == GPU and not non_blocking:
            self.waits.append(0)

    def _move(self, tensor, where, non_blocking=False, copy=False):
        source = GPU if is_on_gpu(tensor) else CPU
        if isinstance(where, torch.dtype):
            return _put(tensor.to(where, copy=copy), source)
        self._note_copy(tensor, where, non_blocking)
        return tensor if where == source and not copy else _put(tensor.clone(), where)
