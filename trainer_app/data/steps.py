"""A training set as steps: step k of an epoch owns positions kG to (k+1)G of that epoch's order."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_app.data import limits
from trainer_app.data.loading import Fetch, LoaderSettings, Microbatch, MicrobatchLoader
from trainer_app.data.source import Source, empty
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div

PADDING_SAMPLES = 2  # samples, where there are that many: BatchNorm refuses one


@dataclass
class Position:
    """The data's whole state."""

    step: int = 0
    epoch: int = 0
    index: int = 0  # steps done in this epoch
    samples: int = 0
    taken: list[int] = field(
        default_factory=list
    )  # in this epoch, by rank, of a stream that shards itself

    def advance(self, step: "Step") -> None:
        self.step, self.index, self.samples = (
            self.step + 1,
            self.index + 1,
            self.samples + step.samples,
        )
        self.taken = step.taken
        if step.is_last:
            self.next_epoch()

    def next_epoch(self) -> None:
        self.epoch, self.index, self.taken = self.epoch + 1, 0, []


@dataclass
class Step:
    samples: int  # over all ranks
    microbatch_count: int  # microbatches on each rank
    microbatches: Iterator[Microbatch]
    is_last: bool
    taken: list[int] = field(default_factory=list)


def limited(total: int, limit: float | None, unit: int = 1) -> int:
    """Lightning's limit_*_batches: a fraction of the total, or a count of units."""
    if limit is None:
        return total
    return max(1, int(total * limit)) if isinstance(limit, float) else min(total, limit * unit)


class StepSource:
    """The base of what stands in for the training loader. Its length is in steps, so it is the same on any layout."""

    length: int | None = None  # samples in an epoch
    per_epoch: int | None = None

    @property
    def dataset_length(self) -> int | None:
        """The data set's length now, if that alone decides an epoch's: it is indexed, and has no sampler."""
        return None

    @property
    def order_depends_on_layout(self) -> bool:
        """Whether another number of ranks or workers would take the samples in another order."""
        return False

    def redraw(self, epoch: int) -> None:
        """Has the user's sampler, if there is one, draw that epoch's order again."""

    def __init__(self, source: Source, batch: Batch, seed: int, group: Group) -> None:
        self.source, self.batch, self.seed, self.group = source, batch, seed, group
        self.dataset, self.collate_fn, self.batch_size = source.dataset, source.collate, batch.size
        self.settings = LoaderSettings(seed)

    def __len__(self) -> int:
        if self.per_epoch is None:
            raise TypeError("an iterable data set has no length")
        return self.per_epoch

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """For a module that looks at its data. It leaves the training's own position alone."""
        samples = self.upcoming(Position())
        while some := list(itertools.islice(samples, self.batch.micro)):
            yield self.source.collate(some)

    def _count(self, length: int, limit: float | None) -> None:
        size = self.batch.size
        self.length = length
        self.per_epoch = limited(
            length // size if self.source.drop_last else ceil_div(length, size), limit
        )
        if length == 0:
            raise empty(self.source.key)
        if length < size and self.source.drop_last:
            raise self._no_full_step(length)
        limits.check_step(self.source, self.batch, length)

    def _no_full_step(self, length: int) -> Refused:
        return Refused(
            f"{self.source.key} has {length} samples, and drop_last leaves no step of {self.batch.size}.\n"
            "Lower data.global_batch_size, or do not drop the last step."
        )

    def samples_in(self, steps: int) -> int:
        """Returns how many samples so many full steps take."""
        return steps * self.batch.size

    def upcoming(self, at: Position) -> Iterator[Any]:
        """Samples from the position on, for measuring. It needs no other rank."""
        raise NotImplementedError

    def epoch(self, at: Position) -> Iterator[Step]:
        """The rest of the epoch. Use up each step's microbatches before taking the next."""
        raise NotImplementedError


class IndexedStepSource(StepSource):
    def __init__(
        self,
        source: Source,
        batch: Batch,
        seed: int,
        group: Group,
        at: Position,
        limit: float | None,
    ):
        super().__init__(source, batch, seed, group)
        self._limit, self._loader = limit, None
        self._ordered: tuple[int, Sequence[Any]] = (-1, ())
        self._order(at.epoch)

    _loader: MicrobatchLoader | None

    @property
    def dataset_length(self) -> int | None:
        if self.source.sampler is not None:
            return None
        return len(self.dataset)

    def redraw(self, epoch: int) -> None:
        self._ordered = (-1, ())
        self._order(epoch)

    def _order(self, epoch: int) -> Sequence[Any]:
        if (
            self._ordered[0] != epoch or self.source.sampler is None
        ):  # a hook may have resized the data set
            self.source.set_epoch(epoch)
            self._ordered = epoch, self.source.order(self.seed, epoch, self.group)
            self._count(len(self._ordered[1]), self._limit)
        return self._ordered[1]

    def upcoming(self, at: Position) -> Iterator[Any]:
        epoch, order = self._ordered
        positions = range(min(at.index * self.batch.size, len(order) - 1), len(order))
        return Fetch(self.source, self.seed).glimpse(epoch, map(order.__getitem__, positions))

    def _cuts(
        self, order: Sequence[Any], first: int
    ) -> Iterator[tuple[int, list[tuple[Sequence[Any], bool]]]]:
        """For each step, its size and this rank's microbatches, each with whether it is real."""
        size = self.batch.size
        cut = functools.cache(self.batch.cut)
        for start in range(first * size, len(self) * size, size):
            samples = min(size, len(order) - start)
            filler = range(min(PADDING_SAMPLES, self.batch.micro, samples))
            parts = cut(samples, self.group.rank)
            yield (
                samples,
                [
                    (order[start + (p or filler).start : start + (p or filler).stop], bool(p))
                    for p in parts
                ],
            )

    def epoch(self, at: Position) -> Iterator[Step]:
        epoch, first = at.epoch, at.index
        self._loader = self._loader or MicrobatchLoader(self.source, self.settings)
        ours, theirs = itertools.tee(self._cuts(self._order(epoch), first))
        batches = self._loader.serve(
            (epoch, indices) for _, parts in theirs for indices, _ in parts
        )
        for index, (samples, parts) in enumerate(ours, first):
            micros = (Microbatch(next(batches), indices if real else ()) for indices, real in parts)
            yield Step(samples, len(parts), micros, is_last=index + 1 == self.per_epoch)
