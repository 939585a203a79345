"""For Lightning: `Trainer(strategy="ddp", callbacks=[SparsegradCallback(density=0.01)])`."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from sparsegrad.ddp.hook import HookState, register
from sparsegrad.integrations import SAVE_TIMEOUT, checked_options


class SparsegradCallback(Callback):
    """Registers the hook when fitting starts, and keeps its state in Lightning's checkpoints.

    It takes the options of `sparsegrad.register`, and finds the optimizers and the GradScaler.

    Attributes:
        state: The hook's state, from the start of `fit` on.
    """

    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        self.state: HookState | None = None
        self._module: LightningModule | None = None
        self._loaded: dict[str, Any] = {}  # a checkpoint is read before there is a DDP model
        self._interrupted = False

    @property
    def state_key(self) -> str:
        return "SparsegradCallback"  # the default is the class's name, which a subclass changes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._interrupted = False
        if pl_module is not self._module:
            self._module, self.state, self._loaded = pl_module, None, {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ddp = trainer.strategy.model
        if not isinstance(ddp, DistributedDataParallel):
            raise RuntimeError(
                "sparsegrad needs the model under DistributedDataParallel, but this Trainer uses "
                f"{type(trainer.strategy).__name__}. Pass it strategy='ddp'."
            )
        found: dict[str, Any] = {
            "optimizer": trainer.optimizers,
            "grad_scaler": getattr(trainer.precision_plugin, "scaler", None),
        }
        state = register(ddp, **(found | self._options))
        if self._loaded:
            state.load_state_dict(self._loaded)
        elif self.state is not None:  # each fit wraps the module anew
            try:
                state.load_state_dict(self.state.state_dict())
            except ValueError as error:  # such as after freezing a layer
                warnings.warn(
                    f"sparsegrad: this fit starts without the last one's residual: {error}",
                    stacklevel=1,
                )
        self.state, self._loaded = state, {}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._interrupted = True

    def state_dict(self) -> dict[str, Any]:
        if self.state is None:
            return self._loaded
        if self._interrupted:  # the other ranks may never come, and the checkpoint must be written
            return self.state.state_dict()
        return self.state.full_state_dict(SAVE_TIMEOUT)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The weights are replaced even by a checkpoint for which load_state_dict is not called.
        self.state, self._loaded = None, {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state, self._loaded = None, state_dict
