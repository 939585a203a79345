import warnings

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
from witness import ACCUMULATED, FOLDER, OPTIONS, RANKS, STEPS, Witness, examples, run_scenarios

from sparsegrad.integrations.transformers import SparsegradCallback

CONFIG = BertConfig(
    vocab_size=32,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=32,
    max_position_embeddings=16,
    num_labels=4,
)
TEXTS = [{"input_ids": (4 * x.abs()).long(), "labels": label} for x, label in examples()]


class Watched(SparsegradCallback):
    def on_train_begin(self, *args, **kwargs):
        super().on_train_begin(*args, **kwargs)
        self.at_start = self.witness.report(self.state)

    def report(self):
        return self.witness.report(self.state)


def new_trainer(output, steps=STEPS, **options):
    torch.manual_seed(0)
    model, sparse = BertForSequenceClassification(CONFIG), Watched(**OPTIONS)
    sparse.witness = Witness(model)
    arguments = TrainingArguments(
        output_dir=FOLDER / output,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=ACCUMULATED,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=2,
        save_total_limit=1,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    optimizers = (sparse.witness.sgd(), None)
    trainer = Trainer(
        model, arguments, train_dataset=TEXTS, optimizers=optimizers, callbacks=[sparse]
    )
    return trainer, sparse


def trained():
    trainer, sparse = new_trainer("first")
    trainer.train()
    return sparse.report()


def scaled():
    trainer, sparse = new_trainer("scaled")
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=1)
    trainer.accelerator.scaler = scaler  # Trainer makes one only for a GPU
    trainer.train()
    return sparse.report() | {"scale": scaler.get_scale()}


def resumed():
    """Into a folder that has another run's checkpoint of the same name."""
    output = f"elsewhere-{RANKS}"
    new_trainer(output, seed=1)[0].train()
    trainer, sparse = new_trainer(output, STEPS + 2, restore_callback_states_from_checkpoint=True)
    trainer.train(resume_from_checkpoint=str(FOLDER / "first" / f"checkpoint-{STEPS}"))
    return {"start": sparse.at_start, "end": sparse.report()}


def resumed_from_latest():
    trainer, sparse = new_trainer("latest")
    trainer.train()
    trainer.args.max_steps = STEPS + 2
    trainer.train(resume_from_checkpoint=True)
    return {"start": sparse.at_start, "end": sparse.report()}


def trained_twice():
    trainer, sparse = new_trainer("twice")
    trainer.train()
    trainer.args.max_steps = 2
    trainer.train()
    return {"start": sparse.at_start, "end": sparse.report()}


def resumed_from_dense():
    dense, sparse = new_trainer("dense", steps=2)
    dense.remove_callback(sparse)
    dense.train()
    dense.accelerator.wait_for_everyone()
    trainer, sparse = new_trainer("after_dense")
    trainer.train()
    with warnings.catch_warnings(record=True) as caught:
        trainer.train(resume_from_checkpoint=str(FOLDER / "dense" / "checkpoint-2"))
    return {"start": sparse.at_start, "warnings": [str(one.message) for one in caught]}


def model_only():
    new_trainer("model_only", save_only_model=True)[0].train()


if RANKS == 2:
    run_scenarios(
        trained, scaled, resumed, resumed_from_latest, trained_twice, resumed_from_dense, model_only
    )
else:
    run_scenarios(resumed)
torch.distributed.destroy_process_group()
