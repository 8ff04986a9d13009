"""Puts our training loop in the place of Lightning's, on a real Trainer.

To Lightning, one batch is a whole optimizer step. So every counter, interval and hook of the
Trainer is in steps, and is the same on every layout. Lightning's own restart logic never runs.

tests/compat/test_lightning.py fails when the source of a method that is replaced here changes.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from pytorch_lightning.trainer.call import _call_callback_hooks, _call_lightning_module_hook
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from pytorch_lightning.utilities.data import sized_len

# Lightning's loop follows these attributes of the Trainer, while ours follows the config.
_FIXED_SETTINGS = ("max_steps", "max_epochs", "val_check_interval", "limit_train_batches")


class _EpochLoop(_TrainingEpochLoop):
    """Holds Lightning's counters of batches and steps. It is never run."""

    def __init__(self, trainer: pl.Trainer, steps_done: Callable[[], int]) -> None:
        super().__init__(trainer, trainer.min_steps, trainer.max_steps)
        self._steps_done = steps_done
        self.pretended_step: int | None = None

    @property
    def global_step(self) -> int:
        """Counts steps. With manual optimization, Lightning would count each optimizer's."""
        if self.pretended_step is not None:
            return self.pretended_step
        module = self.trainer.lightning_module
        if module is None or module.automatic_optimization:
            return super().global_step
        return self._steps_done()


class _Loop(_FitLoop):
    """What `trainer.fit` runs once everything is set up."""

    def __init__(
        self, trainer: pl.Trainer, train: Callable[[], None], train_loader: Callable[[], Any]
    ) -> None:
        super().__init__(trainer, trainer.min_epochs, trainer.max_epochs)
        self._train = train
        self._train_loader = train_loader
        self.fixed_settings = {name: getattr(trainer, name) for name in _FIXED_SETTINGS}

    def run(self) -> None:
        self.setup_data()
        self._train()

    def setup_data(self) -> None:
        """Sets `trainer.train_dataloader` and its length, without starting to read from it."""
        loader = self._train_loader()
        self._combined_loader = CombinedLoader(loader.as_trainer_attribute())
        self._last_train_dl_reload_epoch = self.trainer.current_epoch
        self.max_batches = sized_len(loader) or math.inf
        self.trainer.val_check_batch = self._steps_between_validations()
        self.fixed_settings["val_check_batch"] = self.trainer.val_check_batch

    def _steps_between_validations(self) -> float:
        interval = self.trainer.val_check_interval
        if isinstance(interval, int):
            return interval
        if self.max_batches == math.inf:
            return math.inf
        return max(1, int(self.max_batches * interval))


def _as_length(limit: int | None) -> float:
    if limit is None or limit < 0:
        return math.inf
    return limit


def replace_fit_loop(
    trainer: pl.Trainer,
    train: Callable[[], None],
    train_loader: Callable[[], Any],
    steps_done: Callable[[], int],
    epoch: int,
) -> None:
    """Makes `trainer.fit` call `train` in place of its loop, with its counters at our position."""
    epoch_loop = _EpochLoop(trainer, steps_done)
    step = steps_done()
    epoch_loop.batch_progress.total.increment_by(step)
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    epoch_loop._batches_that_stepped = step

    loop = _Loop(trainer, train, train_loader)
    loop.epoch_loop = epoch_loop
    loop.epoch_progress.increment_by(epoch)
    trainer.fit_loop = loop


@contextmanager
def counters_at(trainer: pl.Trainer, epoch: int, step: int) -> Iterator[None]:
    """Makes `current_epoch` and `global_step` read as they did earlier in the run."""
    epochs = trainer.fit_loop.epoch_progress.current
    epoch_loop = trainer.fit_loop.epoch_loop
    assert isinstance(epoch_loop, _EpochLoop)
    real_epoch = epochs.completed
    real_step = epoch_loop.pretended_step
    epochs.completed = epoch
    epoch_loop.pretended_step = step
    try:
        yield
    finally:
        epochs.completed = real_epoch
        epoch_loop.pretended_step = real_step


def forget_loaders(trainer: pl.Trainer) -> None:
    """Makes Lightning ask for the training loader now, and for the others when it needs them."""
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def batch_to_device(trainer: pl.Trainer, batch: Any) -> Any:
    """Converts a batch and moves it to the device, through the user's transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


class FitHooks:
    """Calls the user's hooks as Lightning's fit loop does, and keeps Lightning's counters.

    A hook runs on the callbacks first, and then on the module. The methods are listed in the
    order of a run.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer

    def call(self, hook: str, *args: Any) -> Any:
        """Calls a hook without counting anything. Returns what the module's hook returned."""
        _call_callback_hooks(self._trainer, hook, *args)
        return _call_lightning_module_hook(self._trainer, hook, *args)

    def profile(self, action: str) -> AbstractContextManager[Any]:
        """Returns a context that the Trainer's profiler times under that name."""
        return self._trainer.profiler.profile(action)  # type: ignore[attr-defined]

    # The run

    def prepare_training(self) -> None:
        """Does what Lightning does ahead of `on_train_start`: it sets up the validation data."""
        trainer = self._trainer
        trainer.fit_loop.reset()
        epoch_loop = trainer.fit_loop.epoch_loop
        if epoch_loop._should_check_val_epoch() and trainer.val_dataloaders is None:
            trainer.validating = True
            epoch_loop.val_loop.setup_data()
            trainer.training = True

    def take_ignored_change(self) -> str | None:
        """Returns the name of a Trainer attribute that a hook has changed to no effect, once.

        A hook may shorten the run. A length that it has raised is put back.
        """
        loop = self._trainer.fit_loop
        assert isinstance(loop, _Loop)
        for name, before in loop.fixed_settings.items():
            now = getattr(self._trainer, name)
            if now == before:
                continue
            if name not in ("max_steps", "max_epochs"):
                loop.fixed_settings[name] = now
                return name
            if _as_length(now) < _as_length(before):
                continue
            if name == "max_steps":
                loop.epoch_loop.max_steps = before
            else:
                loop.max_epochs = before
            return name
        return None

    def is_at_length(self, step: int, epoch: int) -> bool:
        """Returns whether the Trainer's own length is reached, which a hook may have lowered."""
        trainer = self._trainer
        return step >= _as_length(trainer.max_steps) or epoch >= _as_length(trainer.max_epochs)

    def training_is_done(self) -> bool:
        """Returns whether no further epoch may begin."""
        return self._trainer.fit_loop.done

    def stops_early(self) -> bool:
        """Returns `trainer.should_stop`, once `min_steps` and `min_epochs` allow it."""
        return self._trainer.should_stop and self._trainer.fit_loop._can_stop_early

    def may_take_a_step(self) -> bool:
        """Returns False once `max_steps` is reached, or the run stops early."""
        trainer = self._trainer
        if 0 <= trainer.max_steps <= trainer.global_step:
            return False
        return not self.stops_early()

    # An epoch's start

    def on_train_epoch_start(self) -> None:
        """Begins an epoch."""
        loop = self._trainer.fit_loop
        loop.setup_data()
        loop.epoch_progress.increment_ready()
        self.call("on_train_epoch_start")
        loop.epoch_progress.increment_started()
        loop.epoch_loop.reset()

    def continue_epoch(self, steps_done: int) -> None:
        """Goes on inside an epoch after a resume. Its start hooks have run already."""
        loop = self._trainer.fit_loop
        loop.epoch_progress.increment_ready()
        loop.epoch_progress.increment_started()
        loop.epoch_loop.reset()
        loop.epoch_loop.batch_progress.current.increment_by(steps_done)

    # A step

    def set_is_last_batch(self, is_last: bool) -> None:
        """Sets `trainer.is_last_batch`, which the batch transfer hooks may already read."""
        self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = is_last

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> bool:
        """Begins a step. Returns False if the module returned -1, to skip the rest of the epoch."""
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        progress.increment_ready()
        if self.call("on_train_batch_start", batch, batch_idx) == -1:
            progress.is_last_batch = True
            return False
        progress.increment_started()
        return True

    def optimizer_step(self, batch_idx: int, closure: Callable[[], Any]) -> None:
        """Calls the module's `optimizer_step`, which runs the closure, clips and updates."""
        trainer = self._trainer
        optimization = trainer.fit_loop.epoch_loop.automatic_optimization
        progress = optimization.optim_progress.optimizer.step
        optimizer = trainer.strategy._lightning_optimizers[0]
        progress.increment_ready()
        _call_lightning_module_hook(
            trainer, "optimizer_step", trainer.current_epoch, batch_idx, optimizer, closure
        )
        progress.increment_completed()

    def zero_grad(self, batch_idx: int) -> None:
        """Calls `on_before_zero_grad` and the module's `optimizer_zero_grad`."""
        optimization = self._trainer.fit_loop.epoch_loop.automatic_optimization
        optimizer = self._trainer.optimizers[0]
        optimization._on_before_zero_grad(optimizer)
        optimization._optimizer_zero_grad(batch_idx, optimizer)

    def manual_training_step(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Calls the `training_step` of a module with manual optimization."""
        by_name = OrderedDict(zip(("batch", "batch_idx"), arguments, strict=False))
        return self._trainer.fit_loop.epoch_loop.manual_optimization.run(by_name)

    def step_schedulers(self) -> None:
        """Steps the schedulers that are due and need no metric: after an epoch's last step, all."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        epoch_loop.batch_progress.increment_processed()
        epoch_loop._update_learning_rates("step", update_plateau_schedulers=False)
        if epoch_loop.batch_progress.is_last_batch:
            epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=False)

    def step_epoch_schedulers(self) -> None:
        """Does that for an epoch whose last step has already been taken."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        epoch_loop.batch_progress.is_last_batch = True
        epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=False)

    def on_train_batch_end(self, output: Any, batch: Any, batch_idx: int) -> None:
        """Ends a step."""
        self.call("on_train_batch_end", output, batch, batch_idx)
        self._trainer.fit_loop.epoch_loop.batch_progress.increment_completed()

    # After a step

    def validate(self) -> None:
        """Runs Lightning's own validation loop."""
        trainer = self._trainer
        trainer.validating = True
        trainer.lightning_module.on_validation_model_zero_grad()
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True

    def step_plateau_schedulers(self) -> None:
        """Steps the schedulers that follow a metric by steps. Call it last, once per step."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        epoch_loop._update_learning_rates("step", update_plateau_schedulers=True)
        epoch_loop._batches_that_stepped += 1  # the step that LearningRateMonitor logs under
        epoch_loop._save_loggers_on_train_batch_end()

    # An epoch's end

    def on_train_epoch_end(self) -> None:
        """Calls the hook on the module, and before that on the callbacks that monitor nothing."""
        trainer = self._trainer
        trainer.fit_loop.epoch_progress.increment_processed()
        _call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
        _call_lightning_module_hook(trainer, "on_train_epoch_end")

    def check_early_stopping(self) -> None:
        """Calls `on_train_epoch_end` on the callbacks for early stopping."""
        trainer = self._trainer
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, EarlyStopping) and not isinstance(callback, Checkpoint):
                callback.on_train_epoch_end(trainer, trainer.lightning_module)

    def complete_epoch(self) -> None:
        """Calls `on_train_epoch_end` on checkpoint callbacks, and steps plateau schedulers."""
        trainer = self._trainer
        for callback in trainer.checkpoint_callbacks:
            callback.on_train_epoch_end(trainer, trainer.lightning_module)
        epoch_loop = trainer.fit_loop.epoch_loop
        if epoch_loop.batch_progress.is_last_batch:
            epoch_loop._update_learning_rates("epoch", update_plateau_schedulers=True)
        trainer.fit_loop.epoch_progress.increment_completed()
