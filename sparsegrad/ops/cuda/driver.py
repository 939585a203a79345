"""Loading the compiled kernels on a GPU, and launching them on PyTorch's current stream."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from ctypes import byref, c_void_p

import torch
from torch import Tensor

from sparsegrad import _core
from sparsegrad.ops.cuda import nvrtc

type Argument = Tensor | int | float | None


class Program:
    """The kernels on one device. `driver` is libcuda, and `stream` gives a raw handle."""

    def __init__(
        self, driver: ctypes.CDLL, cubin: bytes, device: torch.device, stream: Callable[[], int]
    ) -> None:
        self._driver, self._stream = driver, stream
        with torch.inference_mode(False):
            self.fault = torch.zeros(1, dtype=torch.int64, device=device)  # see constants.h
        self._context, self._module = c_void_p(), c_void_p()
        self._functions: dict[str, c_void_p] = {}
        handle = ctypes.c_int()
        self._call("cuDeviceGet", byref(handle), device.index or 0)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), handle)  # PyTorch's own
        with self._in_context():
            self._call("cuModuleLoadData", byref(self._module), cubin)

    def launch(self, name: str, blocks: int, *arguments: Argument) -> None:
        if blocks == 0:
            return
        words = (ctypes.c_int64 * len(arguments))(*map(self._word, arguments))
        first = ctypes.addressof(words)
        addresses = (c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        with self._in_context():
            if name not in self._functions:
                function = c_void_p()
                self._call("cuModuleGetFunction", byref(function), self._module, name.encode())
                self._functions[name] = function
            shape, stream = (blocks, 1, 1, _core.CUDA_THREADS, 1, 1), c_void_p(self._stream())
            self._call("cuLaunchKernel", self._functions[name], *shape, 0, stream, addresses, None)

    def launch_threads(self, name: str, threads: int, *arguments: Argument) -> None:
        self.launch(name, -(-threads // _core.CUDA_THREADS), *arguments)

    def _word(self, argument: Argument) -> int:
        if isinstance(argument, Tensor):
            if argument.device != self.fault.device or not argument.is_contiguous():
                raise TypeError(f"expected a contiguous tensor on {self.fault.device}")
            return argument.data_ptr()
        if isinstance(argument, float):
            return int.from_bytes(struct.pack("<d", argument), "little", signed=True)
        return argument or 0

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """The calling thread may have another device current, or none."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            cause = text.value.decode() if text.value else f"error {status}"
            raise RuntimeError(f"sparsegrad: {function} failed: {cause}")


@functools.cache
def program_on(device: torch.device) -> Program:
    """Compiles at the first call, which takes a few seconds."""
    major, minor = torch.cuda.get_device_capability(device)
    cubin = nvrtc.compile_kernels(nvrtc.load(), f"sm_{major}{minor}").cubin
    driver = ctypes.CDLL("libcuda.so.1")
    return Program(driver, cubin, device, lambda: torch.cuda.current_stream(device).cuda_stream)
