"""The loaders of one split for validation, test or prediction."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytorch_lightning.utilities.combined_loader import CombinedLoader

from trainer_app.data.limits import MOST_SAMPLES
from trainer_app.data.own_iter import has_own_iter
from trainer_app.data.passes import EvaluationPass, IndexedPass, StreamPass
from trainer_app.data.samplers import EndlessSamplerError
from trainer_app.data.source import Source, is_stream
from trainer_app.data.stand_in import LoaderStandIn
from trainer_app.data.steps import limited
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.data.whole.iterated import IteratedLoaders
from trainer_app.data.whole.passes import IndexedWholePass, IteratedWholePass
from trainer_app.errors import Refused
from trainer_app.plan.whole_batches import AnyBatch
from trainer_app.training.loaders.factory import LoaderFactory, why_not_rebatchable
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
        training_batch: Callable[[], AnyBatch | None],
        saved: SavedBatch,
    ) -> None:
        self.split = split
        self.group = factory.group
        self._factory = factory
        self._config = factory.config
        self._observer = observer
        self._training_batch = training_batch
        self._saved = saved
        self._users_method = getattr(factory.project.data_owner, f"{split}_dataloader")
        self._passes: list[EvaluationPass] | None = None
        self._as_the_user_arranged: Any = None

    def passes(self) -> list[EvaluationPass]:
        """Returns the passes, and builds them the first time."""
        if self._passes is None:
            with self._observer.building():
                self._passes = self._build()
        return self._passes

    def for_lightning(self) -> Any:
        """Returns the passes as `val_dataloader` would: alone, or in the user's list or dict."""
        passes = self.passes()
        if self._as_the_user_arranged is not None:
            return self._as_the_user_arranged
        if len(passes) == 1:
            return LoaderStandIn(passes[0])
        return [LoaderStandIn(each) for each in passes]

    def forget(self) -> None:
        """Has the passes built anew when they are next asked for."""
        self._passes = None

    def _build(self) -> list[EvaluationPass]:
        users_loader = self._observer.make_loader(self.split, self._users_method)
        if users_loader is None:
            return []
        loaders = self._one_for_each_pass(users_loader)
        passes = [self._build_pass(loaders, number) for number in range(len(loaders))]
        returned = LoaderGroup(users_loader, key="")
        if self._factory.project.has_own_loaders and not self._is_one_pass(returned):
            self._as_the_user_arranged = returned.arrange([LoaderStandIn(each) for each in passes])
        return passes

    def _is_one_pass(self, returned: LoaderGroup) -> bool:
        """Returns whether the loaders make each batch together. Others are scored one by one."""
        is_combined = isinstance(returned.users_loader, CombinedLoader)
        return is_combined and returned.mode != "sequential" and not self._factory.is_legacy

    def _one_for_each_pass(self, users_loader: Any) -> list[tuple[str, LoaderGroup]]:
        """Returns the name and the loaders of each pass."""
        returned = LoaderGroup(users_loader, key="")
        by_name = _by_name(returned)
        if self._is_one_pass(returned):
            by_name = {"dataloader_idx_0": returned.users_loader}
        return [
            (name, self._factory.loaders(loader, self.split, name if len(by_name) > 1 else None))
            for name, loader in by_name.items()
        ]

    def _build_pass(self, named: list[tuple[str, LoaderGroup]], number: int) -> EvaluationPass:
        name, loaders = named[number]
        built: EvaluationPass
        if self._must_cut_anew(loaders):
            source = self._factory.source_to_rebatch(loaders, self.split)
            self._refuse_dropping_own_iter(source)
            try:
                built = self._sample_pass(source, name)
            except EndlessSamplerError:
                raise Refused(
                    f"the sampler of {source.key} does not end.\n"
                    "Give it a length, or leave data.eval_batch_size at auto."
                ) from None
        else:
            built = self._whole_pass(loaders, name, number)

        if isinstance(built, IndexedPass):
            self._note_in_use(built.source, number)
        elif isinstance(built, IndexedWholePass):
            self._note_in_use(built.sources[0], number)
        return built

    def _note_in_use(self, source: Source, number: int) -> None:
        """Has a resume restore the attributes of a loader's data set and collate function."""
        self._observer.note_in_use(f"{self.split}_dataset.{number}", source.dataset)
        self._observer.note_in_use(f"{self.split}_loader.{number}", source.loader)

    def _must_cut_anew(self, loaders: LoaderGroup) -> bool:
        """Returns whether the pass makes its own batches of the loader's samples."""
        obstacle = why_not_rebatchable(loaders)
        size = self._config.data.eval_batch_size
        if obstacle and size != "auto":
            raise Refused(
                f"data.eval_batch_size={size} asks for a number of samples, but {obstacle}.\n"
                "Leave data.eval_batch_size at auto."
            )
        if obstacle:
            return False
        if size != "auto" or self._factory.is_legacy or not self._factory.project.has_own_loaders:
            return True
        # Cutting a stream by its loader's batch size gives that loader's batches.
        [loader] = loaders.members
        return is_stream(loader.dataset) and not has_own_iter(loader)

    def _refuse_dropping_own_iter(self, source: Source) -> None:
        if has_own_iter(source.loader) and not source.runs_own_iter and not source.is_legacy:
            raise Refused(
                f"data.eval_batch_size would cut the batches of {source.key} anew, but "
                f"{type(source.loader).__name__}.__iter__ makes its own.\n"
                "Leave data.eval_batch_size at auto."
            )

    def _whole_pass(self, loaders: LoaderGroup, name: str, number: int) -> EvaluationPass:
        factory = self._factory
        seed = self._config.seed
        limit = self._limit()
        with suppress(EndlessSamplerError):
            if sources := factory.indexed_sources(loaders, self.split):
                indexed = IndexedWholePass(loaders, sources, name, seed, factory.group, limit)
                factory.check_same_length(loaders.key, indexed.total, indexed.unit)
                indexed.settings = factory.settings(sources, indexed.upcoming(), 1)
                return indexed

        def make_again() -> IteratedLoaders:
            _, new_loaders = self._one_for_each_pass(self._users_method())[number]
            return factory.iterated(new_loaders, self.split)

        iterated = factory.iterated(loaders, self.split)
        whole = IteratedWholePass(iterated, make_again, name, seed, factory.group, limit)
        whole.settings = factory.settings_of_iterated()
        return whole

    def _sample_pass(self, source: Source, name: str) -> EvaluationPass:
        factory = self._factory
        batch_size = self._batch_size(source)
        limit = self._limit()
        # A limit counts batches whose size does not depend on the layout: the loader's own where
        # they are kept, and else global batches.
        limit_unit = self._global_batch_size() or batch_size
        is_users_size = self._config.data.eval_batch_size == "auto" and not source.is_legacy
        if is_users_size and factory.project.has_own_loaders:
            limit_unit = batch_size

        if source.is_stream:
            stream = factory.stream(source)
            most_samples = None
            if isinstance(limit, int):
                most_samples = limit * limit_unit
            streamed = StreamPass(stream, name, batch_size, factory.group, most_samples)
            streamed.settings = factory.settings([source], source.dataset, batch_size, stream)
            return streamed

        indexed = IndexedPass(source, name, batch_size, self._config.seed, factory.group)
        factory.check_same_length(source.key, indexed.total)
        indexed.total = limited(indexed.total, limit, limit_unit)
        indexed.settings = factory.settings(
            [source], indexed.upcoming(), batch_size, batches=indexed.upcoming_batches
        )
        return indexed

    def _batch_size(self, source: Source) -> int:
        """Returns how many samples a device evaluates at once: the first of these that is known."""
        data = self._config.data
        training_batch = self._training_batch()
        if isinstance(data.eval_batch_size, int):
            return data.eval_batch_size
        if self._factory.project.has_own_loaders:
            return source.batch_size
        if (
            training_batch and training_batch.micro
        ):  # which may be far larger than a small training set
            return min(training_batch.micro, MOST_SAMPLES)
        if isinstance(data.per_device_batch_size, int):
            return data.per_device_batch_size
        return self._saved.microbatch_size or _DEFAULT_BATCH_SIZE

    def _global_batch_size(self) -> int | None:
        training_batch = self._training_batch()
        if training_batch and training_batch.size:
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


def _by_name(loaders: LoaderGroup) -> dict[str, Any]:
    """Returns the single loaders, by their keys if they came in a plain dict."""
    iterables = loaders.iterables
    if isinstance(iterables, dict) and len(iterables) == len(loaders.members):
        return dict(zip(map(str, iterables), loaders.members, strict=True))
    return {f"dataloader_idx_{number}": loader for number, loader in enumerate(loaders.members)}
