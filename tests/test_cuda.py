"""What is particular to the CUDA kernels. test_kernels.py and test_codec.py run on them too."""

import contextlib
import ctypes
import importlib.metadata
import math
import os
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sparsegrad
from sparsegrad import ops
from sparsegrad.ops import cpu, masked
from sparsegrad.ops.cuda import nvrtc
from sparsegrad.ops.interface import GRADIENT_DTYPES, Segment, as_table
from sparsegrad.ops.shares import masks
from support import processes
from support.audit import every_method
from support.cuda import DEVICES, KERNELS, PLACES, kernels_on, needs_gpu, shim_path, use_shim
from support.programs import ROOT, require, run
from support.promises import (
    SHAPES,
    Trace,
    assert_kept,
    assert_same_bits,
    bits,
    entries,
    layered,
    trace,
)
from support.ranks import ProcessRank, Weights, flat, wrap

pytestmark = pytest.mark.cuda
everywhere = pytest.mark.parametrize("place", PLACES)


def any_nvrtc():
    if torch.version.cuda:
        return nvrtc.load()
    files = importlib.metadata.files("nvidia-cuda-nvrtc")
    return ctypes.CDLL(next(f.locate() for f in files if f.name.startswith("libnvrtc.so")))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_spills(architecture):
    library, major, minor = any_nvrtc(), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    afresh = ["--no-cache"] * ((major.value, minor.value) >= (12, 9))  # a cache hit has no log
    cubin, log = nvrtc.compile_kernels(library, architecture, "--ptxas-options=--verbose", *afresh)
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    assert sorted(re.findall(rf"entry function '(\w+)' for '{architecture}'", log)) == sorted(
        KERNELS
    )
    assert re.findall(r"(\d+) bytes (?:spill|stack)", log) == ["0"] * 3 * len(KERNELS)


def sampled_positions(length):
    """Where csrc/cuda/select.cuh looks to estimate its floor."""
    i = torch.arange(min(8192, length // 8))
    stretch = length // len(i)
    return i * stretch + (i * 2654435761 % 2**32 >> 8) % stretch


@everywhere
@pytest.mark.parametrize("length", [4096, 70_001])
@pytest.mark.parametrize("bait", [0, 1000], ids=["floor too low", "floor too high"])
def test_inputs_that_fool_the_estimate(place, length, bait):
    values, sampled = torch.randint(-50, 50, [length]).float(), sampled_positions(length)
    values[sampled] = bait * (1 + torch.rand(len(sampled)))
    for k in (length // 100, length // 5):
        assert torch.equal(kernels_on(place).topk(values, k), cpu.topk(values, k))


@everywhere
@pytest.mark.parametrize("positions", [[1, 10], [-1, 2], [2, 2]])
def test_bad_positions_raise_and_write_nowhere_else(place, positions):
    residual = torch.ones(30)
    model = kernels_on(place).bind(residual, [torch.ones(10)], torch.tensor([(10, 10, 0, 0)]))
    with pytest.raises(ValueError, match="must ascend strictly, and lie in range"):
        model.write(torch.tensor(positions), torch.zeros(2))
    assert residual.sum() == 29
    assert model.measure()[0, 0] == 9


@needs_gpu
@pytest.mark.parametrize("density", [0.01, 0.001])
def test_110_million_entries_give_the_cpus_selection(density):
    n, length = 110_000_000, 1_100_000
    segments = as_table(
        [Segment(at, length, round(density * length), 0) for at in range(0, n, length)]
    )
    buffers, places = (torch.randn(n), torch.randn(n)), torch.tensor([(n, 0, 0, 0)])
    chosen = [
        kernels.bind(buffers[0].clone(), [buffers[1].clone()], places).select(segments, 0, 0.5)
        for kernels in (kernels_on("gpu"), cpu)
    ]
    assert torch.equal(*chosen)
    k = round(density * n)
    assert torch.equal(kernels_on("gpu").topk(buffers[0], k), cpu.topk(buffers[0], k))


@needs_gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    require("compute-sanitizer")
    tests = [ROOT / "tests" / name for name in ("test_kernels.py", "test_codec.py")]
    pytest_run = [sys.executable, "-m", "pytest", "-q", "-k", "gpu and not every_short", *tests]
    uncached = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or overruns hit the cache
    only_ours = [word for name in KERNELS for word in ("--kernel-name", f"kne={name}")]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", *only_ours, *pytest_run]
    assert " passed" in run(*command, env=uncached).stdout


# The hook, under real DDP.

PATHS = [
    pytest.param(("host", "kernels"), id="host"),
    *(
        pytest.param(("gpu", way), id=f"gpu-{way}", marks=needs_gpu)
        for way in ("kernels", "pytorch")
    ),
]


@pytest.fixture(params=PATHS)
def path(request):
    place, way = request.param
    return DEVICES[place], way, shim_path() if place == "host" else None


@contextlib.contextmanager
def taking(path):
    device, way, shim = path
    if shim:
        use_shim(shim)
        choice = mock.patch.object(ops, "for_device", return_value=ops.cuda)
    else:
        choice = mock.patch.dict(os.environ, SPARSEGRAD_CUDA=way)
    with choice:
        yield device


def with_a_bad_step(group, path, **options):
    with taking(path) as device:
        rank, result = ProcessRank(group, SHAPES, device=device, **options), Trace()
        for step in range(4):
            if step == 2:
                bad = torch.full([entries(SHAPES)], math.inf if rank.rank == 0 else 0)
                assert not rank.step(bad).isfinite().any()
            result.record(rank, layered(SHAPES, rank.rank, step))
    return result


@every_method
def test_the_promises_on_gloo(pool, path, method):
    traces, again = (pool.run(4, with_a_bad_step, path, method=method) for _ in range(2))
    assert_kept(traces)
    assert_same_bits([traces[0], again[0]])
    on_cpu = pool.run(4, trace, steps=4, method=method)[0]
    assert [s.selected for s in traces[0].stats] == [s.selected for s in on_cpu.stats]
    assert torch.allclose(torch.stack(traces[0].delivered), torch.stack(on_cpu.delivered), 0.01)


def by_default(group, path, gradients, shapes, **options):
    """With no method named. It checks where the selection ran, and on which implementation."""
    spy = mock.patch.object(masked, "select_among", wraps=masked.select_among)
    with taking(path) as device, spy as select_among:
        result = trace(group, gradients, shapes, steps=3, device=device, **options)
    expected = {"kernels": ops.cuda, "pytorch": ops.pytorch}[path[1]].bind, device
    assert {(call.args[0], call.args[1].device) for call in select_among.mock_calls} == {expected}
    return result


def assert_delivered_alike(ours, theirs):
    assert [s.rounds for s in ours.stats] == [s.rounds for s in theirs.stats]
    assert torch.equal(bits(ours.delivered), bits(theirs.delivered))


def with_empty_layers(shapes, rank, step):
    return layered(shapes, rank, step) * (torch.arange(entries(shapes)) // 48 % 70 == 0)


def in_one_share(shapes, rank, step):
    return layered(shapes, rank, step) * masks(2, 4)[0].has(torch.arange(entries(shapes)))


def all_zeros(shapes, rank, step):
    return torch.zeros(entries(shapes))


@pytest.mark.parametrize(
    ("ranks", "gradients"),
    [(1, layered), (2, layered), (3, with_empty_layers), (4, in_one_share), (2, all_zeros)],
)
def test_the_default_method_delivers_the_cpus_bits(pool, path, ranks, gradients):
    traces = pool.run(ranks, by_default, path, gradients, SHAPES)
    assert_kept(traces)
    assert_delivered_alike(traces[0], pool.run(ranks, trace, gradients, steps=3)[0])


@pytest.mark.parametrize("dtype", GRADIENT_DTYPES[1:], ids=str)
def test_the_default_method_on_16_bit_gradients(pool, path, dtype):
    traces = pool.run(3, by_default, path, layered, SHAPES, dtype=dtype)
    assert_kept(traces)
    assert_delivered_alike(traces[0], pool.run(3, trace, steps=3, dtype=dtype)[0])


@needs_gpu
def test_both_implementations_agree_on_layers_of_many_tiles(pool):
    shapes = [(3000, 1001), (77,), (1_000_003,), (300, 300)]
    kernels, plain = (
        pool.run(2, by_default, (DEVICES["gpu"], way, None), layered, shapes)
        for way in ("kernels", "pytorch")
    )
    assert_kept(kernels)
    assert_delivered_alike(kernels[0], plain[0])


def disagree(group, path):
    with taking(path) as device:
        rank = ProcessRank(group, SHAPES, device=device, density=0.01 * (1 + group.rank()))
        with pytest.raises(RuntimeError) as raised:
            rank.step(layered(SHAPES, rank.rank, 0))
    return str(raised.value)


def test_ranks_that_disagree_raise(pool, path):
    assert all("disagree on density" in message for message in pool.run(2, disagree, path))


def trained_weights(group, kind, settings, path=None):
    with taking(path) if path else contextlib.nullcontext("cpu") as device:
        # Off the default stream, which would hide a wrong order.
        side = torch.cuda.Stream() if torch.device(device).type == "cuda" else None
        with torch.cuda.stream(side) if side else contextlib.nullcontext():
            ddp = wrap(Weights(SHAPES).to(device), group)
            optimizer = kind(ddp.parameters(), lr=0.1, **settings)
            sparsegrad.register(ddp, optimizer, density=0.1)
            for step in range(6):
                optimizer.zero_grad()
                ddp(layered(SHAPES, group.rank(), step).to(device)).backward()
                optimizer.step()
            return flat(ddp.parameters()).cpu()


@pytest.mark.parametrize(
    "optimizer",
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})],
    ids=["SGD", "Adam"],
)
def test_training_catches_up_as_on_the_cpu(pool, path, optimizer):
    first, second = pool.run(2, trained_weights, *optimizer, path)
    assert torch.equal(first, second)
    assert torch.allclose(first, pool.run(2, trained_weights, *optimizer)[0], atol=1e-4)


def on_nccl(group, way, method):
    torch.cuda.set_device(group.rank())
    path = torch.device("cuda", group.rank()), way, None
    return with_a_bad_step(dist.new_group(backend="nccl"), path, method=method)


@pytest.mark.parametrize("way", ["kernels", "pytorch"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_promises_on_nccl(ranks, way):
    if torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    pool = processes.Pool(ranks)
    try:
        for method in ("auto", "deft", "exdyna", "spardl", "topk", "cltk", "threshold"):
            assert_kept(pool.run(ranks, on_nccl, way, method))
    finally:
        pool.close()
