"""Compiling the CUDA kernels with NVRTC, which comes with a CUDA build of PyTorch."""

import ctypes
from pathlib import Path
from typing import Any, NamedTuple

import torch

SOURCE = Path(__file__).parents[2] / "csrc" / "cuda" / "kernels.cu"
OPTIONS = [
    "--std=c++17",
    "--device-as-default-execution-space",  # for the headers that the CPU shares
    "--fmad=false",  # so that the bits are the CPU's
    f"--include-path={SOURCE.parent}",
]


class Compiled(NamedTuple):
    cubin: bytes
    log: str


def load() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise RuntimeError("sparsegrad's CUDA kernels need a CUDA build of PyTorch")
    return ctypes.CDLL(f"libnvrtc.so.{torch.version.cuda.split('.')[0]}")


def compile_kernels(nvrtc: ctypes.CDLL, architecture: str, *extra: str) -> Compiled:
    """For an `architecture` such as "sm_90". It needs neither a GPU nor a CUDA toolkit."""
    program = ctypes.c_void_p()

    def check(status: int, detail: str = "") -> None:
        if status:
            nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
            cause = nvrtc.nvrtcGetErrorString(status).decode()
            raise RuntimeError(
                f"sparsegrad could not compile for {architecture}: {cause}\n{detail}"
            )

    def fetch(get_size: Any, get: Any) -> bytes:
        size = ctypes.c_size_t()
        check(get_size(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(get(program, buffer))
        return buffer.raw

    text = SOURCE.read_bytes()
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"kernels.cu", 0, None, None))
    try:
        words = *OPTIONS, f"--gpu-architecture={architecture}", *extra
        options = [word.encode() for word in words]
        array = (ctypes.c_char_p * len(options))(*options)
        status = nvrtc.nvrtcCompileProgram(program, len(options), array)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        check(status, log)
        return Compiled(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
