import contextlib
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader
from witness import (
    ACCUMULATED,
    FOLDER,
    OPTIONS,
    RANK,
    RANKS,
    STEPS,
    Witness,
    examples,
    network,
    run_scenarios,
)

from sparsegrad.integrations.lightning import SparsegradCallback

CHECKPOINT = FOLDER / "during_fit.ckpt"
LOADER = DataLoader(examples(), batch_size=4)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()
        self.witness = Witness(self.network)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.network(batch[0])

    def configure_optimizers(self):
        return self.witness.sgd()


class ManualModule(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Watched(SparsegradCallback):
    """Being a subclass, it also shows that the checkpoint's key does not follow the class."""

    def on_train_start(self, trainer, module):
        self.at_start = module.witness.report(self.state)


def new_trainer(*callbacks, steps=STEPS, accumulated=ACCUMULATED, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        callbacks=list(callbacks),
        max_steps=steps,
        accumulate_grad_batches=accumulated,
        limit_val_batches=1,
        enable_checkpointing=len(callbacks) > 1,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        **options,
    )


def fit(*callbacks, **options):
    module, sparse = Module(), Watched(**OPTIONS)
    trainer = new_trainer(sparse, *callbacks, **options)
    trainer.fit(module, LOADER)
    return trainer, module, sparse


def trained():
    trainer, module, sparse = fit(ModelCheckpoint(FOLDER, CHECKPOINT.stem, every_n_train_steps=2))
    trainer.save_checkpoint(FOLDER / "after_fit.ckpt")
    trainer.validate(module, LOADER, verbose=False)
    trainer.save_checkpoint(FOLDER / "after_validate.ckpt")
    return module.witness.report(sparse.state)


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=1)
    _, module, sparse = fit(plugins=[Float32WithScaler("16-mixed", "cpu", scaler)])
    return module.witness.report(sparse.state) | {"scale": scaler.get_scale()}


class Float32WithScaler(MixedPrecision):
    def forward_context(self):
        return contextlib.nullcontext()


def manual():
    module, sparse = ManualModule(), SparsegradCallback(**OPTIONS)
    new_trainer(sparse, accumulated=1).fit(module, LOADER)
    return module.witness.report(sparse.state)


def resumed():
    module, sparse = Module(), Watched(**OPTIONS)
    new_trainer(sparse, steps=STEPS + 2).fit(module, LOADER, ckpt_path=CHECKPOINT)
    return {"start": sparse.at_start, "end": module.witness.report(sparse.state)}


def validated_only():
    trainer = new_trainer(SparsegradCallback())
    trainer.validate(Module(), LOADER, ckpt_path=CHECKPOINT, verbose=False)
    trainer.save_checkpoint(FOLDER / "never_fitted.ckpt")


def trained_twice():
    trainer, module, sparse = fit()
    trainer.fit_loop.epoch_loop.max_steps = STEPS + 2
    trainer.fit(module, LOADER)
    return {"start": sparse.at_start, "end": module.witness.report(sparse.state)}


def resumed_from_dense():
    dense = new_trainer(steps=2)
    dense.fit(Module(), LOADER)
    dense.save_checkpoint(FOLDER / "dense.ckpt")
    _, module, sparse = fit()
    new_trainer(sparse).fit(module, LOADER, ckpt_path=FOLDER / "dense.ckpt")
    return {"start": sparse.at_start}


def another_module():
    _, _, sparse = fit()
    new_trainer(sparse).fit(Module(), LOADER)
    return {"start": sparse.at_start}


def frozen_between_fits():
    _, module, sparse = fit()
    module.network[0].requires_grad_(False).zero_grad()
    with warnings.catch_warnings(record=True) as caught:
        new_trainer(sparse).fit(module, LOADER)
    return {"start": sparse.at_start, "warnings": [str(one.message) for one in caught]}


class FailOnRankZero(lightning.Callback):
    def on_train_end(self, trainer, module):
        if RANK == 0:
            raise InterruptedError


def interrupted():
    with contextlib.suppress(InterruptedError):
        trainer, _, _ = fit(FailOnRankZero(), OnExceptionCheckpoint(FOLDER, "interrupted"))
        trainer.strategy.barrier()  # the one that ends rank 0's save_checkpoint


if RANKS == 2:
    run_scenarios(
        trained,
        scaled,
        manual,
        resumed,
        validated_only,
        trained_twice,
        resumed_from_dense,
        another_module,
        frozen_between_fits,
        interrupted,
    )
else:
    run_scenarios(resumed)
