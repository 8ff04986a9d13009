"""Decides whether the training loader's batches are cut anew, and how many samples make a step."""

from dataclasses import dataclass, replace

from trainer_app.data.own_iter import has_own_iter
from trainer_app.data.source import Source
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.errors import Refused
from trainer_app.plan import batch as batch_plan
from trainer_app.plan import whole_batches
from trainer_app.plan.batch import Batch
from trainer_app.plan.whole_batches import WholeBatches
from trainer_app.protocol.rank import Rank
from trainer_app.training.loaders.factory import LoaderFactory, why_not_rebatchable


@dataclass(frozen=True)
class SavedBatching:
    """What a checkpoint says of its run's steps. None stands for what it leaves open.

    Attributes:
        size: The global batch, with the loader that the run began with.
        whole_batches: The batches in a step, if they stayed whole.
        rebatch: Whether the samples were cut anew. A run that branches off decides that afresh.
    """

    size: int | None = None
    whole_batches: int | None = None
    rebatch: bool | None = None


class Batching:
    """Makes those decisions for each training loader of a run.

    `fitted` is the largest microbatch that was found to fit in memory. `planned_ranks` is the
    number of ranks that the job had before it lost any, which a batch that follows the layout
    still follows.
    """

    def __init__(
        self,
        rank: Rank,
        saved: SavedBatching,
        fitted: int | None,
        planned_ranks: int | None = None,
    ) -> None:
        self._rank = rank
        self._config = rank.config
        self._saved = saved
        self._fitted = fitted
        self._planned_ranks = planned_ranks
        self._rebatch = saved.rebatch
        self._first: Batch | None = None
        self._first_loader_size = 0
        self._has_warned = False

    @property
    def first_size(self) -> int | None:
        """The global batch with the run's first loader, if its samples are cut anew."""
        if self._first is None:
            return None
        return self._first.size

    def source_to_rebatch(self, loaders: LoaderGroup, factory: LoaderFactory) -> Source | None:
        """Returns the parts of the loader if its samples are to be cut anew, and else None."""
        source = self._source_to_rebatch(loaders, factory)
        if self._first and not source:
            raise Refused(
                f"the run cuts its samples into steps of {self._first.size}, but now "
                f"{why_not_rebatchable(loaders)}.\n"
                "Start a new run with data.rebatch=false, which keeps every loader's batches."
            )
        self._rebatch = source is not None
        return source

    def give_up_rebatching(self, loaders: LoaderGroup) -> None:
        """Keeps the batches of a loader whole, because its sampler has turned out to be endless."""
        if self._is_asked_to_rebatch() or self._saved.rebatch:
            raise Refused(
                f"the sampler of {loaders.key} does not end, so no epoch of it can be cut into "
                "steps.\nLeave data.rebatch and the batch sizes at auto, and give the number of "
                "batches in a step as data.microbatches_per_step."
            )
        self._rebatch = False
        self._first = None

    def whole_batches(self, loaders: LoaderGroup) -> WholeBatches:
        """Returns how many of the loaders' batches make a step."""
        place = self._rank.place
        return whole_batches.decide(
            self._config,
            place.nodes,
            place.devices,
            saved=self._saved.whole_batches,
            why=why_not_rebatchable(loaders) or "",
            planned_ranks=self._planned_ranks,
        )

    def batch(self, source: Source, is_users_loader: bool) -> Batch:
        """Returns the global batch and its split.

        Where the loader's `batch_size` decided it, a later loader with another one changes it by
        the same factor.
        """
        if self._first is None:
            self._first = self._decide(source.batch_size, self._saved.size)
            self._first_loader_size = source.batch_size
        is_unchanged = source.batch_size == self._first_loader_size
        if is_unchanged or source.is_legacy or source.batched or not is_users_loader:
            return self._first
        if key := whole_batches.stated_size_key(self._config):
            if not self._has_warned:
                self._has_warned = True
                self._rank.warn(
                    f"{source.key} now has batch_size={source.batch_size}, but {key} holds.\n"
                    "Leave that key at auto if the batch is to follow the loader."
                )
            return self._first
        size = batch_plan.ceil_div(self._first.size * source.batch_size, self._first_loader_size)
        batch = self._decide(source.batch_size, size)
        return replace(batch, follows_layout=self._first.follows_layout)

    def _is_asked_to_rebatch(self) -> bool:
        has_size = whole_batches.stated_size_key(self._config) is not None
        return has_size or self._config.data.rebatch is True

    def _decide(self, loader_size: int, size: int | None) -> Batch:
        place = self._rank.place
        batch = batch_plan.decide(
            self._config,
            place.nodes,
            place.devices,
            saved=size,
            loader=loader_size,
            fitted=self._fitted,
            planned_ranks=self._planned_ranks,
        )
        assert batch is not None
        return batch

    def _source_to_rebatch(self, loaders: LoaderGroup, factory: LoaderFactory) -> Source | None:
        """Applies `data.rebatch`. With auto, a run goes on as it began."""
        setting = self._config.data.rebatch
        obstacle = why_not_rebatchable(loaders)
        if obstacle and setting is True:
            raise Refused(
                f"data.rebatch=true asks to cut the samples anew, but {obstacle}.\n"
                "Leave data.rebatch at auto, or return one DataLoader of single samples."
            )
        if obstacle or setting is False:
            return None
        if self._is_asked_to_rebatch() or self._rebatch:
            return factory.source_to_rebatch(loaders, "train")

        [loader] = loaders.members
        if self._rebatch is False or loader.batch_size is None:
            return None
        source = factory.source_to_rebatch(loaders, "train")
        if has_own_iter(loader) and not source.runs_own_iter:
            return None
        return source
