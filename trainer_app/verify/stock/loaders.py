"""Applies the config's `data` keys to the user's loaders, for the stock side.

A loader stays the user's own object, with its class, its sampler and its collate function.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pytorch_lightning as pl
from torch.utils import data

from trainer_app.config.schema import Config
from trainer_app.training.project import Project


def attach(project: Project, config: Config, batch_size: int | None) -> None:
    """Has the training loader give batches of `batch_size`, if that is set."""
    owner = project.data_owner
    _adjust(owner, "train_dataloader", batch_size, config.data.drop_last)
    if not project.has_own_loaders and project.has_data("val"):  # these have no size of their own
        size = config.data.eval_batch_size
        _adjust(owner, "val_dataloader", batch_size if size == "auto" else size, drop_last=False)


class EpochSetter(pl.Callback):
    """Calls `set_epoch` on data sets and batch samplers, as we do. Lightning calls a sampler's."""

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for loader in _dataloaders(trainer.train_dataloader):
            for holder in loader.dataset, loader.batch_sampler:
                if callable(set_epoch := getattr(holder, "set_epoch", None)):
                    set_epoch(trainer.current_epoch)


def _adjust(owner: object, method_name: str, batch_size: int | None, drop_last: bool) -> None:
    method = getattr(owner, method_name)

    @functools.wraps(method)
    def adjusted(*args: Any, **kwargs: Any) -> Any:
        loaders = method(*args, **kwargs)
        if args or kwargs:  # the user's own call, for another purpose
            return loaders
        for loader in _dataloaders(loaders):
            _limit_workers(loader)
            _set_batches(loader, batch_size, drop_last)
        return loaders

    setattr(owner, method_name, adjusted)


def _dataloaders(loaders: Any) -> Iterator[data.DataLoader[Any]]:
    """Yields each DataLoader in what a `*_dataloader` method has returned."""
    loaders = getattr(loaders, "flattened", loaders)  # of a CombinedLoader
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    if isinstance(loaders, data.DataLoader):
        yield loaders
    elif isinstance(loaders, list | tuple):
        for each in loaders:
            yield from _dataloaders(each)


def _limit_workers(loader: data.DataLoader[Any]) -> None:
    """Leaves at most one worker, since several would decide the order of an iterable's samples."""
    if loader.num_workers > 0:
        loader.num_workers = 1
        loader.multiprocessing_context = "fork"  # seeded data cannot be pickled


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
