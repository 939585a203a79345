"""Running the project's scripts and C programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = sorted(path for path in (ROOT / "csrc").rglob("*.c") if path.name != "module.c")
C_FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", f"-I{ROOT / 'csrc'}"]


def run(*command, check=True, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert not (check and result.returncode), result.stdout[-3000:] + result.stderr[-6000:]
    return result


def torchrun(script, *arguments, ranks=2, **options):
    launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return run(sys.executable, *launch, ROOT / script, *arguments, **options)


def require(*tools):
    """CI installs every tool, so there a missing one is a failure."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")
