"""The CPython module: what it refuses, and that it lets other threads run."""

import os
import runpy
import subprocess
import sys
import threading

import pytest
import torch

import sparsegrad
from sparsegrad import _core
from sparsegrad.ops import cpu, plan
from sparsegrad.ops.cpu import raw
from sparsegrad.ops.interface import as_table

ONE_PIECE = torch.tensor([(10, 0, 0, 0)])


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


@pytest.mark.parametrize(
    ("residual", "bucket", "places", "message"),
    [
        (torch.ones(10).double(), torch.ones(10), ONE_PIECE, "expected float32"),
        (torch.ones(10), torch.ones(10).int(), ONE_PIECE, "bfloat16 or float16"),
        (torch.ones(20)[::2], torch.ones(10), ONE_PIECE, "contiguous"),
        (torch.ones(9), torch.ones(10), ONE_PIECE, "outside its buffer"),
        (torch.ones(10), torch.ones(10), ints(10, 0, 0, 1)[None], "outside its buffer"),
        (torch.ones(10), torch.ones(10), ints(5, -1, 0, 0)[None], "outside its buffer"),
        (torch.ones(10), torch.ones(10), ints(5, 0, 1, 0)[None], "out of range"),
        (torch.ones(10), torch.ones(10), ints(5, 0, 0)[None], "four columns"),
    ],
)
def test_bind_checks_its_buffers(residual, bucket, places, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        cpu.bind(residual, [bucket], places)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.take(ints(1, 10), torch.float32), "out of range"),
        (lambda m: m.add(ints(-1, 2), torch.ones(2)), "out of range"),
        (lambda m: m.write(ints(2, 2), torch.zeros(2)), "ascend"),
        (lambda m: m.deliver(ints(1, 2), torch.ones(3), 1), "one value for each"),
        (lambda m: m.read(ints(1).int()), "expected int64"),
        (lambda m: m.select(as_table([(5, 6, 1, 0)]), 0, 1.0), "outside the model"),
        (lambda m: m.select(as_table([(0, 3, 4, 0)]), 0, 1.0), "quota"),
        (lambda m: m.select(as_table([(0, 5, 1, 0), (4, 5, 1, 0)]), 0, 1.0), "overlap"),
        (lambda m: _core.measure(m.bound, raw(torch.ones(2).double())), "wrong length"),
        (lambda m: _core.accumulate(raw(torch.ones(10)), 1), "PyCapsule"),
        (lambda m: cpu.catch_up([m, m], ints(1), ints(2).int(), torch.ones(2, 7)), "the table"),
        (lambda m: cpu.catch_up([m, m], ints(10), ints(0).int(), torch.ones(1, 7)), "out of range"),
        (lambda m: plan.deft(ints(4), torch.ones(1), 5, [0]), "k must be"),
        (lambda m: plan.deft(ints(4), torch.tensor([torch.nan]), 2, [0]), "finite"),
        (lambda m: plan.coded_sizes(as_table([(0, 5, 1, 2)]), 2), "not a rank"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    residual, bucket = torch.ones(10), torch.ones(10)
    with pytest.raises((TypeError, ValueError), match=message):
        call(cpu.bind(residual, [bucket], ONE_PIECE))
    assert residual.eq(1).all()
    assert bucket.eq(1).all()


def test_a_bound_model_keeps_its_buffers_alive():
    model = cpu.bind(torch.full((10**6,), 2.0), [torch.ones(10**6)], ints(10**6, 0, 0, 0)[None])
    assert model.measure().tolist() == [[4e6, 2e6, 1e6]]


def test_the_gil_is_released():
    model = cpu.bind(torch.ones(10**6), [torch.ones(10**6)], ints(10**6, 0, 0, 0)[None])
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if the core lets it
    try:
        other.start()
        go.set()
        assert any(model.accumulate(1) or ran for _ in range(10_000))
    finally:
        sys.setswitchinterval(usual)
        other.join()


def import_with_isa(name):
    program = "from sparsegrad import _core; print(_core.isa())"
    environment = {**os.environ, "SPARSEGRAD_ISA": name}
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )


def test_the_module_says_what_would_run(capsys):
    runpy.run_module("sparsegrad", run_name="__main__")
    printed = capsys.readouterr().out
    assert all(part in printed for part in (sparsegrad.__version__, _core.isa(), "CUDA tensors: "))


def test_the_environment_forces_an_instruction_set():
    assert import_with_isa("portable").stdout.strip() == "portable"
    assert "SPARSEGRAD_ISA must be one of" in import_with_isa("mmx").stderr
