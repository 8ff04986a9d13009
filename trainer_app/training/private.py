"""Every private part of Lightning, torchmetrics and torch that training relies on.

tests/training/test_private.py fails when one moves.

To Lightning, a batch is a whole optimizer step: the strategy runs its microbatches. So every counter, interval and
hook of the Trainer is in steps, and is the same on every layout. The loops below only hand control to a `Driver`
between steps, and never enter Lightning's own restart logic.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
import torch._dynamo  # optimizers import it lazily: pay once, before the ranks are forked
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop
from pytorch_lightning.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from pytorch_lightning.trainer import call
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from trainer_app.data.steps import Position, StepSource


class Driver(Protocol):
    ends_again: bool  # the run has no step left, and is started only to run its end

    @property
    def position(self) -> Position: ...
    def steps(self) -> StepSource: ...
    def reload_if_due(self) -> None: ...
    def starting_epoch(self) -> AbstractContextManager[None]: ...
    def wrap_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]: ...
    def batches(self) -> Iterator[tuple[Any, bool]]:
        """For each step left in the epoch, its first microbatch and whether it is the last."""

    def after_step(self) -> None: ...
    def between_steps(self) -> None: ...
    def after_epoch(self, whole: bool) -> None: ...


class _Fetcher:
    """Lightning's fetcher reads ahead, and starts before a checkpoint is restored."""

    def __init__(self, batches: Iterator[tuple[Any, bool]]) -> None:
        self.batches, self.done = batches, False

    def __next__(self) -> tuple[Any, int, int]:
        self.done = True
        batch, self.done = next(self.batches)
        return batch, 0, 0


class _EpochLoop(_TrainingEpochLoop):
    driver: Driver
    fetcher: _Fetcher
    step_override: int | None = None
    _takes_index: bool | None = None

    @property
    def global_step(self) -> int:
        """Lightning would count each optimizer of a module with manual optimization."""
        if self.step_override is not None:
            return self.step_override
        module = self.trainer.lightning_module
        return (
            super().global_step
            if module is None or module.automatic_optimization
            else self.driver.position.step
        )

    def run(self, data_fetcher: Any) -> None:
        self.fetcher = _Fetcher(self.driver.batches())
        super().run(self.fetcher)  # type: ignore[arg-type]

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.increment_by(self.driver.position.index)

    def on_run_start(self, data_fetcher: Any) -> None:
        pass

    def _broadcast_sigterm_tensor(self) -> None:
        pass

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return False

    def _num_ready_batches_reached(self) -> bool:
        return self.batch_progress.is_last_batch

    def _build_kwargs(self, kwargs: Any, batch: Any, batch_idx: int) -> Any:
        """Lightning reads the signature of `training_step` at every step."""
        if self._takes_index is None:
            self._takes_index = "batch_idx" in super()._build_kwargs(kwargs, batch, batch_idx)
        return {"batch": batch, "batch_idx": batch_idx} if self._takes_index else {"batch": batch}

    def on_advance_end(self, data_fetcher: Any) -> None:
        self.driver.after_step()
        super().on_advance_end(data_fetcher)
        if not self.batch_progress.is_last_batch:
            self.driver.between_steps()


class _Loop(_FitLoop):
    epoch_loop: _EpochLoop

    @property
    def skip(self) -> bool:
        return super().skip and not self.epoch_loop.driver.ends_again

    def setup_data(self) -> None:
        steps = self.epoch_loop.driver.steps()
        self._combined_loader, self._last_train_dl_reload_epoch = (
            CombinedLoader(steps),
            self.trainer.current_epoch,
        )
        self.max_batches = steps.per_epoch or math.inf
        self._data_fetcher = _Idle()  # type: ignore[assignment]

    def on_advance_start(self) -> None:
        driver = self.epoch_loop.driver
        driver.reload_if_due()
        with driver.starting_epoch():
            if driver.position.index:  # resumed inside an epoch, whose start hooks have run
                self.epoch_progress.increment_ready()
                self.epoch_progress.increment_started()
            else:
                super().on_advance_start()

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self.epoch_loop.driver.after_epoch(
            self.epoch_loop.fetcher.done or self.epoch_loop.batch_progress.is_last_batch
        )


class _Result(ClosureResult):
    @classmethod
    def from_training_step_output(
        cls, training_step_output: Any, normalize: int = 1
    ) -> ClosureResult:
        """Lightning would divide the loss by its own accumulation, which is 1."""
        if isinstance(training_step_output, torch.Tensor):
            return cls(training_step_output)
        return super().from_training_step_output(training_step_output, normalize)


class _Optimization(_AutomaticOptimization):
    output_result_cls = _Result
    driver: Driver

    def _optimizer_step(
        self, batch_idx: int, train_step_and_backward_closure: Callable[[], Any]
    ) -> None:
        """The module's own `optimizer_step` gets the wrapped closure too, since it may call that itself."""
        super()._optimizer_step(
            batch_idx, self.driver.wrap_closure(train_step_and_backward_closure)
        )


class _Idle:
    def teardown(self) -> None:
        pass


def drive(trainer: pl.Trainer, driver: Driver) -> None:
    """Installs the loops, with every counter at the driver's position."""
    old, at = trainer.fit_loop, driver.position
    trainer.fit_loop = loop = _Loop(trainer, old.min_epochs, old.max_epochs)
    loop.epoch_loop = epochs = _EpochLoop(trainer, old.min_steps, old.max_steps)
    epochs.automatic_optimization = optimization = _Optimization(trainer)
    epochs.driver = optimization.driver = driver
    # It looks through what Lightning's own `self.log` has collected, which is nothing.
    trainer._logger_connector.update_train_step_metrics = lambda: None  # type: ignore[method-assign]
    loop.epoch_progress.increment_by(at.epoch)
    epochs.batch_progress.total.increment_by(at.step)
    epochs.automatic_optimization.optim_progress.optimizer.step.total.increment_by(at.step)
    epochs._batches_that_stepped = at.step
    pl.LightningModule.__setattr__ = _set_attribute  # type: ignore[method-assign, assignment]


def _set_attribute(module: pl.LightningModule, name: str, value: Any) -> None:
    """Lightning notes the current hook's name on the module 40 times a step, and nn.Module makes that slow."""
    if name == "_current_fx_name":
        module.__dict__[name] = value
    else:
        super(pl.LightningModule, module).__setattr__(name, value)


def validate(trainer: pl.Trainer) -> None:
    """Runs the validation loop in the middle of `fit`."""
    first = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    trainer.lightning_module.on_validation_model_zero_grad()
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    trainer._logger_connector._first_loop_iter = first


def use_new_loaders(trainer: pl.Trainer) -> None:
    """Has Lightning ask for the training loader again now, and for the validation loaders when it next needs them."""
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None
    trainer.fit_loop.setup_data()


@contextmanager
def counters_at(trainer: pl.Trainer, epoch: int, step: int) -> Iterator[None]:
    """Has `current_epoch` and `global_step` read as they did earlier in the run."""
    epochs, loop = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop
    assert isinstance(loop, _EpochLoop)
    present = epochs.completed, loop.step_override
    epochs.completed, loop.step_override = epoch, step
    try:
        yield
    finally:
        epochs.completed, loop.step_override = present


def run_epoch_start_hooks(trainer: pl.Trainer) -> None:
    call._call_callback_hooks(trainer, "on_train_epoch_start")
    call._call_lightning_module_hook(trainer, "on_train_epoch_start")


def run_epoch_end_hooks(trainer: pl.Trainer) -> None:
    _FitLoop.on_advance_end(trainer.fit_loop)


def load_again(trainer: pl.Trainer, checkpoint: dict[str, Any]) -> None:
    """Restores the module, the data module and the callbacks, through their hooks and in Lightning's order."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector._loaded_checkpoint = {}


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that DDP was told to leave alone, so that each rank has its own."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def hook_count(module: torch.nn.Module) -> int:
    """How many forward and backward hooks are registered on the module itself."""
    return len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks)


def stops_early(trainer: pl.Trainer) -> bool:
    """`should_stop`, once min_steps and min_epochs allow it."""
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def leave_signals_alone(trainer: pl.Trainer) -> None:
    """Lightning's SIGTERM handler runs a collective."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def to_device(trainer: pl.Trainer, batch: Any) -> Any:
    """What Lightning does to a batch before a step, the module's and the data module's hooks included."""
    batch = trainer.lightning_module._on_before_batch_transfer(
        trainer.precision_plugin.convert_input(batch)
    )
    return trainer.strategy.batch_to_device(batch)


def batch_value(metric: Metric) -> Any:
    """What the metric's last `forward` returned, or None."""
    return metric._forward_cache


def metric_state(metric: Metric) -> dict[str, Any]:
    """Its states, and how often it was updated."""
    return {**metric.metric_state, "_update_count": metric._update_count}


def load_metric_state(metric: Metric, states: list[dict[str, Any]]) -> bool:
    """Loads the states of one rank or several, merged as a sync would. False if only the first could be taken."""
    states = [state for state in states if state.get("_update_count", 1)] or states[:1]
    metric._update_count = sum(state.get("_update_count", 1) for state in states)
    merged = True
    for name, reduce in metric._reductions.items():
        parts = [state[name] for state in states if name in state]
        if not parts:
            continue
        value = parts[0]
        if len(parts) > 1 and isinstance(value, list):
            value = [item for part in parts for item in part]
        elif len(parts) > 1 and callable(reduce):
            value = reduce(parts if reduce is dim_zero_cat else torch.stack(parts))
        elif len(parts) > 1:
            merged = False
        setattr(metric, name, value)
    return merged


def scale_all(tensors: list[torch.Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def on_compile(callback: Callable[[], None]) -> None:
    """Calls back whenever torch.compile starts on something, which may be at any step."""
    torch._dynamo.on_compile_start(lambda *_: callback())
