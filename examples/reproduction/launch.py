"""Starting whichever runs and benchmarks have no results yet."""

import functools
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from reproduction.experiment import Experiment, Results

EXAMPLES = Path(__file__).parents[1]
BENCHMARKS = EXAMPLES.parent / "benchmarks"

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")])),
    # Or glibc gives large tensors back in each step, and a small model spends a third of its time
    # in page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}


@functools.cache
def can_limit_links() -> bool:
    """It takes Linux, iproute2 and rights that even root lacks in most containers."""
    nothing = [sys.executable, BENCHMARKS / "network.py", "--megabits=1", os.devnull]
    return subprocess.run(nothing, capture_output=True).returncode == 0


def run_experiments(experiments: Iterable[Experiment], results: Results, extra: list[str]) -> None:
    """A run that was cut short goes on from its checkpoint. `extra` is for `train.py`."""
    by_world = defaultdict(list)
    for one in dict.fromkeys(experiments):
        if not results.is_done(one) and (can_limit_links() or not one.megabits):
            folder = ["--output", str(results.folder / one.name), "--resume"]
            by_world[one.ranks, one.megabits].append([*one.words, *folder, *extra])
    for (ranks, megabits), runs in by_world.items():
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        if megabits:
            launcher = [
                str(BENCHMARKS / "network.py"),
                f"--ranks={ranks}",
                f"--megabits={megabits}",
            ]
        _python(*launcher, str(Path(__file__).with_name("worker.py")), json.dumps(runs))


def run_benchmark(name: str, arguments: Sequence[str], results: Results) -> str:
    """The tables that it prints, which are kept as `name`.md."""
    kept = results.folder / f"{name}.md"
    if not kept.exists():
        kept.write_bytes(_python(str(BENCHMARKS / f"{name}.py"), *arguments, capture=True))
    return kept.read_text()


def _python(*arguments: str, capture: bool = False) -> bytes:
    output = subprocess.PIPE if capture else None
    done = subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, stdout=output)
    if done.returncode:
        sys.exit("reproduce.py: stopped by the error above. It will go on from there.")
    return done.stdout
