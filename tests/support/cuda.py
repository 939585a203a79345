"""The CUDA kernels for tests: on the host through a shim, or on a GPU if there is one."""

import ctypes
import functools
import inspect
import re
import tempfile

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparsegrad.ops import cuda
from sparsegrad.ops.cuda import driver
from support import pretend
from support.programs import ROOT, require, run

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = {"host": pretend.CPU, "gpu": torch.device("cuda", 0)}
PLACES = [
    pytest.param("host", marks=pytest.mark.cuda),
    pytest.param("gpu", marks=[pytest.mark.cuda, needs_gpu]),
]
KERNELS = [
    name
    for path in sorted((ROOT / "csrc/cuda").iterdir())
    for name in re.findall(r"^KERNEL (\w+)", path.read_text(), re.MULTILINE)
]


@functools.cache
def _shim_folder():
    require("c++")
    folder = tempfile.TemporaryDirectory()
    flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-shared", "-fvisibility=hidden"]
    flags += ["-U_FORTIFY_SOURCE", f"-I{ROOT / 'csrc'}"]  # which forbids jumps between stacks
    entries = " ".join(f"ENTRY({name})" for name in KERNELS)
    source = ROOT / "tests/c/cuda_shim.cpp"
    run("c++", *flags, f"-DENTRIES={entries}", source, "-o", f"{folder.name}/shim.so")
    return folder


def shim_path():
    return f"{_shim_folder().name}/shim.so"


_on_a_real_gpu = driver.program_on


def use_shim(path):
    """From now on, in this process, for the CPU and the pretend GPU."""

    @functools.cache
    def program_on(device):
        if device not in (pretend.CPU, pretend.GPU):
            return _on_a_real_gpu(device)
        return driver.Program(ctypes.CDLL(path), b"", device, stream=lambda: 0)

    driver.program_on = program_on


class Mirror:
    """The CUDA operations, or a model's, on CPU tensors and with errors raised at once."""

    STAY_ON_THE_CPU = ("segments", "searches", "places", "thresholds", "table")

    def __init__(self, device, target=cuda, buffers=()):
        self._device, self._target, self._buffers = device, target, buffers

    def __getattr__(self, name):
        return functools.partial(self._call, getattr(self._target, name))

    def _call(self, function, *args):
        bound, copies, models = inspect.signature(function).bind(*args), [], [self]

        def put(value):
            if isinstance(value, Mirror):
                models.append(value)
                return value._target
            copies.append((value, value.to(self._device, copy=True)))
            return copies[-1][1]

        for name, value in bound.arguments.items():
            if name not in self.STAY_ON_THE_CPU:
                bound.arguments[name] = tree_map_only((Tensor, Mirror), put, value)
        result = function(*bound.args)
        if isinstance(result, cuda.flat.FlatView):
            return Mirror(self._device, result, copies)
        for original, copy in (pair for model in models for pair in model._buffers):
            original.copy_(copy)
        nothing = torch.zeros(0, device=self._device)
        cuda.bind(nothing, [], torch.zeros(0, 4, dtype=torch.int64)).measure()  # raises any fault
        return tree_map_only(Tensor, Tensor.cpu, result)


@functools.cache
def kernels_on(place):
    if place == "host":
        use_shim(shim_path())
    return Mirror(DEVICES[place])
