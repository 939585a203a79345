"""For Hugging Face's Trainer: `Trainer(..., callbacks=[SparsegradCallback(density=0.01)])`."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sparsegrad.ddp.hook import HookState, register
from sparsegrad.integrations import SAVE_TIMEOUT, checked_options

STATE_FILE = "sparsegrad.pt"


class SparsegradCallback(TrainerCallback):
    """Registers the hook when training begins, and keeps its state in each checkpoint's folder.

    It takes the options of `sparsegrad.register`, and finds the optimizer and the GradScaler.

    Attributes:
        state: The hook's state, from the start of `train` on.
    """

    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        self.state: HookState | None = None
        self._ddp: DistributedDataParallel | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer, resume_from, trial = _running_loop()
        ddp = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)  # if compiled
        if not isinstance(ddp, DistributedDataParallel):
            raise RuntimeError(
                "sparsegrad needs the model under DistributedDataParallel, but this Trainer runs a "
                f"{type(ddp).__name__}. Launch two or more processes with torchrun, without FSDP "
                "or DeepSpeed; on CPUs, also set use_cpu=True."
            )
        if self.state is None or ddp is not self._ddp:  # a second train() keeps model and hook
            found = {"optimizer": trainer.optimizer, "grad_scaler": trainer.accelerator.scaler}
            self.state, self._ddp = register(ddp, **(found | self._options)), ddp
        self._wait_for_everyone = trainer.accelerator.wait_for_everyone
        self._run_folder = Path(trainer._get_output_dir(trial))
        if resume_from is not None:
            _resume(self.state, Path(resume_from) / STATE_FILE)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.state is None or args.save_only_model:
            return
        full_state = self.state.full_state_dict(SAVE_TIMEOUT)
        folder = self._run_folder / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if args.should_save and folder.exists():  # save_total_limit can delete even the newest
            unfinished = folder / f"{STATE_FILE}.partial"
            torch.save(full_state, unfinished)
            unfinished.replace(folder / STATE_FILE)
        # Or a rank could go on to resume from this checkpoint before the file is there.
        self._wait_for_everyone()


def _running_loop() -> tuple[Trainer, str | None, Any]:
    """The Trainer that is calling us, the checkpoint that it resumes from, and its search trial.

    Callbacks are told none of them, and a path guessed from `output_dir` can be another run's.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_inner_training_loop":
            variables = frame.f_locals
            return variables["self"], variables["resume_from_checkpoint"], variables["trial"]
        frame = frame.f_back
    raise RuntimeError(
        "SparsegradCallback works only in Trainer's own training loop. In another loop, call "
        "sparsegrad.register on the DistributedDataParallel model."
    )


def _resume(state: HookState, path: Path) -> None:
    if path.exists():
        state.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        return
    warnings.warn(
        f"sparsegrad: {path.parent} has no {path.name}, so the residual starts at zero.",
        stacklevel=1,
    )
    state.reset()  # an earlier train() may have left a residual, which belongs to other weights
