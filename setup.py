"""Builds the C core. It needs neither PyTorch nor a particular CPU: one abi3 wheel serves all."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "sparsegrad._core",
    sources=sorted(glob("csrc/**/*.c", recursive=True)),
    depends=sorted(glob("csrc/**/*.h", recursive=True) + glob("csrc/**/*.inc", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030F0000")],
    py_limited_api=True,
    # Without fused multiply-add, every CPU gives the same bits, which ranks rely on to agree.
    extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    libraries=["m"],
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp315"}})
