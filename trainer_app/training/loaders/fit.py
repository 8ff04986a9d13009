"""The loaders of a training run: the source of its steps, and its validation passes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from trainer_app.compat.lightning_loop import forget_loaders
from trainer_app.data.sample_steps import IndexedStepSource
from trainer_app.data.samplers import EndlessSamplerError
from trainer_app.data.source import Source
from trainer_app.data.steps import Position, StepSource
from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.data.whole.indexed_steps import IndexedWholeSteps
from trainer_app.data.whole.iterated_steps import IteratedWholeSteps
from trainer_app.errors import Failed
from trainer_app.plan.whole_batches import WholeBatches
from trainer_app.training.loaders.batching import Batching
from trainer_app.training.loaders.evaluation import EvaluationLoaders, SavedBatch
from trainer_app.training.loaders.factory import LoaderFactory
from trainer_app.training.loaders.observer import BuildObserver
from trainer_app.training.project import has_global_loss


class FitLoaders:
    """Builds the step source from the user's training loader, and the validation passes."""

    def __init__(
        self,
        factory: LoaderFactory,
        observer: BuildObserver,
        position: Position,
        batching: Batching,
    ) -> None:
        self._factory = factory
        self._config = factory.config
        self._observer = observer
        self._position = position
        self._users_method = factory.project.data_owner.train_dataloader
        self._listeners: list[Callable[[StepSource], None]] = []
        self._steps: StepSource | None = None
        self.batching = batching
        self.is_legacy = factory.is_legacy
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

    def for_users_code(self) -> Any:
        """Returns what `train_dataloader()` gives the user's code."""
        return self.steps().as_method_result()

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
        users_loader = self._observer.make_loader("train", self._users_method)
        loaders = self._factory.loaders(users_loader, "train")
        source = self.batching.source_to_rebatch(loaders, self._factory)
        if source:
            try:
                return self._rebatched_steps(source)
            except EndlessSamplerError:
                self.batching.give_up_rebatching(loaders)
        batch = self.batching.whole_batches(loaders)
        with suppress(EndlessSamplerError):
            if sources := self._factory.indexed_sources(loaders, "train"):
                return self._indexed_whole_steps(loaders, sources, batch)
        return self._iterated_whole_steps(loaders, batch)

    def _rebatched_steps(self, source: Source) -> StepSource:
        factory = self._factory
        self._apply_shuffle(source)
        if self._config.data.drop_last:
            source.drop_last = True
        source.wrap_draw = partial(self._observer.draw_order, {"train_sampler": source.sampler})
        batch = self.batching.batch(source, factory.project.has_own_loaders)

        steps: StepSource
        if source.is_stream:
            stream = factory.stream(source)
            cuts_in_order = bool(batch.fixed) or has_global_loss(factory.project.module)
            steps = StreamStepSource(stream, batch, factory.group, self._limit(), cuts_in_order)
            factory.check_same_length(source.key, steps.length)
            steps.settings = factory.settings([source], source.dataset, batch.micro, stream)
            steps.use_own_state(factory.warn)
            self._observer.note_in_use("train_loader", source.loader)
            return steps

        position = self._position
        seed = self._config.seed
        steps = IndexedStepSource(source, batch, seed, factory.group, position, self._limit())
        factory.check_same_length(source.key, steps.length)
        batches = partial(steps.upcoming_batches, position)
        samples = steps.upcoming(position)
        steps.settings = factory.settings([source], samples, batch.micro, batches=batches)
        self._observer.note_in_use("train_dataset", source.dataset)
        self._observer.note_in_use("train_sampler", source.sampler)
        if source.runs_own_iter:
            self._follow_state_of([source.loader], steps)
        else:
            self._observer.note_in_use("train_loader", source.loader)
        return steps

    def _indexed_whole_steps(
        self, loaders: LoaderGroup, sources: list[Source], batch: WholeBatches
    ) -> StepSource:
        factory = self._factory
        for source in sources:
            self._apply_shuffle(source)
        samplers = _by_path("train_sampler", [source.sampler for source in sources])
        datasets = _by_path("train_dataset", [source.dataset for source in sources])
        users_loaders = _by_path("train_loader", [source.loader for source in sources])
        steps = IndexedWholeSteps(
            loaders,
            sources,
            batch,
            self._config.seed,
            factory.group,
            self._position,
            self._limit(),
            self._config.data.drop_last,
            wrap_draw=partial(self._observer.draw_order, samplers),
        )
        factory.check_same_length(steps.key, steps.length, steps.unit)
        steps.settings = factory.settings(sources, steps.upcoming(self._position), 1)
        for path, data_object in (datasets | samplers | users_loaders).items():
            self._observer.note_in_use(path, data_object)
        return steps

    def _iterated_whole_steps(self, loaders: LoaderGroup, batch: WholeBatches) -> StepSource:
        factory = self._factory
        steps = IteratedWholeSteps(
            factory.iterated(loaders, "train"),
            batch,
            self._config.seed,
            factory.group,
            self._limit(),
            self._config.data.drop_last,
            make_again=self._users_method,
            on_used_up=partial(self._end_with_the_data, loaders.key),
        )
        steps.settings = factory.settings_of_iterated()
        steps.use_own_state(factory.warn)
        epochs_read = range(self._observer.epoch_of_training_loader(), self._position.epoch)
        steps.repeat_epochs(epochs_read, most_steps=self._position.step)
        self._follow_state_of(loaders.members, steps)
        return steps

    def _end_with_the_data(self, key: str) -> None:
        """Ends a run whose iterator is used up, unless a reload will bring another."""
        trainer = self._factory.project.module.trainer
        if self._config.trainer.extra.get("reload_dataloaders_every_n_epochs"):
            return
        cause = f"{key} returned an iterator, which is used up after step {self._position.step:,}"
        fix = "To train for more epochs, set +trainer.reload_dataloaders_every_n_epochs=1."
        if self._position.step < (trainer.min_steps or 0):
            raise Failed(f"{cause}, before trainer.min_steps.\n{fix}")
        if not trainer.should_stop:
            self._factory.warn(f"{cause}, so the run ends.\n{fix}")
        trainer.should_stop = True

    def _follow_state_of(self, iterables: list[Any], steps: StepSource) -> None:
        """Has a resume restore the attributes of loaders whose own `__iter__` runs."""
        holders = [holder for iterable in iterables for holder in _holders_of_state(iterable)]
        by_path = _by_path("train_loader", holders)
        steps.wrap_open = partial(self._observer.open_iterator, by_path)
        for path, holder in by_path.items():
            self._observer.note_in_use(path, holder)

    def _apply_shuffle(self, source: Source) -> None:
        if not self._config.data.shuffle or self._config.trainer.extra.get("overfit_batches"):
            source.shuffle = False

    def _limit(self) -> float | None:
        """Returns Lightning's limit on an epoch: a number of steps, or a fraction."""
        extra = self._config.trainer.extra
        return (
            extra.get("overfit_batches")
            or int(extra.get("fast_dev_run", 0))
            or extra.get("limit_train_batches")
        )


def _holders_of_state(iterable: Any) -> list[Any]:
    """Returns a loader, and the samplers of each plain DataLoader that it is or wraps.

    In such a DataLoader, the search for state looks only at the collate function.
    """
    holders = [iterable]
    for each in [iterable, *getattr(iterable, "__dict__", {}).values()]:
        if type(each) is DataLoader:
            holders += [each.batch_sampler, each.sampler]
    return holders


def _by_path(name: str, items: list[Any]) -> dict[str, Any]:
    """Names one object for each loader, as checkpoints and messages do."""
    if len(items) == 1:
        return {name: items[0]}
    return {f"{name}.{number}": item for number, item in enumerate(items)}
