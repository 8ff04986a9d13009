"""Replaces the loaders that Lightning would get with ones that share each sample out once."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.data import source as sources
from trainer_app.data import workers
from trainer_app.data.limits import MOST_SAMPLES
from trainer_app.data.loading import LoaderSettings
from trainer_app.data.passes import EvaluationPass, IndexedPass, StreamPass
from trainer_app.data.source import Source
from trainer_app.data.steps import IndexedStepSource, Position, StepSource, limited
from trainer_app.data.stream import Stream, open_stream
from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan import batch as batches
from trainer_app.plan.batch import Batch
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training.instantiate import Datasets

_EVAL_BATCH = 32


class Builder:
    """Calls the user's code that builds a loader or draws an order. Training has a subclass that can repeat a call."""

    def building(self) -> AbstractContextManager[None]:
        return nullcontext()

    def loader(self, split: str, make: Callable[[], Any]) -> Any:
        return make()

    def draw(self, sampler: Any, make: Callable[[], Any]) -> Any:
        return make()

    def forget(self) -> None:
        """The loaders are about to be built again."""


class Loaders:
    """Builds each loader when it is first asked for, which is after the data module's `setup`."""

    def __init__(
        self, rank: Rank, group: Group, owner: pl.LightningModule | pl.LightningDataModule
    ) -> None:
        self.rank, self.config, self.group, self.owner = rank, rank.config, group, owner
        self.position = Position()
        self.saved_size: int | None = (
            None  # G and the microbatch of the run that is continued or scored
        )
        self.saved_micro: int | None = None
        self.fitted: int | None = None
        self.persistent = False
        self.batch: Batch | None = None
        self.workers: dict[
            str, tuple[int, str]
        ] = {}  # by split: the count, and the reason if it was ours to choose
        self.notes: list[str] = []
        self.builder = Builder()
        self.in_use: dict[
            str, Any
        ] = {}  # the data sets and the sampler of the loaders that were built last
        self._theirs: dict[str, Callable[[], Any]] = {}
        self._steps: StepSource | None = None
        self._passes: dict[str, list[EvaluationPass]] = {}

    @property
    def own(self) -> bool:
        """Whether the loaders are the user's, with settings of their own."""
        return not isinstance(self.owner, Datasets)

    def has(self, split: str) -> bool:
        return is_overridden(f"{split}_dataloader", self.owner)

    def require(self, split: str) -> None:
        if not self.has(split):
            if self.config.data.module:
                raise Refused(
                    f"data.module has no {split}_dataloader().\nAdd one, or choose another split."
                )
            raise Refused(
                f"data.{split}_dataset is not set.\nGive it: +data.{split}_dataset._target_=my.Dataset."
            )

    def take_over(self, *splits: str) -> None:
        """On the owner itself, so that a module that asks for `len(train_dataloader())` gets the steps in an epoch."""
        for split in filter(self.has, splits):
            self._theirs[split] = getattr(self.owner, f"{split}_dataloader")
            setattr(self.owner, f"{split}_dataloader", lambda split=split: self._stand_in(split))

    def _stand_in(self, split: str) -> Any:
        if split == "train":
            return self.steps()
        passes = self.passes(split)
        return passes[0] if len(passes) == 1 else passes

    def forget(self) -> None:
        self._steps, self._passes = None, {}
        self.builder.forget()

    def _source(self, loader: Any, split: str, name: str | None = None) -> Source:
        key = (
            f"{type(self.owner).__name__}.{split}_dataloader()"
            if self.own
            else f"data.{split}_dataset"
        )
        key += f".{name}" if name else ""
        if isinstance(loader, StepSource | EvaluationPass):  # one of their methods called another
            return replace(
                loader.source, key=key, split=split, shuffle=False, drop_last=False, drawing=None
            )
        return sources.inspect(loader, key, split)

    def _stream(self, source: Source) -> Stream:
        heartbeat = self.rank.heartbeat

        def beat() -> None:
            heartbeat.mark(Phase(heartbeat.phase), heartbeat.timeout)

        return open_stream(source, self.config.seed, self.config.data.sharded, self.group, beat)

    def steps(self) -> StepSource:
        if self._steps is None:
            with self.builder.building():
                self._steps = self._build_steps()
        return self._steps

    def _build_steps(self) -> StepSource:
        config, extra = self.config, self.config.trainer.extra
        loader = self.builder.loader("train", self._theirs["train"])
        source = self._source(loader, "train")
        source.shuffle &= config.data.shuffle and not extra.get("overfit_batches")
        source.drop_last |= config.data.drop_last
        source.drawing = partial(self.builder.draw, source.sampler)
        place, limit = (
            self.rank.place,
            extra.get("overfit_batches") or extra.get("limit_train_batches"),
        )
        self.batch = batch = self.batch or batches.decide(
            config,
            place.nodes,
            place.devices,
            saved=self.saved_size,
            loader=source.batch_size,
            fitted=self.fitted,
        )
        assert batch is not None
        stream = self._stream(source) if source.is_stream else None
        steps = (
            StreamStepSource(stream, batch, self.group, limit)
            if stream
            else IndexedStepSource(source, batch, config.seed, self.group, self.position, limit)
        )
        self._same_on_all_ranks(source, steps.length)
        samples = source.dataset if stream else steps.upcoming(self.position)
        steps.settings = self._loading(source, stream, samples, batch.micro)
        if self.own:
            self.notes = [_replaced(loader, source, batch, steps.settings.workers)]
        if not stream:
            self.in_use |= {"train_dataset": source.dataset, "train_sampler": source.sampler}
        return steps

    def passes(self, split: str) -> list[EvaluationPass]:
        if split not in self._passes:
            with self.builder.building():
                self._passes[split] = self._build_passes(split)
        return self._passes[split]

    def _build_passes(self, split: str) -> list[EvaluationPass]:
        theirs = self.builder.loader(split, self._theirs[split])
        theirs = theirs.iterables if isinstance(theirs, CombinedLoader) else theirs
        if isinstance(theirs, dict):
            named = {str(name): loader for name, loader in theirs.items()}
        else:
            listed = (
                theirs if isinstance(theirs, list | tuple) else [] if theirs is None else [theirs]
            )
            named = {f"dataloader_idx_{number}": loader for number, loader in enumerate(listed)}
        passes = [
            self._pass(self._source(loader, split, name if len(named) > 1 else None), name)
            for name, loader in named.items()
        ]
        indexed = {
            number: each for number, each in enumerate(passes) if isinstance(each, IndexedPass)
        }
        self.in_use |= {
            f"{split}_dataset.{number}": each.dataset for number, each in indexed.items()
        }
        return passes

    def _pass(self, source: Source, name: str) -> EvaluationPass:
        data, extra = self.config.data, self.config.trainer.extra
        batch = self.steps().batch if "train" in self._theirs else None
        micro = batch and min(
            batch.micro, MOST_SAMPLES
        )  # a small training set may have a far larger batch
        stated = [data.eval_batch_size, source.batch_size if self.own else None, micro]
        stated += [data.per_device_batch_size, self.saved_micro, _EVAL_BATCH]
        size = next(size for size in stated if isinstance(size, int))
        # A limit in batches counts global batches, so that the samples scored do not depend on the layout.
        limit = (
            extra.get("overfit_batches")
            or int(extra.get("fast_dev_run", 0))
            or extra.get(f"limit_{source.split}_batches")
        )
        unit = next(
            n
            for n in (batch and batch.size, self.saved_size, data.global_batch_size, size)
            if isinstance(n, int)
        )
        stream = self._stream(source) if source.is_stream else None
        made: EvaluationPass
        if stream:
            made = StreamPass(
                stream,
                name,
                size,
                self.group,
                limit * unit if isinstance(limit, int) and limit else None,
            )
        else:
            made = indexed = IndexedPass(source, name, size, self.config.seed, self.group)
            self._same_on_all_ranks(source, indexed.total)
            indexed.total = limited(indexed.total, limit or None, unit)
        made.settings = self._loading(
            source, stream, source.dataset if stream else indexed.upcoming(), size
        )
        return made

    def _same_on_all_ranks(self, source: Source, length: int | None) -> None:
        lengths = self.group.all_gather(length)
        for rank, other in enumerate(lengths):
            if other != lengths[0]:
                raise Refused(
                    f"{source.key} has {lengths[0]} samples on rank 0 and {other} on rank {rank}.\n"
                    "Give every node the whole data set: sharing it out is done for you."
                )

    def _loading(
        self, source: Source, stream: Stream | None, samples: Iterable[Any], size: int
    ) -> LoaderSettings:
        stated, why = self.config.data.num_workers[source.split], ""
        if stated != "auto":
            number = stated
        elif self.config.trainer.extra.get("fast_dev_run"):
            number = 0
        else:
            number, why = workers.choose(
                workers.probe(source, samples), size, self.rank.place.cores
            )
            if source.worker_init and not number:
                number, why = 1, "its loader has a worker_init_fn"
        if (
            stream
            and number > 1
            and (stated == "auto" and not stream.sharded or not stream.divides_among_workers())
        ):
            number, why = 1, "more would repeat or reorder the iterable's samples"
        if stream:  # the workers decide the order of one that they divide, so ranks must agree
            number = int(self.group.max([number], "tag")[0])
        self.workers[source.split] = number, why
        persistent = self.persistent and not hasattr(source.dataset, "set_epoch")
        return LoaderSettings(
            self.config.seed,
            number,
            pin=self.group.device.torch_device.type == "cuda",
            persistent=persistent,
        )


def _replaced(loader: Any, source: Source, batch: Batch, number: int) -> str:
    kept = ["its data set", "collate function"]
    replaced = [
        f"batch_size {source.batch_size} → {batch.micro}",
        f"num_workers {loader.num_workers} → {number}",
    ]
    replaced += ["pin_memory", "persistent_workers"]
    if source.sampler is None:
        replaced.append(
            "shuffling, by a seeded order" if source.shuffle else "the sampler, by the same order"
        )
    else:
        kept.append(
            f"the order of its {type(source.sampler).__name__}{', but not its batches' * source.batched}"
        )
    kept += ["drop_last"] * source.drop_last
    return f"{source.key} keeps {', '.join(kept)}\nreplaced: {', '.join(replaced)}"
