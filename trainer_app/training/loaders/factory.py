"""What the loaders of training and of evaluation have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from trainer_app.data import source as sources
from trainer_app.data import workers
from trainer_app.data.loading import LoaderSettings
from trainer_app.data.passes import EvaluationPass
from trainer_app.data.source import Source
from trainer_app.data.steps import StepSource
from trainer_app.data.stream import Stream, open_stream
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training.project import Project


@dataclass(frozen=True)
class WorkerCount:
    """How many loader workers each rank has for a split."""

    number: int
    reason: str = ""  # where the number was ours to choose


class LoaderFactory:
    """Takes the user's loaders apart, and decides how ours load.

    `workers_may_persist()` says whether the data sets stay as they are between epochs.
    """

    def __init__(
        self,
        rank: Rank,
        group: Group,
        project: Project,
        workers_may_persist: Callable[[], bool],
    ) -> None:
        self._rank = rank
        self._workers_may_persist = workers_may_persist
        self.config = rank.config
        self.group = group
        self.project = project
        self.worker_counts: dict[str, WorkerCount] = {}  # by split

    def source(self, loader: Any, split: str, name: str | None = None) -> Source:
        """Returns what we keep of a loader. Give its `name` if the split has several."""
        key = f"data.{split}_dataset"
        if self.project.has_own_loaders:
            key = f"{type(self.project.data_owner).__name__}.{split}_dataloader()"
        if name:
            key += f".{name}"
        if isinstance(loader, StepSource | EvaluationPass):  # their method has called one of ours
            return replace(
                loader.source, key=key, split=split, shuffle=False, drop_last=False, wrap_draw=None
            )
        return sources.inspect(loader, key, split)

    def stream(self, source: Source) -> Stream:
        """Opens an iterable data set. Skipping through it counts as progress, and not as a hang."""
        heartbeat = self._rank.heartbeat

        def report_progress() -> None:
            heartbeat.mark(Phase(heartbeat.phase), heartbeat.timeout)

        sharded = self.config.data.sharded
        return open_stream(source, self.config.seed, sharded, self.group, report_progress)

    def check_same_length(self, source: Source, length: int | None) -> None:
        """Refuses a data set whose length differs between the ranks."""
        lengths = self.group.all_gather(length)
        for rank, other in enumerate(lengths):
            if other != lengths[0]:
                raise Refused(
                    f"{source.key} has {lengths[0]} samples on rank 0 and {other} on rank {rank}.\n"
                    "Give every node the whole data set: sharing it out is done for you."
                )

    def settings(
        self, source: Source, samples: Iterable[Any], batch_size: int, stream: Stream | None = None
    ) -> LoaderSettings:
        """Decides how a source is loaded. `samples` are timed if the workers are left to us."""
        count = self._choose_workers(source, samples, batch_size)
        if stream:
            count = self._limit_workers(count, stream)
        self.worker_counts[source.split] = count
        return LoaderSettings(
            self.config.seed,
            count.number,
            pin=self.group.device.is_accelerator,
            persistent=self._workers_may_persist() and not hasattr(source.dataset, "set_epoch"),
        )

    def _choose_workers(self, source: Source, samples: Iterable[Any], size: int) -> WorkerCount:
        stated = self.config.data.num_workers[source.split]
        if stated != "auto":
            return WorkerCount(stated)
        if self.config.trainer.extra.get("fast_dev_run"):
            return WorkerCount(0)
        cost = workers.probe(source, samples)
        number, reason = workers.choose(cost, size, self._rank.place.cores)
        if number == 0 and source.worker_init:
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
