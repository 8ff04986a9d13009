"""Stands in for `self.log`: adds up locally, and gathers once, so that each sample counts once on any layout.

Lightning's own `sync_dist` averages the ranks' means, and hangs on a name that only one rank logs.
"""

import numbers
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torchmetrics import Metric

from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.training import private
from trainer_app.training.metrics.reduction import Tally, Total, merge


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
            self.tallies[name] = Tally(
                "mean", shown | {"unshared": True}, [_scalar(name, metric.compute())], [1]
            )
            self.computed.append(metric)

    def reset_metrics(self) -> None:
        while self.computed:
            self.computed.pop().reset()

    def totals(self) -> dict[str, Total]:
        return {name: tally.total() for name, tally in self.tallies.items()}

    def state_dict(self, paths: dict[int, str]) -> dict[str, Any]:
        """`paths` names each metric by its id."""
        metrics = {
            name: (paths[id(each)], shown)
            for name, (each, shown) in self.metrics.items()
            if id(each) in paths
        }
        return {
            "tallies": {name: tally.state() for name, tally in self.tallies.items()},
            "metrics": metrics,
            "computed": [paths[id(metric)] for metric in self.computed if id(metric) in paths],
        }

    def load_state_dict(
        self, first: dict[str, Any], own: list[dict[str, Any]], metrics: dict[str, Metric]
    ) -> None:
        """Takes the values of the ranks in `own`, and rank 0's metrics, which all ranks compute together."""
        for state in own:
            for name, (how, shown, values, weights) in state["tallies"].items():
                if name not in self.tallies or not shown.get("unshared"):
                    tally = self.tallies.setdefault(name, Tally(how, shown))
                    tally.values += values
                    tally.weights += weights
        self.metrics = {
            name: (metrics[path], shown)
            for name, (path, shown) in first["metrics"].items()
            if path in metrics
        }
        self.computed = [metrics[path] for path in first["computed"] if path in metrics]


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().clone()
    if isinstance(value, numbers.Real):
        return float(value)
    raise ValueError(f"self.log({name!r}, ...) takes one number, not {value!r}")


def _reduction(name: str, reduce_fx: Any) -> str:
    how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    if how not in ("mean", "sum", "min", "max"):
        raise Failed(
            f"self.log({name!r}, reduce_fx={reduce_fx}) is not supported.\nUse mean, sum, min or max."
        )
    return how


class Logs:
    trainer: pl.Trainer

    def __init__(self, group: Group) -> None:
        self.group = group
        self.step, self.epoch, self.scores, self.loose = Book(), Book(), Book(), Book()
        self.stage: str | None = None  # "train" or "eval" during a batch
        self.size = 0  # that batch's samples; 0 mutes a filler
        self.loader: tuple[str, str] | None = (
            None  # its loader's name and Lightning's, where there are several
        )
        self.latest: dict[str, float] = {}
        self.bar: dict[str, float] = {}
        self.row: dict[str, float] = {}
        self.trouble: str | None = None  # why a logger cannot write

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
            self.loose.add(
                name,
                how,
                shown | {"unshared": rank_zero_only or not sync_dist},
                value,
                batch_size or 1,
            )
            tally = self.loose.tallies[name]
            if len(tally.values) > 1:
                value = Tally(*tally.state()).total()[1]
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
                self.step.add(
                    f"{name}_step" if both else name, how, also, _scalar(name, now), weight
                )
        if on_epoch or not training:
            book, names = (
                self.epoch if training else self.scores,
                [f"{name}_epoch", name] if both else [name],
            )
            if self.loader and add_dataloader_idx and not training:
                names = [
                    f"{each}/{suffix}" for suffix in dict.fromkeys(self.loader) for each in names
                ]
                shown["of_one_loader"] = True
            shown = shown | {"also": names[1:]}
            if metric is not None:
                book.metrics[names[0]] = metric, shown
            elif self.size:
                book.add(names[0], how, shown, _scalar(name, value), weight)

    def settle(self, book: Book, row: bool = True, along: Any = None) -> list[Any]:
        """Gathers a book, empties it, and publishes its values. Returns every rank's `along`."""
        book.compute()
        parts = self.group.all_gather((book.totals(), along))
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
                try:
                    logger.log_metrics(row, step)
                except OSError as error:
                    self.trouble = (
                        f"{type(logger).__name__} cannot write its log: {error}.\nMake room for it."
                    )

    def state_dict(self, metrics: dict[str, Metric]) -> dict[str, Any]:
        """This rank's values that are still to be gathered, and those that were published last."""
        paths, trainer = {id(metric): path for path, metric in metrics.items()}, self.trainer
        return {
            "books": {"epoch": self.epoch.state_dict(paths), "loose": self.loose.state_dict(paths)},
            "latest": dict(self.latest),
            "bar": dict(self.bar),
            "callback": {name: float(value) for name, value in trainer.callback_metrics.items()},
            "logged": {name: float(value) for name, value in trainer.logged_metrics.items()},
        }

    def merged(self, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        """All ranks' `state_dict` as one, which is the checkpoint's `logs` entry. Its `latest` are the present ones."""
        tallies = [state["books"]["epoch"]["tallies"] for state in by_rank]
        totals = [
            {name: Tally(*fields).total() for name, fields in each.items()} for each in tallies
        ]
        first = by_rank[0]
        return {
            "epoch": merge(totals),
            "latest": dict(self.latest),
            "bar": first["bar"],
            "callback": first["callback"],
        }

    def load_state_dict(
        self, merged: dict[str, Any], by_rank: list[dict[str, Any]], metrics: dict[str, Metric]
    ) -> None:
        """Replaces all that has been logged. Checkpoints of the first release have only the `merged` form."""
        trainer, rank = self.trainer, self.group.rank
        state = by_rank[rank % len(by_rank)] if by_rank else merged
        self.epoch, self.loose, self.row = Book(), Book(), {}
        self.latest, self.bar = dict(state["latest"]), dict(state["bar"])
        trainer.progress_bar_metrics.update(self.bar)
        for published, values in (
            (trainer.callback_metrics, state["callback"]),
            (trainer.logged_metrics, state.get("logged", {})),
        ):
            published.clear()
            published.update(
                {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
            )
        if by_rank:
            for key, book in ("epoch", self.epoch), ("loose", self.loose):
                books = [each["books"][key] for each in by_rank]
                book.load_state_dict(books[0], books[rank :: self.group.world_size], metrics)
        elif rank == 0:
            for name, (how, value, weight, shown) in merged["epoch"].items():
                self.epoch.add(name, how, shown, value, weight)
