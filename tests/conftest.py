import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("support")

from sparsegrad import _core, ops  # noqa: E402
from support import cuda, processes, threads  # noqa: E402

MOST_PROCESSES = 6

torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def pool():
    pool = processes.Pool(MOST_PROCESSES)
    yield pool
    pool.close()


@pytest.fixture
def world(pool):
    """Runs a function on real Gloo processes, or on threads where there would be too many."""

    def run(ranks, function, *args, **kwargs):
        runner = pool.run if ranks <= MOST_PROCESSES else threads.run
        return runner(ranks, function, *args, **kwargs)

    return run


@pytest.fixture(params=[*ops.cpu.supported_isas(), *cuda.PLACES])
def kernels(request):
    """The operations on each instruction set of this CPU, and on the CUDA kernels."""
    if request.param in cuda.DEVICES:
        yield cuda.kernels_on(request.param)
        return
    usual = _core.isa()
    ops.cpu.use_isa(request.param)
    yield ops.cpu
    ops.cpu.use_isa(usual)
