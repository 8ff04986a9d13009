"""Stands in for `self.log`: adds up locally, and gathers once, so that each sample counts once on any layout.

Lightning's own `sync_dist` averages the ranks' means, and hangs on a name that only one rank logs.
"""

import numbers
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torchmetrics import Metric

from trainer_app.control.group import Group
from trainer_app.errors import Failed
from trainer_app.training import private
from trainer_app.training.tally import Tally, Total, merge


class Book:
    """The values of one span: a step, a training epoch, an evaluation, or the hooks between them."""

    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        self.metrics: dict[str, tuple[Metric, dict[str, Any]]] = {}  # still to compute
        self.computed: list[Metric] = []  # still to reset

    def add(self, name: str, how: str, shown: dict[str, Any], value: Any, weight: Any) -> None:
        if name not in self.tallies:
            self.tallies[name] = Tally(how, shown)
        self.tallies[name].add(value, weight)

    def compute(self, only: Callable[[dict[str, Any]], bool] = lambda _: True) -> None:
        """torchmetrics gathers its states itself, so every rank must compute in one order."""
        for name in sorted(name for name, (_, shown) in self.metrics.items() if only(shown)):
            metric, shown = self.metrics.pop(name)
            self.tallies[name] = Tally("first", shown, [_scalar(name, metric.compute())], [1])
            self.computed.append(metric)

    def reset_metrics(self) -> None:
        while self.computed:
            self.computed.pop().reset()

    def totals(self) -> dict[str, Total]:
        return {name: tally.total() for name, tally in self.tallies.items()}


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().clone()
    if isinstance(value, numbers.Real):
        return float(value)
    raise ValueError(f"self.log({name!r}, ...) takes one number, not {value!r}")


def _reduction(name: str, reduce_fx: Any) -> str:
    how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    if how not in ("mean", "sum", "min", "max"):
        raise Failed(f"self.log({name!r}, reduce_fx={reduce_fx}) is not supported.\nUse mean, sum, min or max.")
    return how


class Logs:
    trainer: pl.Trainer

    def __init__(self, group: Group) -> None:
        self.group = group
        self.step, self.epoch, self.scores, self.loose = Book(), Book(), Book(), Book()
        self.stage: str | None = None  # "train" or "eval" during a batch
        self.size = 0  # that batch's samples; 0 mutes a filler
        self.loader: tuple[str, str] | None = None  # its loader's name and Lightning's, where there are several
        self.latest: dict[str, float] = {}
        self.bar: dict[str, float] = {}
        self.row: dict[str, float] = {}

    def install(self, trainer: pl.Trainer) -> None:
        """On the class, so that nested modules, copies, callbacks and overrides of `log` all arrive here."""
        self.trainer = trainer

        def log(module: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
            self._log(*args, **kwargs)

        pl.LightningModule.log = torch.compiler.disable(log)  # type: ignore[method-assign]

    def _log(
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
        how = "mean" if reduce_fx == "mean" else _reduction(name, reduce_fx)
        shown: dict[str, Any] = {"bar": prog_bar, "logger": logger is not False, "also": []}
        metric = value if isinstance(value, Metric) else None
        weight = self.size if batch_size is None else _scalar(name, batch_size)
        if self.stage is None:
            value = _scalar(name, value if metric is None else metric.compute())
            self.loose.computed += [] if metric is None else [metric]
            self.loose.add(name, how if sync_dist and not rank_zero_only else "first", shown, value, batch_size or 1)
            self.trainer.callback_metrics[name] = torch.as_tensor(value).reshape(())
            return
        training = self.stage == "train"
        on_step = training if on_step is None else on_step
        on_epoch = not training if on_epoch is None else on_epoch
        both = on_step and on_epoch
        if training and on_step and self.size:
            now = value if metric is None else private.batch_value(metric)
            if now is not None:
                also = shown | {"also": [name]} if both else shown
                self.step.add(f"{name}_step" if both else name, how, also, _scalar(name, now), weight)
        if on_epoch or not training:
            book, names = self.epoch if training else self.scores, [f"{name}_epoch", name] if both else [name]
            if self.loader and add_dataloader_idx and not training:
                names = [f"{each}/{suffix}" for suffix in dict.fromkeys(self.loader) for each in names]
                shown["of_one_loader"] = True
            shown = shown | {"also": names[1:]}
            if metric is not None:
                book.metrics[names[0]] = metric, shown
            elif self.size:
                book.add(names[0], how, shown, _scalar(name, value), weight)

    def settle(self, book: Book, row: bool = True, along: Any = None) -> list[Any]:
        """Gathers a book, empties it, and publishes its values. Returns every rank's `along`."""
        book.compute()
        parts = self.group.gather((book.totals(), along))
        book.tallies = {}
        if not self.trainer.sanity_checking:
            for name, (_, value, _, shown) in merge([totals for totals, _ in parts]).items():
                self._publish(name, value, shown, row)
        return [along for _, along in parts]

    def _publish(self, name: str, value: float, shown: dict[str, Any], row: bool) -> None:
        tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
        self.trainer.callback_metrics.update(dict.fromkeys([name, *shown["also"]], tensor))
        self.latest[name] = value
        if shown["bar"]:
            self.bar[name] = self.trainer.progress_bar_metrics[name] = value
        if shown["logger"]:
            self.trainer.logged_metrics[name] = tensor
            if row:
                self.row[name] = value

    def write(self, step: int, epoch: int) -> None:
        """Hands what was published to the loggers, as one row."""
        if self.row:
            row, self.row = {"epoch": epoch, **self.row}, {}
            for logger in self.trainer.loggers:
                logger.log_metrics(row, step)

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls it."""
        return {
            "epoch": merge(self.group.gather(self.epoch.totals())),
            "latest": dict(self.latest),
            "bar": dict(self.bar),
            "callback": {name: float(value) for name, value in self.trainer.callback_metrics.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.bar = dict(state["latest"]), dict(state["bar"])
        for name, value in state["callback"].items():
            self.trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)
        for name, (how, value, weight, shown) in state["epoch"].items() if self.group.rank == 0 else ():
            self.epoch.add(name, how, shown, value, weight)
