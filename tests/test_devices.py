"""Every method on a pretend GPU: no tensor strays, and little comes to the host."""

import pytest
import torch

from sparsegrad import ExDyna, ops
from sparsegrad.core.delays import Delays
from sparsegrad.core.residual import Residual
from sparsegrad.ops import cpu, cuda, plan
from sparsegrad.ops.cuda import driver
from sparsegrad.optimizers.catchup import CatchUp, Rule, Stepped
from support import threads
from support.audit import every_method
from support.cuda import kernels_on
from support.pretend import CPU, GPU, Pretending, is_on_gpu
from support.promises import SHAPES, assert_same_bits, bits, layered, trace
from support.ranks import AveragerRank

RANKS, STEPS = 4, 3


@pytest.fixture(params=["pytorch", pytest.param("kernels", marks=pytest.mark.cuda)])
def backend(request, monkeypatch):
    def raw(tensor):
        assert not is_on_gpu(tensor), "the C core was given a tensor on the GPU"
        return torch.to_dlpack(tensor)

    for module in (cpu, cuda.flat, plan):
        monkeypatch.setattr(module, "raw", raw)
    monkeypatch.setenv("SPARSEGRAD_CUDA", request.param)
    if request.param == "kernels":
        kernels_on("host")
    return ops.for_device(GPU)


with_kernels = pytest.mark.parametrize(
    "backend", [pytest.param("kernels", marks=pytest.mark.cuda)], indirect=True
)


def on_pretend_gpu(exchange, wire, shapes=SHAPES, **options):
    """The gradients delivered, and the last step's waits. Messages travel on the device `wire`."""
    exchange._device, delivered = wire, []
    with Pretending() as mode:
        rank = AveragerRank(exchange, shapes, device=GPU, **options)
        for step in range(STEPS):
            gradient = layered(shapes, rank.rank, step).to(GPU)
            mode.waits.clear()
            result = rank.step(gradient)
            waits = list(mode.waits)
            delivered.append(result.cpu())
    return delivered, waits


@every_method
@pytest.mark.parametrize("wire", [GPU, CPU], ids=["as on NCCL", "as on Gloo"])
def test_it_delivers_the_same_as_on_the_cpu_with_no_dense_copy(backend, wire, method):
    expected = threads.run(RANKS, trace, steps=STEPS, method=method)
    assert_same_bits(expected)
    for delivered, waits in threads.run(RANKS, on_pretend_gpu, wire, method=method):
        assert torch.equal(bits(delivered), bits(expected[0].delivered))
        values_sent = expected[0].stats[-1].selected * (wire == CPU)
        assert max(waits) <= max(values_sent, ExDyna().blocks)  # which has a load for each


@with_kernels
def test_deft_waits_twice_and_launches_as_often_for_any_number_of_layers(backend, monkeypatch):
    launches, launch = [], driver.Program.launch
    monkeypatch.setattr(
        driver.Program, "launch", lambda *args: (launches.append(args[1]), launch(*args))
    )
    counts = []
    for layers in (2, 60):
        launches.clear()
        for _, waits in threads.run(
            3, on_pretend_gpu, GPU, [(6000 // layers,)] * layers, method="deft"
        ):
            assert len(waits) == 2
        counts.append(len(launches))
    assert counts[0] == counts[1]


def caught_up(device, kinds):
    """One layer is left out, and the others have different rules."""
    torch.manual_seed(0)
    tensors = [[torch.rand(size).to(device) for _ in range(kinds)] for size in (50, 30, 70)]
    residual = Residual({str(i): layer[0] for i, layer in enumerate(tensors)}, device)
    waits, catch_up = Delays(residual), CatchUp(residual)
    layers = {i: Stepped(Rule(0.9, 0.1 + i, 0.99, 1e-8), tensors[i]) for i in (0, 2)}
    chosen = [torch.arange(0, 150, stride).to(device) for stride in (7, 5, 3)]
    return tensors, lambda: [catch_up.apply(waits.advance(c, 0.1), layers) for c in chosen]


@pytest.mark.parametrize("kinds", [2, 3], ids=["SGD", "Adam"])
def test_catching_up(backend, kinds):
    expected, run = caught_up(CPU, kinds)
    run()
    with Pretending() as mode:
        tensors, run = caught_up(GPU, kinds)
        mode.waits.clear()
        run()
        assert backend is ops.pytorch or not mode.waits
    for ours, theirs in zip(tensors, expected, strict=True):
        assert all(map(torch.equal, ours, theirs, strict=False))


def test_the_pretend_gpu_refuses_what_a_real_one_does():
    with Pretending(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=GPU)[:1] + torch.ones(1)


def test_cuda_tensors_take_plain_pytorch_unless_told(monkeypatch):
    monkeypatch.delenv("SPARSEGRAD_CUDA", raising=False)
    assert ops.for_device(GPU) is ops.pytorch
    monkeypatch.setenv("SPARSEGRAD_CUDA", "yes")
    with pytest.raises(ValueError, match="kernels or pytorch, got 'yes'"):
        ops.for_device(GPU)
