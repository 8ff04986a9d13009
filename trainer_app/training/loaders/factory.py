"""What the loaders of training and of evaluation have in common."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, default_collate

from trainer_app.data import own_iter, workers
from trainer_app.data import source as sources
from trainer_app.data.loading import LoaderSettings
from trainer_app.data.source import Source
from trainer_app.data.stream import Stream, open_stream
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.data.whole.iterated import IteratedLoaders
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.phrases import plural
from trainer_app.protocol import forking
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training.project import Project


@dataclass(frozen=True)
class WorkerCount:
    """How many loader workers each rank has for a split."""

    number: int
    reason: str = ""  # where the number was ours to choose


def why_not_rebatchable(loaders: LoaderGroup) -> str | None:
    """Returns why the loaders have no single samples that could be cut anew, if they have none."""
    if not loaders.is_single:
        return f"{loaders.key} returns several loaders, whose batches stay whole"
    [loader] = loaders.members
    if not isinstance(loader, DataLoader):
        return f"{loaders.key} returns a {type(loader).__name__}, whose batches stay whole"
    if loader.batch_sampler is None:
        return f"{loaders.key} has batch_size=None, so its batches stay whole"
    return None


class LoaderFactory:
    """Takes the user's loaders apart, and decides how ours load.

    `workers_may_persist()` says whether the data sets stay as they are between epochs. See
    `Source.is_legacy` for `is_legacy`.
    """

    def __init__(
        self,
        rank: Rank,
        group: Group,
        project: Project,
        workers_may_persist: Callable[[], bool],
        is_legacy: bool = False,
    ) -> None:
        self._rank = rank
        self._workers_may_persist = workers_may_persist
        self.warn = rank.warn
        self.config = rank.config
        self.group = group
        self.project = project
        self.is_legacy = is_legacy
        self.worker_counts: dict[str, WorkerCount] = {}  # by split

    def loaders(self, users_loader: Any, split: str, name: str | None = None) -> LoaderGroup:
        """Returns the loaders that make a batch together. Give a `name` if the split has more."""
        key = f"data.{split}_dataset"
        if self.project.has_own_loaders:
            key = f"{type(self.project.data_owner).__name__}.{split}_dataloader()"
        if name:
            key += f".{name}"
        loaders = LoaderGroup(users_loader, key)
        for member in loaders.members or [users_loader]:
            can_iterate = isinstance(member, Iterable) or hasattr(member, "__getitem__")
            if not can_iterate or isinstance(member, str) or not loaders.members:
                raise Refused(
                    f"{key} returns {member!r:.100}, which has no batches.\n"
                    "Return a DataLoader, several in a list or a dict, or any iterable of batches."
                )
        return loaders

    def source_to_rebatch(self, loaders: LoaderGroup, split: str) -> Source:
        """Returns the parts of a single DataLoader, whose samples are to be cut anew."""
        [loader] = loaders.members
        source = sources.inspect(loader, loaders.key, split, keeps_batches=False)
        source.is_legacy = self.is_legacy
        if own_iter.has_own_iter(loader) and not self.is_legacy:
            self._try_own_iter(source)
        return source

    def indexed_sources(self, loaders: LoaderGroup, split: str) -> list[Source] | None:
        """Returns each loader's parts, or None unless any one batch can be loaded by itself."""
        for loader in loaders.members:
            if not isinstance(loader, DataLoader) or sources.is_stream(loader.dataset):
                return None
        parts = [
            sources.inspect(loader, loaders.member_key(number), split, keeps_batches=True)
            for number, loader in enumerate(loaders.members)
        ]
        if not any(map(own_iter.has_own_iter, loaders.members)):
            return parts
        # An evaluation runs that `__iter__` over a rank's own batches, which keeps its scores exact
        # with drop_last or a DistributedSampler. data.rebatch=false is the way to forgo that.
        if split == "train" or not loaders.is_single or self.config.data.rebatch is False:
            return None
        self._try_own_iter(parts[0])
        if parts[0].runs_own_iter:
            return parts
        return None

    def iterated(self, loaders: LoaderGroup, split: str) -> IteratedLoaders:
        """Prepares loaders that can only be iterated over. They keep their own workers."""
        own_workers = sum(getattr(member, "num_workers", 0) for member in loaders.members)
        self.worker_counts[split] = WorkerCount(own_workers, "as its loader has")
        sharded = self.config.data.sharded
        seed = self.config.seed
        return IteratedLoaders(loaders, split, seed, sharded, self.group, self._report_progress)

    def stream(self, source: Source) -> Stream:
        """Opens an iterable data set."""
        sharded = self.config.data.sharded
        return open_stream(source, self.config.seed, sharded, self.group, self._report_progress)

    def check_same_length(self, key: str, length: int | None, unit: str = "sample") -> None:
        """Refuses a data set whose length differs between the ranks."""
        lengths = self.group.all_gather(length)
        for rank, other in enumerate(lengths):
            if other != lengths[0]:
                raise Refused(
                    f"{key} has {lengths[0]} {plural(unit)} on rank 0 and {other} on rank {rank}.\n"
                    "Give every node the whole data set: sharing it out is done for you."
                )

    def settings(
        self,
        loaded: Sequence[Source],
        items: Iterable[Any],
        items_per_batch: int,
        stream: Stream | None = None,
        batches: Callable[[int], Iterable[Any]] | None = None,
    ) -> LoaderSettings:
        """Decides how sources are loaded together.

        `items` are their samples or their batches, which are timed if the workers are left to us.
        Where workers also collate the samples, `batches(size)` gives them collated.
        """
        collating = None
        # Torch's own function needs no GPU, and costs less than receiving its result does.
        if batches and loaded[0].collate is not default_collate:
            collating = workers.Collating(batches, items_per_batch)
        count = self._choose_workers(loaded, items, items_per_batch, collating)
        if stream:
            count = self._limit_workers(count, stream)
        self.worker_counts[loaded[0].split] = count
        has_set_epoch = any(hasattr(source.dataset, "set_epoch") for source in loaded)
        return LoaderSettings(
            self.config.seed,
            count.number,
            pin=self.group.device.pins_memory,
            persistent=self._workers_may_persist() and not has_set_epoch,
        )

    def settings_of_iterated(self) -> LoaderSettings:
        """Returns the settings for loaders that keep their own workers."""
        return LoaderSettings(self.config.seed, pin=self.group.device.pins_memory)

    def _try_own_iter(self, source: Source) -> None:
        [agreed] = self.group.max([own_iter.try_out(source)], "a loader's own __iter__")
        source.own_iter = sources.OwnIter(int(agreed))

    def _report_progress(self) -> None:
        """Makes reading through data count as progress, and not as a hang."""
        heartbeat = self._rank.heartbeat
        heartbeat.mark(Phase(heartbeat.phase), heartbeat.timeout)

    def _choose_workers(
        self,
        loaded: Sequence[Source],
        items: Iterable[Any],
        items_per_batch: int,
        collating: workers.Collating | None,
    ) -> WorkerCount:
        stated = self.config.data.num_workers[loaded[0].split]
        if stated != "auto":
            return WorkerCount(stated)
        if self.config.trainer.extra.get("fast_dev_run"):
            return WorkerCount(0)

        def start_worker(worker_id: int) -> None:
            for source in loaded:
                source.start_worker(worker_id)

        if forking.is_allowed():
            cost = workers.probe(items, start_worker, collating)
            number, reason = workers.choose(cost, items_per_batch, self._rank.place.cores)
            if cost is None:  # not even for a worker_init_fn
                return WorkerCount(number, reason)
        else:  # A spawned worker takes seconds to start, and so would the measurement.
            number = max(source.loader.num_workers for source in loaded)
            reason = "not measured, since workers are spawned here"
        if number == 0 and any(source.worker_init for source in loaded):
            return WorkerCount(1, "its loader has a worker_init_fn")
        return WorkerCount(number, reason)

    def _limit_workers(self, count: WorkerCount, stream: Stream) -> WorkerCount:
        """Allows an iterable several workers only if it divides its samples among them."""
        is_ours_to_choose = self.config.data.num_workers[stream.source.split] == "auto"
        keeps_one_order = is_ours_to_choose and not stream.sharded
        if count.number > 1 and (keeps_one_order or not stream.divides_among_workers()):
            count = WorkerCount(1, "more would repeat or reorder the iterable's samples")
        # The number of workers decides the order of samples, so the ranks must agree on it.
        [number] = self.group.max([count.number], "an iterable's workers")
        return WorkerCount(int(number), count.reason)
