"""The C core, built without Python."""

import platform
import re

import pytest

from support.programs import C_FLAGS, CORE, ROOT, require, run


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, test_kernels.py runs NEON")
def test_neon_agrees_with_portable_c(tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    sources, program = [ROOT / "tests/c/compare_isas.c", *CORE], tmp_path / "compare"
    strict = ["-Wall", "-Wextra", "-Werror"]
    run("aarch64-linux-gnu-gcc", *C_FLAGS, *strict, "-static", *sources, "-lm", "-o", program)
    assert run("qemu-aarch64", program).stdout.split() == ["neon"]


def test_the_core_calls_nothing_that_allocates(tmp_path):
    require("cc", "nm")
    run("cc", *C_FLAGS, "-O0", "-r", *CORE, "-o", tmp_path / "core.o")
    called = set(re.findall(r"U _*(\w+)", run("nm", "-u", tmp_path / "core.o").stdout))
    assert "strcmp" in called
    libc = r"mem\w+|strcmp|sqrtf?|llround|copysignf|fe[gs]etenv"
    harmless = rf"{libc}|cpu_\w+|stack_chk_\w+|popcount\w+|GLOBAL_\w+"
    assert {name for name in called if not re.fullmatch(harmless, name)} == set()
