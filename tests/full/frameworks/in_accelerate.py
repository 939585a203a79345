from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from witness import (
    ACCUMULATED,
    FOLDER,
    OPTIONS,
    RANKS,
    STEPS,
    Witness,
    examples,
    network,
    run_scenarios,
)

import sparsegrad


class Run:
    def __init__(self, scaler=None, full_state=True):
        self.accelerator = accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=ACCUMULATED
        )
        accelerator.scaler = scaler  # Accelerate makes one only for a GPU
        self.witness = Witness(network())
        self.ddp, self.optimizer, self.loader = accelerator.prepare(
            self.witness.model, self.witness.sgd(), DataLoader(examples(), batch_size=4)
        )
        self.state = state = sparsegrad.register(
            self.ddp, self.optimizer, grad_scaler=accelerator.scaler, **OPTIONS
        )
        full = SimpleNamespace(
            state_dict=state.full_state_dict, load_state_dict=state.load_state_dict
        )
        accelerator.register_for_checkpointing(full if full_state else state)

    def train(self, steps):
        for inputs, labels in list(self.loader)[: steps * ACCUMULATED]:
            with self.accelerator.accumulate(self.ddp):
                loss = torch.nn.functional.cross_entropy(self.ddp(inputs), labels)
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self.witness.report(self.state)

    def save(self, name):
        self.accelerator.save_state(FOLDER / name)
        self.accelerator.wait_for_everyone()

    def load(self, name):
        self.accelerator.load_state(FOLDER / name)
        return self.witness.report(self.state)


def trained():
    run = Run()
    seen = run.train(STEPS)
    run.save("checkpoint")
    return seen


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=1)
    return Run(scaler).train(STEPS) | {"scale": scaler.get_scale()}


def resumed():
    run = Run()
    return {"start": run.load("checkpoint"), "end": run.train(2)}


def state_registered_directly():
    run = Run(full_state=False)
    run.train(STEPS)
    run.save("rank_zero_only")
    return {"start": Run(full_state=False).load("rank_zero_only")}


if RANKS == 2:
    run_scenarios(trained, scaled, resumed, state_registered_directly)
else:
    run_scenarios(resumed)
torch.distributed.destroy_process_group()
