"""The hook in Lightning, Accelerate and Trainer. The scripts in frameworks/ do the training."""

import functools
import os
import re
import sys

import lightning
import pytest
import torch
import transformers

from loaders.imdb import imdb
from sparsegrad.integrations import lightning as for_lightning
from sparsegrad.integrations import transformers as for_trainer
from support.oracle import replay
from support.programs import ROOT, run, torchrun

DENSITY, STEPS = 0.05, 4  # as in frameworks/witness.py
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

in_each_framework = pytest.mark.parametrize("framework", ["lightning", "accelerate", "trainer"])
in_each_callback = pytest.mark.parametrize("framework", ["lightning", "trainer"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A framework's folder, with what its two ranks left there."""

    @functools.cache
    def after_two_ranks(framework):
        path = tmp_path_factory.mktemp(framework)
        torchrun(f"tests/full/frameworks/in_{framework}.py", path, env=OFFLINE)
        return path

    return after_two_ranks


@pytest.fixture(scope="module")
def seen(folder):
    """What each rank saw in a scenario."""

    def by_rank(framework, scenario, ranks=2):
        paths = [folder(framework) / f"seen-{rank}-of-{ranks}.pt" for rank in range(ranks)]
        if not paths[0].exists():
            script = f"tests/full/frameworks/in_{framework}.py"
            torchrun(script, folder(framework), ranks=ranks, env=OFFLINE)
        return [torch.load(path)[scenario] for path in paths]

    return by_rank


def mean_residual(ranks):
    return torch.stack([rank["residual"] for rank in ranks]).mean(0)


def saved_residual(state, key="all"):
    return torch.cat([owed.flatten() for owed in state[key]["residual"].values()])


def lightning_state(path):
    return torch.load(path, weights_only=True)["callbacks"]["SparsegradCallback"]


def assert_goes_on(rank, residual):
    assert torch.equal(rank["start"]["residual"], residual)
    assert (rank["start"]["steps"], rank["end"]["steps"]) == (STEPS, STEPS + 2)
    assert rank["start"]["has_waits"]


def assert_starts_blank(rank):
    assert not rank["start"]["residual"].any()
    assert (rank["start"]["steps"], rank["start"]["has_waits"]) == (0, False)


@in_each_framework
def test_each_optimizer_step_gets_one_sparse_gradient(seen, framework):
    first, second = seen(framework, "trained")
    assert first["steps"] == len(first["applied"]) == STEPS  # of two batches each
    k = round(DENSITY * len(first["weights"]))
    for gradient in first["applied"]:
        assert k / 2 < gradient.count_nonzero() <= k
    assert torch.equal(first["weights"], second["weights"])
    assert not torch.equal(first["residual"], second["residual"])


@in_each_framework
@pytest.mark.parametrize("scenario", ["trained", "scaled"])
def test_momentum_catches_up(seen, framework, scenario):
    rank = seen(framework, scenario)[0]
    run = {"start": rank["first_weights"], "sizes": rank["sizes"], "lr": 0.01, "momentum": 0.9}
    expected, plain = (replay(rank["applied"], longest_wait=n, **run) for n in (STEPS, 1))
    assert torch.allclose(rank["weights"], expected, atol=1e-6)
    assert not torch.allclose(rank["weights"], plain, atol=1e-4)


@in_each_framework
def test_a_changing_loss_scale_changes_nothing(seen, framework):
    for plain, scaled in zip(seen(framework, "trained"), seen(framework, "scaled"), strict=True):
        assert scaled["scale"] == 256 * 2**STEPS
        torch.testing.assert_close(scaled["residual"], plain["residual"])
        torch.testing.assert_close(scaled["weights"], plain["weights"])


@pytest.mark.parametrize(
    ("framework", "file", "read"),
    [
        ("lightning", "during_fit.ckpt", lightning_state),
        ("lightning", "after_fit.ckpt", lightning_state),
        ("lightning", "after_validate.ckpt", lightning_state),
        ("lightning", "never_fitted.ckpt", lightning_state),
        ("accelerate", "checkpoint/custom_checkpoint_0.pkl", torch.load),
        ("trainer", f"first/checkpoint-{STEPS}/sparsegrad.pt", torch.load),
    ],
)
def test_the_checkpoint_has_what_all_ranks_owe(folder, seen, framework, file, read):
    state = read(folder(framework) / file)
    assert state["steps"] == STEPS
    assert torch.equal(saved_residual(state), mean_residual(seen(framework, "trained")))


@in_each_framework
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_resume_brings_the_state_back(seen, framework, ranks):
    for rank in seen(framework, "resumed", ranks):
        assert_goes_on(rank, mean_residual(seen(framework, "trained")))


@in_each_callback
def test_training_again_keeps_each_ranks_residual(seen, framework):
    once, twice = seen(framework, "trained"), seen(framework, "trained_twice")
    for before, rank in zip(once, twice, strict=True):
        assert_goes_on(rank, before["residual"])


@in_each_callback
def test_a_dense_checkpoint_clears_an_earlier_residual(seen, framework):
    for rank in seen(framework, "resumed_from_dense"):
        assert_starts_blank(rank)


def test_lightning_runs_the_hook_under_manual_optimization(seen):
    first, second = seen("lightning", "manual")
    assert first["steps"] == STEPS
    assert first["residual"].any()
    assert torch.equal(first["weights"], second["weights"])


def test_lightning_gives_another_module_a_blank_state(seen):
    assert_starts_blank(seen("lightning", "another_module")[0])


def test_lightning_warns_when_freezing_drops_the_residual(seen):
    rank = seen("lightning", "frozen_between_fits")[0]
    assert_starts_blank(rank)
    assert any("without the last one's residual" in text for text in rank["warnings"])


def test_lightning_saves_when_one_rank_fails(folder, seen):
    state = lightning_state(folder("lightning") / "interrupted.ckpt")
    assert torch.equal(saved_residual(state, "rank0"), seen("lightning", "trained")[0]["residual"])


def test_accelerate_copies_rank_zeros_residual_if_given_the_state_itself(seen):
    saved = seen("accelerate", "trained")[0]["residual"]
    first, second = (
        r["start"]["residual"] for r in seen("accelerate", "state_registered_directly")
    )
    assert torch.equal(first, saved)
    # The sums in rank 0's share count only once, so rank 1 takes the other half alone.
    taken = second != 0
    assert torch.equal(second[taken], saved[taken])
    assert taken.sum() / saved.count_nonzero() == pytest.approx(0.5, abs=0.05)


def test_trainer_resumes_from_the_latest_checkpoint(seen):
    for rank in seen("trainer", "resumed_from_latest"):
        assert_goes_on(rank, mean_residual(seen("trainer", "trained")))


def test_trainer_warns_of_a_checkpoint_without_state(seen):
    warnings = seen("trainer", "resumed_from_dense")[0]["warnings"]
    assert any("has no sparsegrad.pt" in text for text in warnings)


def test_trainers_limits_on_checkpoints_cover_the_state(folder):
    assert len(list(folder("trainer").glob("first/**/sparsegrad*"))) == 1
    model_only = folder("trainer") / "model_only" / f"checkpoint-{STEPS}"
    assert (model_only / "model.safetensors").exists()
    assert not (model_only / "sparsegrad.pt").exists()


def test_lightning_without_ddp_is_refused():
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            pytest.fail("training began")

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1)])

    callbacks = [for_lightning.SparsegradCallback()]
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, barebones=True)
    with pytest.raises(RuntimeError, match=r"SingleDeviceStrategy.*strategy='ddp'"):
        trainer.fit(Module(), torch.utils.data.DataLoader([0]))


def test_trainer_without_ddp_is_refused(tmp_path):
    trainer = transformers.Trainer(
        torch.nn.Linear(1, 1),
        transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none"),
        train_dataset=[{"input": [0.0]}],
        callbacks=[for_trainer.SparsegradCallback()],
    )
    with pytest.raises(RuntimeError, match=r"runs a Linear.*torchrun"):
        trainer.train()


@pytest.mark.parametrize("module", [for_lightning, for_trainer])
def test_a_misspelt_option_is_refused_at_once(module):
    with pytest.raises(TypeError, match=r"no option 'densty'.*density"):
        module.SparsegradCallback(densty=0.1)


def test_sparsegrad_imports_no_framework():
    modules = run(sys.executable, "-c", "import sys, sparsegrad.integrations; print(*sys.modules)")
    assert not {"lightning", "accelerate", "transformers"} & set(modules.stdout.split())


@pytest.mark.parametrize(
    ("framework", "pattern", "read"),
    [("lightning", "**/*.ckpt", lightning_state), ("accelerate", "custom_*", torch.load)],
)
def test_the_small_examples_learn(tmp_path, framework, pattern, read):
    output = torchrun(f"examples/with_{framework}.py", "--output", tmp_path, env=OFFLINE).stdout
    assert float(re.search(r"training accuracy: (.*)%", output)[1]) > 80
    (checkpoint,) = tmp_path.glob(pattern)
    assert read(checkpoint)["steps"] == 3 * 64


def write_reviews(root):
    for split in ["train", "test"]:
        for label, word in [("neg", "bad"), ("pos", "good")]:
            folder = root / "aclImdb" / split / label
            folder.mkdir(parents=True)
            for number in range(16):
                (folder / f"{number}_5.txt").write_text(f"{word}<br />film")


def test_the_imdb_reader_labels_reviews_and_drops_line_breaks(tmp_path):
    write_reviews(tmp_path)
    for reviews in imdb(tmp_path):
        assert reviews == 16 * [("bad film", 0)] + 16 * [("good film", 1)]


def test_the_bert_example_runs(tmp_path):
    write_reviews(tmp_path)
    model, words = (
        tmp_path / "bert",
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "good", "film"],
    )
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    transformers.BertModel(config).save_pretrained(model)
    (model / "vocab.txt").write_text("\n".join(words))

    options = ["--data", tmp_path, "--model", model, "--output", tmp_path, "--max-steps", 2]
    assert "test accuracy" in torchrun("examples/with_trainer.py", *options, env=OFFLINE).stdout
    state = torch.load(tmp_path / "checkpoint-2" / "sparsegrad.pt")
    assert state["steps"] == 2
    assert saved_residual(state).any()


def test_the_bert_example_names_missing_data(tmp_path):
    script = ROOT / "examples" / "with_trainer.py"
    result = run(sys.executable, script, "--data", tmp_path, check=False, env=OFFLINE)
    assert result.returncode == 1
    assert f"unpack aclImdb_v1.tar.gz into {tmp_path}" in result.stderr
    assert "Traceback" not in result.stderr
