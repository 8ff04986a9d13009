"""The loaders of a training run: the source of its steps, and its validation passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytorch_lightning as pl

from trainer_app.compat.lightning_loop import forget_loaders
from trainer_app.data.source import Source
from trainer_app.data.steps import IndexedStepSource, Position, StepSource
from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.plan.batch import Batch
from trainer_app.training.loaders.evaluation import EvaluationLoaders, SavedBatch
from trainer_app.training.loaders.factory import LoaderFactory
from trainer_app.training.loaders.observer import BuildObserver


class FitLoaders:
    """Builds the step source from the user's training loader, and decides the global batch.

    `decide_batch(loader=...)` gets the batch size of that loader. It is asked once per process.
    """

    def __init__(
        self,
        factory: LoaderFactory,
        observer: BuildObserver,
        position: Position,
        decide_batch: Callable[..., Batch | None],
    ) -> None:
        self._factory = factory
        self._config = factory.config
        self._observer = observer
        self._position = position
        self._decide_batch = decide_batch
        self._users_method = factory.project.data_owner.train_dataloader
        self._listeners: list[Callable[[StepSource], None]] = []
        self._batch: Batch | None = None
        self._steps: StepSource | None = None
        self.note: str | None = None  # for the plan: what was kept of the user's loader
        self.validation = EvaluationLoaders(
            factory, observer, "val", lambda: self.steps().batch, SavedBatch()
        )

    def steps(self) -> StepSource:
        """Returns the source of the training steps, and builds it the first time."""
        if self._steps is None:
            with self._observer.building():
                self._steps = self._build()
            for listener in self._listeners:
                listener(self._steps)
        return self._steps

    def add_listener(self, listener: Callable[[StepSource], None]) -> None:
        """Has `listener` called with each step source that is built."""
        self._listeners.append(listener)

    def reload(self, trainer: pl.Trainer) -> None:
        """Builds the training loader anew now, and the validation loaders when they are needed."""
        self._steps = None
        self.validation.forget()
        self._observer.forget_loaders()
        forget_loaders(trainer)

    def _build(self) -> StepSource:
        factory = self._factory
        loader = self._observer.make_loader("train", self._users_method)
        source = self._source(loader)
        if self._batch is None:
            self._batch = self._decide_batch(loader=source.batch_size)
        batch = self._batch
        assert batch is not None
        extra = self._config.trainer.extra
        limit = extra.get("overfit_batches") or extra.get("limit_train_batches")

        steps: StepSource
        if source.is_stream:
            stream = factory.stream(source)
            steps = StreamStepSource(stream, batch, factory.group, limit)
            factory.check_same_length(source, steps.length)
            steps.settings = factory.settings(source, source.dataset, batch.micro, stream)
        else:
            seed = self._config.seed
            steps = IndexedStepSource(source, batch, seed, factory.group, self._position, limit)
            factory.check_same_length(source, steps.length)
            steps.settings = factory.settings(source, steps.upcoming(self._position), batch.micro)
            self._observer.note_in_use("train_dataset", source.dataset)
            self._observer.note_in_use("train_sampler", source.sampler)

        if factory.project.has_own_loaders:
            self.note = _describe_changes(loader, steps)
        return steps

    def _source(self, loader: Any) -> Source:
        """Returns what we keep of the loader, with the config's settings on top."""
        source = self._factory.source(loader, "train")
        if not self._config.data.shuffle or self._config.trainer.extra.get("overfit_batches"):
            source.shuffle = False
        if self._config.data.drop_last:
            source.drop_last = True
        source.wrap_draw = partial(self._observer.draw_order, source.sampler)
        return source


def _describe_changes(loader: Any, steps: StepSource) -> str:
    """Says what was kept of the user's loader, and what was replaced."""
    source = steps.source
    kept = ["its data set", "collate function"]
    replaced = [
        f"batch_size {source.batch_size} → {steps.batch.micro}",
        f"num_workers {loader.num_workers} → {steps.settings.workers}",
        "pin_memory",
        "persistent_workers",
    ]
    sampler_class = type(source.sampler).__name__
    if source.sampler is not None and source.batched:
        kept.append(f"the order of its {sampler_class}, but not its batches")
    elif source.sampler is not None:
        kept.append(f"the order of its {sampler_class}")
    elif source.shuffle:
        replaced.append("shuffling, by a seeded order")
    else:
        replaced.append("the sampler, by the same order")
    if source.drop_last:
        kept.append("drop_last")
    return f"{source.key} keeps {', '.join(kept)}\nreplaced: {', '.join(replaced)}"
