"""Applies the config's `data` keys to the user's loaders, for the stock side.

A loader stays the user's own object, with its class, its sampler and its collate function.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch.utils import data

from trainer_app.config.schema import Config
from trainer_app.data.spawned import worker_context
from trainer_app.plan.batch import unless_auto
from trainer_app.training.project import Project
from trainer_app.verify.stock.trace import SideTask


def attach(project: Project, config: Config, task: SideTask) -> None:
    """Has the loaders give batches of the size that our side has."""
    owner = project.data_owner
    if not task.keeps_batches:
        _adjust(owner, "train_dataloader", task.batch_size, config.data.drop_last)

    eval_size = unless_auto(config.data.eval_batch_size)
    if not project.has_own_loaders:  # these have no size of their own
        eval_size = eval_size or task.batch_size
    if project.has_data("val"):
        _adjust(owner, "val_dataloader", eval_size, drop_last=False)


class EpochSetter(pl.Callback):
    """Calls `set_epoch` wherever we do. Lightning itself calls only a sampler's."""

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for set_epoch in epoch_setters(trainer):
            set_epoch(trainer.current_epoch)


def epoch_setters(trainer: pl.Trainer) -> list[Callable[[int], None]]:
    """Returns the `set_epoch` of the training loaders, their data sets and their batch samplers."""
    methods = []
    for loader in _members(trainer.train_dataloader):
        dataset = getattr(loader, "dataset", None)
        for holder in loader, dataset, getattr(loader, "batch_sampler", None):
            if callable(method := getattr(holder, "set_epoch", None)):
                methods.append(method)
    return methods


def _adjust(owner: object, method_name: str, batch_size: int | None, drop_last: bool) -> None:
    method = getattr(owner, method_name)

    @functools.wraps(method)
    def adjusted(*args: Any, **kwargs: Any) -> Any:
        loaders = method(*args, **kwargs)
        if args or kwargs:  # the user's own call, for another purpose
            return loaders
        for loader in _members(loaders):
            if isinstance(loader, data.DataLoader):
                _limit_workers(loader)
                _set_batches(loader, batch_size, drop_last)
        return loaders

    setattr(owner, method_name, adjusted)


def _members(loaders: Any) -> list[Any]:
    """Returns the single loaders in what a `*_dataloader` method has returned."""
    if not isinstance(loaders, CombinedLoader):
        loaders = CombinedLoader(loaders)
    return list(loaders.flattened)


def _limit_workers(loader: data.DataLoader[Any]) -> None:
    """Leaves at most one worker, since several would decide the order of an iterable's samples."""
    if loader.num_workers > 0:
        loader.num_workers = 1
        loader.multiprocessing_context = worker_context()  # plain pickle fails on seeded data


def _set_batches(loader: data.DataLoader[Any], batch_size: int | None, drop_last: bool) -> None:
    """Changes a loader's batches. It refuses to have these attributes set in the usual way."""
    batch_sampler: Any = loader.batch_sampler
    if batch_sampler is None:
        return
    if type(batch_sampler) is not data.BatchSampler:
        if batch_size is None:
            return
        batch_sampler = data.BatchSampler(_Joined(batch_sampler), batch_size, drop_last)
    batch_sampler.batch_size = batch_size or batch_sampler.batch_size
    batch_sampler.drop_last = drop_last or batch_sampler.drop_last
    vars(loader).update(
        batch_sampler=batch_sampler,
        batch_size=batch_sampler.batch_size,
        drop_last=batch_sampler.drop_last,
    )


class _Joined:
    """The indices of a batch sampler's batches in a row, for a config that has them cut anew."""

    def __init__(self, batch_sampler: Iterable[Iterable[Any]]) -> None:
        self._batch_sampler = batch_sampler

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._batch_sampler)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def set_epoch(self, epoch: int) -> None:
        """Passes the epoch on to the batch sampler, and to the sampler in it."""
        for holder in self._batch_sampler, getattr(self._batch_sampler, "sampler", None):
            if callable(set_epoch := getattr(holder, "set_epoch", None)):
                set_epoch(epoch)
