"""Stands in for `self.log`: sorts each value into the scope that it will be reduced in.

Lightning's own `sync_dist` averages the ranks' means, which is wrong where their batches differ
in size, and it hangs on a name that only one rank logs. Here each rank adds up by itself, and
`collector.py` reduces once, so that each sample counts once on any layout.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import pytorch_lightning as pl
import torch
from torchmetrics import Metric

from trainer_app.compat.torchmetrics import batch_value
from trainer_app.distributed import shards
from trainer_app.errors import Failed
from trainer_app.training.metrics.reduction import Options, Reduction, RunningValue
from trainer_app.training.metrics.scope import MetricScope, as_scalar

_ON_STEP_IN_EVALUATION = (
    "self.log(on_step=True) gives one value for each pass of an evaluation, not for each batch.\n"
    "Leave out on_step there."
)
_STEP_IS_LOGGED = (
    "self.log('step', ...) does not change the step that values are logged under.\n"
    "Give that value another name, and plot against it."
)


@dataclass(frozen=True)
class CurrentBatch:
    """The batch that a logged value belongs to."""

    size: int  # its samples; 0 for a padding batch, whose values are dropped
    training_step: int | None = None  # the step's number; None in evaluation
    loader_names: tuple[str, ...] = ()  # the suffixes for its loader, where there are several


class LogRouter:
    """Holds the four scopes. Its `log` has the signature of `LightningModule.log`."""

    def __init__(self, module: pl.LightningModule, warn_once: Callable[[str], None]) -> None:
        self._module = module
        self._warn_once = warn_once
        self._last_logged_in: dict[str, CurrentBatch] = {}  # for each name in `step`
        self.microbatches_are_done = False  # those of the step that is running
        self.batch: CurrentBatch | None = None  # None between batches
        self.step = MetricScope()  # logged in training, with on_step
        self.epoch = MetricScope()  # logged in training, with on_epoch
        self.evaluation = MetricScope()  # logged in a validation or test batch
        self.between_batches = MetricScope()  # logged in hooks such as on_train_epoch_end

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: Any = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Records a value. Inside a batch it is always reduced over the ranks."""
        if shards.is_spread(value) and value.numel() == 1:  # such as the norm of a sharded gradient
            value = value.item()
        reduction = _reduction(name, reduce_fx)
        options: Options = {"bar": prog_bar, "logger": logger is not False, "also": []}
        if name == "step":
            self._warn_once(_STEP_IS_LOGGED)
        weight = None
        if batch_size is not None:
            weight = as_scalar(name, batch_size)

        batch = self.batch
        if batch is None:
            options["unshared"] = rank_zero_only or not sync_dist
            self._log_between_batches(name, value, reduction, options, batch_size or 1)
            return

        if weight is None:
            weight = batch.size
        is_training = batch.training_step is not None
        if on_step is None:
            on_step = is_training
        if on_epoch is None:
            on_epoch = not is_training
        # As in Lightning, a value that is logged both ways gets a suffix for each.
        step_names = [name]
        epoch_names = [name]
        if on_step and on_epoch:
            step_names = [f"{name}_step", name]
            epoch_names = [f"{name}_epoch", name]

        if not is_training:
            if on_step:
                self._warn_once(_ON_STEP_IN_EVALUATION)
            if batch.loader_names and add_dataloader_idx:
                epoch_names = [
                    f"{n}/{loader}" for loader in batch.loader_names for n in epoch_names
                ]
            self._add(self.evaluation, epoch_names, value, reduction, options, weight)
            return
        if on_step:
            step_value = value
            if isinstance(value, Metric):
                step_value = batch_value(value)  # None if it was only updated, and not called
                self.epoch.reset_later(value)
            if step_value is not None and batch.size > 0:
                self._add_to_step(step_names, step_value, reduction, options, weight)
        if on_epoch:
            self._add(self.epoch, epoch_names, value, reduction, options, weight)

    def _add_to_step(
        self, names: list[str], value: Any, reduction: Reduction, options: Options, weight: Any
    ) -> None:
        """Adds a value of the step. As in Lightning, it replaces an earlier one of its batch.

        What a hook logs after the last microbatch replaces the values of all of them, and the
        callbacks that follow see it at once.
        """
        assert self.batch is not None
        name = names[0]
        if self.microbatches_are_done:
            self.step.values.pop(name, None)
        elif name in self.step.values and self._last_logged_in[name] is self.batch:
            self.step.values[name].remove_last()
        self._last_logged_in[name] = self.batch
        self._add(self.step, names, value, reduction, options, weight)

        if self.microbatches_are_done:
            shown = torch.as_tensor(self.step.values[name].values[-1]).reshape(())
            self._module.trainer.callback_metrics.update(dict.fromkeys(names, shown))

    def _add(
        self,
        scope: MetricScope,
        names: list[str],
        value: Any,
        reduction: Reduction,
        options: Options,
        weight: Any,
    ) -> None:
        """Adds a batch's value under the first of the names. The others are aliases of it."""
        assert self.batch is not None
        name, *aliases = names
        options = options | {"also": aliases}
        if isinstance(value, Metric):
            scope.add_metric(name, value, options)
        elif self.batch.size > 0:
            scope.add(name, reduction, options, as_scalar(name, value), weight)

    def _log_between_batches(
        self, name: str, value: Any, reduction: Reduction, options: Options, weight: Any
    ) -> None:
        """Adds a hook's value, and shows this rank's total at once to the callbacks that follow."""
        scope = self.between_batches
        if isinstance(value, Metric):
            scope.reset_later(value)
            value = value.compute()
        value = as_scalar(name, value)
        scope.add(name, reduction, options, value, weight)

        running = scope.values[name]
        if len(running.values) > 1:
            value = RunningValue(*running.state()).total().value  # of a copy, which may be reduced
        self._module.trainer.callback_metrics[name] = torch.as_tensor(value).reshape(())


def _reduction(name: str, reduce_fx: Any) -> Reduction:
    """Returns the reduction that a name or a function such as `torch.max` stands for."""
    if reduce_fx == "mean":
        return "mean"
    reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    if reduction not in ("mean", "sum", "min", "max"):
        raise Failed(
            f"self.log({name!r}, reduce_fx={reduce_fx}) is not supported.\n"
            "Use mean, sum, min or max."
        )
    return cast(Reduction, reduction)
