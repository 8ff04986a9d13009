"""Reduces what the ranks have logged, publishes it, and gathers it into the logs' next row."""

import warnings
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torchmetrics import Metric

from trainer_app.distributed.group import Group
from trainer_app.training.metrics.published import PublishedMetrics
from trainer_app.training.metrics.reduction import RunningValue, merge
from trainer_app.training.metrics.router import CurrentBatch, LogRouter
from trainer_app.training.metrics.scope import MetricScope


class MetricCollector:
    """Is told which batch is running, and when a step, an epoch or an evaluation is over.

    The `reduce_` and `finish_` methods are collectives, which every rank must call.
    """

    def __init__(self, group: Group, module: pl.LightningModule) -> None:
        self._group = group
        self._module = module
        self._warn: Callable[[str], None] = warnings.warn
        self._warnings: set[str] = set()
        self._router = LogRouter(module, self._warn_once)
        self.log = self._router.log  # takes the place of LightningModule.log
        self.published = PublishedMetrics(module)
        self._step_row: dict[str, float] = {}  # only some steps' values go into a row
        self._row: dict[str, float] = {}

    def send_warnings_to(self, warn: Callable[[str], None]) -> None:
        """Has `warn` tell the user of calls of `self.log` that work differently here."""
        self._warn = warn

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._warn(text)

    # Which batch is running

    def begin_training_batch(self, step_number: int, size: int) -> None:
        """Attributes what is logged from now on to a microbatch of so many samples."""
        self._router.batch = CurrentBatch(size, training_step=step_number)

    def begin_evaluation_batch(self, size: int, loader_names: tuple[str, ...]) -> None:
        """Attributes what is logged from now on to an evaluation batch."""
        self._router.batch = CurrentBatch(size, loader_names=loader_names)

    def mute(self) -> None:
        """Drops what is logged from now on, for trial calls of `training_step`."""
        self.begin_training_batch(step_number=0, size=0)

    def end_batch(self) -> None:
        """Attributes what is logged from now on to no batch."""
        self._router.batch = None

    @property
    def training_step(self) -> int | None:
        """The number of the step that is running, if one is."""
        if self._router.batch is None:
            return None
        return self._router.batch.training_step

    # A step

    def begin_step(self) -> None:
        """Forgets the last step's values."""
        self._router.step.values = {}
        self._router.microbatches_are_done = False
        self._step_row = {}

    def step_values(self) -> dict[str, RunningValue]:
        """Returns what this step has logged so far, for `rewind_step`."""
        return dict(self._router.step.values)

    def rewind_step(self, values: dict[str, RunningValue]) -> None:
        """Forgets the names that this step has logged since `step_values` was called."""
        self._router.step.values = dict(values)
        self._router.microbatches_are_done = False

    def end_microbatches(self) -> None:
        """Attributes what is logged from now on to the step as a whole."""
        self._router.microbatches_are_done = True

    def reduce_step(self, also_gather: Any = None) -> list[Any]:
        """Reduces and publishes the step's values. Returns every rank's `also_gather`."""
        self.end_microbatches()
        return self._reduce(self._router.step, self._step_row, also_gather)

    def add_step_to_row(self, more: dict[str, float]) -> None:
        """Adds the step's reduced values to the row, and these."""
        self._row |= self._step_row | more

    # An epoch

    def reduce_epoch(self) -> None:
        """Reduces what was logged with `on_epoch`. Call it before `on_train_epoch_end`."""
        self._reduce(self._router.epoch, self._row)

    def reduce_hook_values(self) -> None:
        """Reduces what hooks have logged since the last batch."""
        self._reduce(self._router.between_batches, self._row)

    def finish_epoch(self) -> None:
        """Reduces what hooks have logged, and resets the epoch's torchmetrics."""
        self._finish(self._router.epoch)

    # An evaluation

    def end_loader(self) -> None:
        """Computes the torchmetrics of one evaluation loader, before the next updates them."""
        self._router.evaluation.compute_metrics()

    def reduce_evaluation(self, own_samples: int) -> int:
        """Reduces the scores. Returns the number of samples that all ranks have scored."""
        return sum(self._reduce(self._router.evaluation, self._row, own_samples))

    def finish_evaluation(self) -> None:
        """Reduces what hooks have logged, and resets the evaluation's torchmetrics."""
        self._finish(self._router.evaluation)

    def take_row(self) -> dict[str, float]:
        """Returns the values that are to be written to the logs, and begins a new row."""
        row = self._row
        self._row = {}
        return row

    def _finish(self, scope: MetricScope) -> None:
        self.reduce_hook_values()
        scope.reset_metrics()
        self._router.between_batches.reset_metrics()

    def _reduce(
        self, scope: MetricScope, row: dict[str, float], also_gather: Any = None
    ) -> list[Any]:
        """Empties the scope, publishes its values, and adds those for the loggers to `row`."""
        by_rank = self._group.all_gather((scope.take_totals(), also_gather))
        totals = merge([rank_totals for rank_totals, _ in by_rank])
        if self._module.trainer.sanity_checking:
            self.published.show_to_hooks(totals)  # Lightning forgets them after the check
        else:
            row.update(self.published.publish(totals))
        return [gathered for _, gathered in by_rank]

    # Checkpoints

    def state_dict(self, metrics: dict[str, Metric]) -> dict[str, Any]:
        """Returns this rank's values that are not yet reduced, and the published ones.

        `metrics` has the run's torchmetrics by their paths.
        """
        scopes = {key: scope.state_dict(metrics) for key, scope in self._saved_scopes().items()}
        return {"books": scopes, **self.published.state_dict()}

    def merged_state(self, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns all ranks' `state_dict` as one, in the form that the first release saved."""
        totals = []
        for state in by_rank:
            values = state["books"]["epoch"]["tallies"]
            totals.append({name: RunningValue(*fields).total() for name, fields in values.items()})
        return {
            "epoch": {name: tuple(total) for name, total in merge(totals).items()},
            "latest": dict(self.published.latest),  # the present ones, which are the run's result
            "bar": by_rank[0]["bar"],
            "callback": by_rank[0]["callback"],
        }

    def load_state_dict(
        self, merged: dict[str, Any], by_rank: list[dict[str, Any]], metrics: dict[str, Metric]
    ) -> None:
        """Replaces all that has been logged. Checkpoints of the first release have no `by_rank`."""
        self._row = {}
        if not by_rank:
            self._load_merged_state(merged)
            return
        rank = self._group.rank
        self.published.load_state_dict(by_rank[rank % len(by_rank)])
        for key, scope in self._saved_scopes().items():
            states = [state["books"][key] for state in by_rank]
            # On fewer ranks than were saved, each takes over the values of several.
            scope.load_state_dict(states[0], states[rank :: self._group.world_size], metrics)

    def _load_merged_state(self, merged: dict[str, Any]) -> None:
        self.published.load_state_dict(merged)
        for scope in self._saved_scopes().values():
            scope.clear()
        if self._group.rank == 0:
            for name, (reduction, value, weight, options) in merged["epoch"].items():
                self._router.epoch.add(name, reduction, options, value, weight)

    def _saved_scopes(self) -> dict[str, MetricScope]:
        """Returns the scopes that outlast a step, by their keys in a checkpoint."""
        return {"epoch": self._router.epoch, "loose": self._router.between_batches}
