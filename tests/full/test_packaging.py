"""A wheel, an sdist and a git URL each install, and train from outside the checkout."""

import shutil
import sys

import pytest

from support.programs import ROOT, require, run, torchrun

SCRIPT = """
import torch, sparsegrad
torch.distributed.init_process_group("gloo")
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 10))
optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1, momentum=0.9)
state = sparsegrad.register(ddp, optimizer, density=0.1)
for _ in range(100):
    optimizer.zero_grad()
    loss = ddp(torch.randn(32, 100)).square().mean()
    loss.backward()
    optimizer.step()
assert loss < 0.01 and state.stats.last.selected == 101
source = sparsegrad.ops.cuda.nvrtc.SOURCE
assert all((source.parent / name).is_file() for name in (source.name, "select.cuh", "../number.h"))
print(sparsegrad._core.__file__)
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    require("git")
    clone = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "--cached", cwd=ROOT).stdout.splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *command)
    run(sys.executable, "-m", "build", clone)  # builds the wheel from the sdist, without torch
    [wheel], [sdist] = clone.glob("dist/*-cp315-abi3-*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+file://{clone}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_trains(sources, kind, tmp_path, monkeypatch):
    target = tmp_path / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, sources[kind])
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(target))
    assert torchrun(tmp_path / "script.py", cwd=tmp_path).stdout.count(str(target)) == 2
