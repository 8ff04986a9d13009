"""Knows which hooks the user's module and callbacks have.

Several things are done only where a hook could notice the difference, because they cost time.
"""

from functools import cached_property

import pytorch_lightning as pl
from pytorch_lightning import callbacks as shipped
from pytorch_lightning.utilities.model_helpers import is_overridden

# Lightning's own callbacks that read neither a step's batch nor the values that it logged.
IGNORES_STEP_OUTPUT = (
    shipped.ProgressBar,
    shipped.WeightAveraging,
    shipped.DeviceStatsMonitor,
    shipped.Timer,
    shipped.ModelCheckpoint,
)
_LEAVES_DATA_ALONE = (*IGNORES_STEP_OUTPUT, shipped.EarlyStopping, shipped.LearningRateMonitor)

_AFTER_BACKWARD = ("backward", "on_after_backward")
_AFTER_FORWARD = (
    "on_before_backward",
    *_AFTER_BACKWARD,
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "lr_scheduler_step",
    "on_train_batch_end",
)
_BETWEEN_EPOCHS = (
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_validation_epoch_end",
    "on_validation_end",
)


class UserHooks:
    """Ask it only inside `trainer.fit`, when the module's `configure_callbacks` has run."""

    def __init__(self, module: pl.LightningModule) -> None:
        self._module = module

    def callbacks(self) -> list[pl.Callback]:
        """Returns the Trainer's callbacks, less our own."""
        callbacks: list[pl.Callback] = self._module.trainer.callbacks  # type: ignore[attr-defined]
        return [each for each in callbacks if not type(each).__module__.startswith("trainer_app.")]

    def has(self, hook: str, ignoring: tuple[type, ...] = ()) -> bool:
        """Returns whether the module, or a callback of another class than those, has that hook."""
        if is_overridden(hook, self._module):
            return True
        if not hasattr(pl.Callback, hook):
            return False
        callbacks = [each for each in self.callbacks() if not isinstance(each, ignoring)]
        return any(is_overridden(hook, callback, pl.Callback) for callback in callbacks)

    @cached_property
    def reads_step_output(self) -> bool:
        """Whether an `on_train_batch_end` may look at the step's batch or its values."""
        return self.has("on_train_batch_end", ignoring=IGNORES_STEP_OUTPUT)

    @cached_property
    def reads_metrics_each_step(self) -> bool:
        """Whether a hook or a scheduler may steer by the logged values after every step."""
        schedulers = self._module.trainer.lr_scheduler_configs
        has_plateau = any(each.reduce_on_plateau and each.interval == "step" for each in schedulers)
        return has_plateau or self.reads_step_output

    @cached_property
    def reads_gradients_in_backward(self) -> bool:
        """Whether a hook may look at the gradients right after a backward pass."""
        return any(map(self.has, _AFTER_BACKWARD))

    @cached_property
    def may_stop_late_in_step(self) -> bool:
        """Whether a hook may set `trainer.should_stop` after the step's last forward pass."""
        return any(map(self.has, _AFTER_FORWARD))

    @cached_property
    def has_optimizer_step(self) -> bool:
        """Whether the module has its own `optimizer_step`, which may call the closure itself."""
        return is_overridden("optimizer_step", self._module)

    @property
    def may_change_weights_at_end(self) -> bool:
        """Whether there is an `on_train_end`. WeightAveraging saves its average anyway."""
        return self.has("on_train_end", ignoring=(shipped.WeightAveraging, shipped.ProgressBar))

    @property
    def may_change_data(self) -> bool:
        """Whether a hook between epochs may alter a data set, unseen by workers that persist."""
        if is_overridden("configure_callbacks", self._module):
            return True
        return any(self.has(hook, ignoring=_LEAVES_DATA_ALONE) for hook in _BETWEEN_EPOCHS)
