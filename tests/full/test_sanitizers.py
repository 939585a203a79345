"""The C code under AddressSanitizer and UndefinedBehaviorSanitizer, with every error fatal."""

import os
import re
import shutil
import sys
from pathlib import Path
from sysconfig import get_path

import pytest

from support.programs import C_FLAGS, CORE, ROOT, require, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads a library as Linux does")

SANITIZE = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FUZZ_RUNS = 100_000

# Ranks are threads in all of these: a sanitized process is slow to start.
TESTS = [
    "test_kernels.py",
    "test_threads.py",
    "test_codec.py",
    "test_parcels.py",
    "test_topk.py",
    "test_module.py",
    "test_deft.py::test_segments_tile_the_model_and_quotas_sum_to_k",
    "test_deft.py::test_quotas_follow_the_norms_and_a_full_layer_passes_its_surplus_on",
    "test_deft.py::test_with_too_few_to_go_round_the_largest_norms_win",
    "test_deft.py::test_no_rank_gets_much_more_than_its_share",
    "test_deft.py::test_bins_follow_the_order_of_the_owners",
    "test_exdyna.py::test_no_run_of_blocks_exceeds_its_share_by_more_than_a_block",
    "test_promises.py::test_the_plain_pytorch_operations_deliver_the_same",  # every method's steps
]
# For time: one kind of input at every short length, and no test that starts a process.
SUBSET = "(random or not test_every_short_length) and not test_the_environment_forces"

# pytest runs in the process that names its module, so it cannot be testing another.
PYTEST = """
import sys, pytest
from sparsegrad import _core
print(_core.__file__, flush=True)
sys.exit(pytest.main(sys.argv[1:]))
"""

READ_PAST_THE_END = """
import torch
from sparsegrad.ops import cpu
values = torch.ones(128)
values.untyped_storage().resize_(4 * 127)
cpu.topk(values, 1)
"""

HUGE_BUT_EMPTY = """
import torch
from sparsegrad.ops import cpu
values = torch.empty(0, 1, 1).expand(0, 2**62, 2**62)
print(cpu.count_reaching(values, torch.zeros(1)).item())
"""


def clang_library(*names):
    for name in names:
        path = Path(run("clang", f"-print-file-name={name}").stdout.strip())
        if path.is_absolute():
            return str(path)
    pytest.fail(f"clang has no {names[0]}: install its runtime libraries")


@pytest.fixture(scope="module")
def sanitized_core(tmp_path_factory):
    """The module, in a copy of the package."""
    require("clang")
    package = tmp_path_factory.mktemp("sanitized") / "sparsegrad"
    shutil.copytree(ROOT / "sparsegrad", package, ignore=shutil.ignore_patterns("*.so"))
    core = package / "_core.abi3.so"
    python = ["-isystem", get_path("include"), "-DPy_LIMITED_API=0x030F0000"]
    shared = ["-fPIC", "-shared", "-shared-libsan"]
    sources = [ROOT / "csrc/module.c", *CORE]
    run("clang", *C_FLAGS, *SANITIZE, *python, *shared, *sources, "-lm", "-o", core)
    return core


@pytest.fixture(scope="module")
def sanitized_python(sanitized_core):
    """Runs a program that imports the copy."""
    asan = clang_library("libclang_rt.asan.so", f"libclang_rt.asan-{os.uname().machine}.so")
    environment = {
        **os.environ,
        # Without the C++ library loaded at the start, ASan dies at PyTorch's first exception.
        "LD_PRELOAD": f"{asan} {clang_library('libstdc++.so.6')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and PyTorch do not free everything at exit
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # ASan cannot see inside Python's own pools
        "PYTHONPATH": str(sanitized_core.parents[1]),
    }

    def python(program, *arguments, check=True):
        options = {"cwd": sanitized_core.parents[1], "env": environment, "check": check}
        return run(sys.executable, "-c", program, *arguments, **options)

    return python


def test_the_copy_has_both_sanitizers_and_neither_recovers(sanitized_core):
    require("nm")
    handlers = set(
        re.findall(r"__(?:asan_report|ubsan_handle)_\w+", run("nm", sanitized_core).stdout)
    )
    assert {"__asan_report_store8", "__ubsan_handle_add_overflow_abort"} <= handlers
    assert not {"__asan_report_store8_noabort", "__ubsan_handle_add_overflow"} & handlers


def test_a_read_past_a_tensor_is_caught(sanitized_python):
    result = sanitized_python(READ_PAST_THE_END, check=False)
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "508-byte region" in result.stderr


def test_the_tests_of_the_core_run_clean(sanitized_core, sanitized_python):
    # Capturing file descriptors would swallow a sanitizer's report.
    options = ["-q", "--capture=sys", "-p", "no:cacheprovider", "-k", SUBSET, "-m", "not cuda"]
    result = sanitized_python(PYTEST, *options, *(ROOT / "tests" / test for test in TESTS))
    loaded, *_, summary = result.stdout.splitlines()
    assert Path(loaded).samefile(sanitized_core)
    assert "passed" in summary
    assert "skipped" not in summary


def test_an_empty_tensors_other_extents_do_not_overflow(sanitized_python):
    assert sanitized_python(HUGE_BUT_EMPTY).stdout.strip() == "0"


@pytest.mark.parametrize("target", ["fuzz_decode", "fuzz_parcel"])
def test_the_decoders_survive_fuzzing(tmp_path, target):
    require("clang")
    sources = [ROOT / f"tests/c/{target}.c", *CORE]
    strict, fuzzer = ["-Wall", "-Wextra", "-Werror"], tmp_path / target
    run("clang", *C_FLAGS, *SANITIZE, "-fsanitize=fuzzer", *strict, *sources, "-lm", "-o", fuzzer)
    options = ["-seed=1", f"-runs={FUZZ_RUNS}", "-max_len=1024", "-len_control=0", "-timeout=60"]
    assert f"Done {FUZZ_RUNS} runs" in run(fuzzer, *options, cwd=tmp_path).stderr
