"""The example scripts, on small data made here."""

import json
import math
import re
import statistics
from itertools import pairwise

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ablations
import options
import train
from loop import evaluate
from models.ncf import NCF
from models.resnet import resnet18
from objectives import RANKING
from records import read_run
from reproduction import papers, quality
from support import processes
from support.data import write_all
from support.programs import torchrun
from support.promises import assert_kept, assert_nothing_lost, assert_same_bits, trace
from tasks import TASKS

# The start of a long run, so that the rate stays high and there is one test.
BRIEFLY = "--steps 1000 --max-steps 16 --warmup 0 --batch-size 8 --lr 0.02"
# What else it takes for the loss to fall by half or more.
TO_LEARN = {
    "lstm-wikitext2": "--lr 4 --max-steps 40",
    "lstm-imdb": "--lr 1",
    "ncf-movielens": "--lr 0.05 --max-steps 32",
    "transformer-wikitext2": "--lr 0.01 --max-steps 24",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def pair():
    """train.py uses the default group, so it needs a world of its own."""
    pool = processes.Pool(2)
    yield pool
    pool.close()


def run_script(group, line):
    """The error message, if there is one."""
    try:
        train.train(options.parse_arguments(line.split()), torch.device("cpu"))
    except SystemExit as error:
        return error.code


def command(data, folder, task, more):
    return f"--task {task} --preset small --batch-size 3 --data {data} --output {folder} {more}"


def without_times(folder):
    lines = read_run(folder)[1]
    return [{k: v for k, v in line.items() if not k.endswith("seconds")} for line in lines]


def test_the_models_have_the_papers_sizes():
    with torch.device("meta"):
        models = resnet18(), NCF(138_493, 26_744)
    assert [sum(p.numel() for p in m.parameters()) for m in models] == [11_173_962, 31_832_577]


def assert_learnt(lines):
    assert statistics.fmean(line["loss"] for line in lines[-4:]) < 0.75 * lines[0]["loss"]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_and_is_scored(pair, data, tmp_path, task):
    more = f"{BRIEFLY} {TO_LEARN.get(task, '')}"
    assert not any(pair.run(2, run_script, command(data, tmp_path, task, more)))
    settings, lines = read_run(tmp_path)
    first, last = lines[0], lines[-1]
    assert (settings["task"], settings["ranks"], last["step"]) == (task, 2, len(lines))
    assert_learnt(lines)
    assert 0.0095 <= first["density"] <= 0.0101
    positive = ["loss", "residual_norm", "bytes", "compute_seconds", "exchange_seconds"]
    assert all(last[name] > 0 for name in [*positive, "selection_seconds"])
    assert last.keys() & {"accuracy", "perplexity", "hit_rate"}


@pytest.mark.parametrize(
    ("task", "method"),
    [
        ("resnet8-cifar10", "exdyna"),
        ("ncf-movielens", "powersgd"),
        ("lstm-wikitext2", "fp16"),
        ("transformer-wikitext2", "demo"),
        ("transformer-wikitext2", "diloco --inner-steps 2"),
        ("resnet8-cifar10", "diloco --inner-steps 2"),
    ],
)
def test_a_resumed_run_is_the_same_run(pair, data, tmp_path, task, method):
    def run(name, more=""):
        line = command(data, tmp_path / name, task, f"--method {method} --epochs 5 {more}")
        assert not any(pair.run(2, run_script, line))

    run("whole")
    run("parts", "--max-steps 3")
    with (tmp_path / "parts" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')  # as if killed after the checkpoint
    run("parts", "--resume")
    whole, parts = without_times(tmp_path / "whole"), without_times(tmp_path / "parts")
    assert len(whole) > 4
    assert whole[:2] + whole[3:] == parts[:2] + parts[3:]  # step 3 has one more test


def final_weights(group, line):
    arguments = options.parse_arguments(line.split())
    run = train.prepare(arguments, torch.device("cpu"))
    run.train(arguments.max_steps or run.task.steps)
    return torch.nn.utils.parameters_to_vector(run.task.model.parameters()).detach()


def test_demo_learns_alike_on_all_ranks_and_counts_packed_bytes(pair, data, tmp_path):
    more = f"{BRIEFLY} --method demo --demo-topk 3 --demo-chunk 1 --lr 0.004"
    line = command(data, tmp_path / "whole", "transformer-wikitext2", more)
    pair.run(2, final_weights, f"{line} --max-steps 1")
    settings, [only] = read_run(tmp_path / "whole")
    assert (only["density"], only["bytes"]) == (1, 2 * settings["parameters"])  # no positions

    line = f"{line} --demo-chunk 64 --max-steps 32 --output {tmp_path}"
    assert torch.equal(*pair.run(2, final_weights, line))
    lines = read_run(tmp_path)[1]
    assert_learnt(lines)
    # Chunks, by the bits of a position: 64 x 64, positions' 20 x 64, 10 words' and vectors'.
    chunks = {12: 24, 11: 1, 10: 1, 6: 28}
    assert lines[0]["bytes"] == math.ceil(sum(3 * n * (b + 16) for b, n in chunks.items()) / 8)


def test_demo_refuses_what_it_cannot_do(pair, data, tmp_path, capsys):
    line = command(data, tmp_path, "cnn-cifar10", "--method demo")
    assert "cannot train a CNN" in pair.run(2, run_script, line)[0]
    for option, message in [("--momentum", "has no --momentum"), ("--outer-lr", "method diloco")]:
        with pytest.raises(SystemExit):
            options.parse_arguments([*line.split(), option, "0"])
        assert message in capsys.readouterr().err


def test_diloco_with_one_inner_step_is_nesterov_sgd(pair, data, tmp_path):
    def weights(name, more):
        line = command(data, tmp_path / name, "lstm-imdb", f"--steps 4 --lr 0.2 {more}")
        return pair.run(2, final_weights, line)[0]

    diloco = weights("diloco", "--method diloco --inner-steps 1 --outer-lr 0.5")
    dense = weights("dense", "--method dense --momentum 0.9 --nesterov --lr 0.1")
    start = weights("start", "--method dense --lr 0")
    assert (diloco - dense).norm() < 0.02 * (start - dense).norm()  # bfloat16's error


def test_diloco_scores_only_what_the_ranks_have_agreed(pair, data, tmp_path):
    more = "--method diloco --inner-steps 3 --steps 7"
    line = command(data, tmp_path, "transformer-wikitext2", more)
    assert torch.equal(*pair.run(2, final_weights, line))
    settings, lines = read_run(tmp_path)
    sent = {line["step"]: line["bytes"] for line in lines if line["bytes"]}
    assert sent == dict.fromkeys([3, 6, 7], 2 * settings["parameters"])
    changed = [b["step"] for a, b in pairwise(lines) if a["perplexity"] != b["perplexity"]]
    assert changed == [3, 6, 7]


def test_a_runs_folder_is_never_overwritten(data, tmp_path):
    alone = processes.Pool(1)

    def error(more):
        line = command(data, tmp_path, "cnn-cifar10", f"--steps 1 {more}")
        return alone.run(1, run_script, line)[0]

    assert "has no --betas" in error("--betas 0 0.9")
    assert error("") is None
    assert "pass --resume" in error("")
    assert "has seed 0, not 1" in error("--resume --seed 1")
    (tmp_path / "checkpoint.pt").write_bytes(b"PK")
    assert "checkpoint.pt is damaged" in error("--resume")
    assert len(read_run(tmp_path)[1]) == 1
    alone.close()


def scores(group, data, task):
    torch.manual_seed(0)
    return evaluate(TASKS[task](data, True))


def test_each_test_example_counts_once_at_any_world_size(pool, pair, data):
    for task in ("cnn-cifar10", "lstm-wikitext2"):
        on_two, on_six = pair.run(2, scores, data, task), pool.run(6, scores, data, task)
        assert on_two[0] == on_two[1] == pytest.approx(on_six[5])
    assert pool.run(6, scores, data, "cnn-cifar10")[0] == {"accuracy": 0.1}  # ten labels, one image


def test_ranking_counts_ties_and_nan_against_the_rated_item():
    outputs = torch.zeros(4, 101)
    outputs[:2, 0], outputs[1, 1:3], outputs[3, 0] = 1, 2, math.nan
    found = RANKING.scores(outputs, None)
    assert found["hit_rate"].tolist() == [True, True, False, False]
    assert found["ndcg"].tolist() == [1, 0.5, 0, 0]


@pytest.mark.parametrize("name", sorted(ablations.ABLATIONS.keys() - {"spardl-no-in-procedure"}))
def test_the_ablations_keep_the_promises(pool, name):
    assert_kept(pool.run(3, trace, method=ablations.ABLATIONS[name]()))


def test_without_in_procedure_residuals_gradient_is_lost(pool):
    traces = pool.run(3, trace, method=ablations.NoInProcedureResiduals())
    assert_same_bits(traces)
    with pytest.raises(AssertionError, match="lost"):
        assert_nothing_lost(traces)


def test_without_the_second_stage_one_rank_searches_a_large_layer(pool):
    whole, cut = (pool.run(4, trace, method=m)[0] for m in (ablations.WholeLayers(), "deft"))
    assert whole.stats[-1].most_chosen > cut.stats[-1].most_chosen >= cut.stats[-1].selected / 4


def test_every_experiment_is_a_valid_command_with_a_folder_of_its_own():
    experiments = {*papers.EXPERIMENTS, *quality.EXPERIMENTS}
    parsed = {
        (str(options.parse_arguments([*e.words, "--data=.", "--output=."])), e.ranks, e.megabits)
        for e in experiments
    }
    assert len(parsed) == len({experiment.name for experiment in experiments})


def test_the_papers_preset_runs_under_torchrun(data, tmp_path):
    task = ["--task", "resnet18-cifar10", "--data", data, "--max-steps", 1, "--tensorboard"]
    result = torchrun("examples/train.py", *task, "--method", "deft", cwd=tmp_path)
    assert re.search(r"1/1 .*loss=\d.*density=0.01", result.stderr)
    assert re.search(r"entries selected +111,740", result.stdout)
    assert "test accuracy: 10.00%" in result.stdout
    [folder] = (tmp_path / "runs").iterdir()
    [loss] = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert loss.value == json.loads((folder / "metrics.jsonl").read_text())["loss"]


def test_the_demo_prints_both_runs():
    table = torchrun("examples/demo.py", "--steps", 5).stdout
    assert re.search(r"held-out loss +\d\.\d+ +\d\.\d+", table)
    assert re.search(r"bytes sent by a rank +[\d.]+MB +[\d.]+kB", table)


def test_diloco_learns_with_sparse_outer_steps():
    printed = torchrun("examples/diloco.py", "--rounds", 20, "--inner-steps", 2).stdout
    assert float(re.search(r"held-out loss: (\S+)", printed)[1]) < math.log(1000) - 1
    assert re.search(r"bytes sent by a rank: [\d.]+kB", printed)
