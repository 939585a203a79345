"""The hook's memory beyond plain DDP, as Linux counts it."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsegrad
from sparsegrad import SparDL
from support import processes
from support.audit import METHODS, batch, loss_of, mlp

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")

WIDTH, LAYERS, DENSITY = 1600, 10, 0.05
M_MMAP_THRESHOLD = -3
ENTRIES = LAYERS * WIDTH * WIDTH


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def allocated():
    """Live bytes in C's heap and, at 64 a block, Python's. Resident size wanders with gaps."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return info.in_use + info.mapped + 64 * sys.getallocatedblocks()


def train(ddp, optimizer, steps, shape):
    for step in steps:
        optimizer.zero_grad()
        loss_of(ddp, batch(dist.get_rank(), step, shape)).backward()
        optimizer.step()


def peak(group, method):
    # Or glibc would hold on to freed gradients at random, with the hook and without.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)  # DDP at its leanest
    optimizer = torch.optim.SGD(ddp.parameters(), 1e-3)
    if method:
        sparsegrad.register(ddp, optimizer, method=method, density=DENSITY)
    train(ddp, optimizer, range(8), (4, WIDTH))
    return memory("VmHWM")


def peak_in_new_processes(method):
    pool = processes.Pool(2)
    try:
        return max(pool.run(2, peak, method))
    finally:
        pool.close()


@pytest.fixture(scope="module")
def plain_peak():
    return peak_in_new_processes(None)


@pytest.mark.parametrize(
    "method", ["auto", "deft", "exdyna", "cltk", "spardl", SparDL(2), SparDL(2, "bruck")], ids=str
)
def test_four_bytes_a_parameter_and_64_a_selected_entry(plain_peak, method):
    extra = peak_in_new_processes(method) - plain_peak
    print(f"{(extra - 4 * ENTRIES) / (DENSITY * ENTRIES):.0f} bytes a selected entry")
    assert extra <= 4 * ENTRIES + 64 * DENSITY * ENTRIES


def growth(group, method):
    ddp = DistributedDataParallel(mlp(), process_group=group, find_unused_parameters=True)
    optimizer = torch.optim.SGD(ddp.parameters(), 0.01, momentum=0.9)
    sparsegrad.register(ddp, optimizer, method=method, density=0.05)
    train(ddp, optimizer, range(500), (8, 12))  # until they fill PyTorch's log of 2,000 messages
    before = allocated()
    train(ddp, optimizer, range(500, 2500), (8, 12))
    return allocated() - before


@pytest.mark.parametrize("name", METHODS)
def test_it_is_flat_over_2000_steps(pool, name):
    grown = max(pool.run(2, growth, METHODS[name]))
    print(f"{grown} bytes")
    assert grown < 200_000  # a tensor a step would be 600 kB
