"""The loaders of one split for validation, test or prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytorch_lightning.utilities.combined_loader import CombinedLoader

from trainer_app.data.limits import MOST_SAMPLES
from trainer_app.data.passes import EvaluationPass, IndexedPass, StreamPass
from trainer_app.data.source import Source
from trainer_app.data.steps import limited
from trainer_app.plan.batch import Batch
from trainer_app.training.loaders.factory import LoaderFactory
from trainer_app.training.loaders.observer import BuildObserver

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class SavedBatch:
    """The batch sizes of the run that a checkpoint comes from, where it tells them."""

    global_size: int | None = None
    microbatch_size: int | None = None


class EvaluationLoaders:
    """Builds one pass for each of the split's loaders.

    During training, `training_batch()` gives the batch whose sizes are the defaults here.
    """

    def __init__(
        self,
        factory: LoaderFactory,
        observer: BuildObserver,
        split: str,
        training_batch: Callable[[], Batch | None],
        saved: SavedBatch,
    ) -> None:
        self.split = split
        self._factory = factory
        self._config = factory.config
        self._observer = observer
        self._training_batch = training_batch
        self._saved = saved
        self._users_method = getattr(factory.project.data_owner, f"{split}_dataloader")
        self._passes: list[EvaluationPass] | None = None

    def passes(self) -> list[EvaluationPass]:
        """Returns the passes, and builds them the first time."""
        if self._passes is None:
            with self._observer.building():
                self._passes = self._build()
        return self._passes

    def for_lightning(self) -> EvaluationPass | list[EvaluationPass]:
        """Returns the passes as `val_dataloader` would: one alone, and several in a list."""
        passes = self.passes()
        if len(passes) == 1:
            return passes[0]
        return passes

    def forget(self) -> None:
        """Has the passes built anew when they are next asked for."""
        self._passes = None

    def _build(self) -> list[EvaluationPass]:
        loaders = _by_name(self._observer.make_loader(self.split, self._users_method))
        passes = []
        for name, loader in loaders.items():
            name_in_messages = name if len(loaders) > 1 else None
            source = self._factory.source(loader, self.split, name_in_messages)
            passes.append(self._build_pass(source, name))
        for number, built in enumerate(passes):
            if isinstance(built, IndexedPass):
                self._observer.note_in_use(f"{self.split}_dataset.{number}", built.dataset)
        return passes

    def _build_pass(self, source: Source, name: str) -> EvaluationPass:
        factory = self._factory
        batch_size = self._batch_size(source)
        limit = self._limit()
        # A limit counts global batches, so that the samples scored do not depend on the layout.
        limit_unit = self._global_batch_size() or batch_size

        if source.is_stream:
            stream = factory.stream(source)
            most_samples = None
            if isinstance(limit, int):
                most_samples = limit * limit_unit
            streamed = StreamPass(stream, name, batch_size, factory.group, most_samples)
            streamed.settings = factory.settings(source, source.dataset, batch_size, stream)
            return streamed

        indexed = IndexedPass(source, name, batch_size, self._config.seed, factory.group)
        factory.check_same_length(source, indexed.total)
        indexed.total = limited(indexed.total, limit, limit_unit)
        indexed.settings = factory.settings(source, indexed.upcoming(), batch_size)
        return indexed

    def _batch_size(self, source: Source) -> int:
        """Returns how many samples a device evaluates at once: the first of these that is known."""
        data = self._config.data
        training_batch = self._training_batch()
        if isinstance(data.eval_batch_size, int):
            return data.eval_batch_size
        if self._factory.project.has_own_loaders:
            return source.batch_size
        if training_batch:  # which may be far larger than a small training set
            return min(training_batch.micro, MOST_SAMPLES)
        if isinstance(data.per_device_batch_size, int):
            return data.per_device_batch_size
        return self._saved.microbatch_size or _DEFAULT_BATCH_SIZE

    def _global_batch_size(self) -> int | None:
        training_batch = self._training_batch()
        if training_batch:
            return training_batch.size
        if self._saved.global_size:
            return self._saved.global_size
        if isinstance(self._config.data.global_batch_size, int):
            return self._config.data.global_batch_size
        return None

    def _limit(self) -> float | None:
        """Returns Lightning's limit for the split: a number of batches, or a fraction."""
        extra = self._config.trainer.extra
        return (
            extra.get("overfit_batches")
            or int(extra.get("fast_dev_run", 0))
            or extra.get(f"limit_{self.split}_batches")
            or None
        )


def _by_name(loaders: Any) -> dict[str, Any]:
    """Returns what a `val_dataloader` method may return as a dict of single loaders."""
    if isinstance(loaders, CombinedLoader):
        loaders = loaders.iterables
    if loaders is None:
        return {}
    if isinstance(loaders, dict):
        return {str(name): loader for name, loader in loaders.items()}
    if not isinstance(loaders, list | tuple):
        loaders = [loaders]
    return {f"dataloader_idx_{number}": loader for number, loader in enumerate(loaders)}
