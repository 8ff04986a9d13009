"""Gives the training data to the loop as optimizer steps, from any position in any epoch.

Step k of an epoch takes the positions kG to (k+1)G of that epoch's order, whatever the number of
ranks and microbatches. So the whole state of the data is a `Position`.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_app.data import limits
from trainer_app.data.fetch import Fetch, Request
from trainer_app.data.loading import PADDING_SAMPLES, LoaderSettings, Microbatch, MicrobatchLoader
from trainer_app.data.source import Source, empty
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div


@dataclass
class Step:
    """One optimizer step's data, as one rank sees it.

    Attributes:
        samples: The number of samples over all ranks. It is G, or less at the end of an epoch.
        microbatch_count: How many microbatches each rank gets, padding batches included.
        microbatches: This rank's microbatches, which are loaded on demand. Padding comes last.
        is_last: Whether the epoch ends with this step.
        taken: What `Position.taken` is after this step.
    """

    samples: int
    microbatch_count: int
    microbatches: Iterator[Microbatch]
    is_last: bool
    taken: list[int] = field(default_factory=list)


@dataclass
class Position:
    """How far training has come in the data. Checkpoints store these fields by name.

    Attributes:
        step: The steps done in the whole run.
        epoch: The epoch to which the next step belongs.
        index: The steps done in this epoch.
        samples: The samples taken in the whole run, over all ranks.
        taken: For a stream that gives each rank other samples, how many each rank has taken in
            this epoch. It is empty for any other data.
    """

    step: int = 0
    epoch: int = 0
    index: int = 0
    samples: int = 0
    taken: list[int] = field(default_factory=list)

    def advance(self, step: Step) -> None:
        """Moves past a step, and on to the next epoch if the step was its epoch's last."""
        self.step += 1
        self.index += 1
        self.samples += step.samples
        self.taken = step.taken
        if step.is_last:
            self.next_epoch()

    def next_epoch(self) -> None:
        """Moves to the start of the next epoch."""
        self.epoch += 1
        self.index = 0
        self.taken = []


def limited(total: int, limit: float | None, unit: int = 1) -> int:
    """Returns what one of Lightning's `limit_*_batches` leaves of a total.

    A float is a fraction of the total, and leaves at least 1. An int counts batches of `unit`.
    """
    if limit is None:
        return total
    if isinstance(limit, float):
        return max(1, int(total * limit))
    return min(total, limit * unit)


class StepSource(ABC):
    """Gives the steps of an epoch, from a position. It takes the place of the training loader.

    The training loop calls `epoch` with its `Position`, and advances that position past each step
    that it has trained on. A step source never changes a position, and needs no state in a
    checkpoint: a new one gives the same steps from the same position. Only a step source knows
    which samples a step holds, so ask `samples_in` rather than multiply by the batch size.

    The user's code gets this object as `trainer.train_dataloader`, and from `train_dataloader()`.
    As on a DataLoader, it finds `dataset`, `collate_fn`, `batch_size`, `len()` and iteration. The
    batch size is G and the length is in steps, so both are the same on any layout.

    A subclass implements `epoch` and `upcoming`, and calls `_set_length` when it knows the length.

    Attributes:
        source: The parts of the user's loader. Steps are collated by whatever `source.collate` is
            when they are loaded, so it may be wrapped before the first one.
        batch: How a step is divided into ranks and microbatches.
        settings: The loader's workers and pinning. Set them before the first call of `epoch`.
        length: The samples in the current epoch, before `drop_last` and any limit on its steps.
            It is None if that is not known.
        steps_per_epoch: The steps in the current epoch, after those. It is None if `length` is.
    """

    def __init__(self, source: Source, batch: Batch, seed: int, group: Group) -> None:
        self.source = source
        self.batch = batch
        self.seed = seed
        self.group = group
        self.settings = LoaderSettings(seed)
        self.length: int | None = None
        self.steps_per_epoch: int | None = None
        # The attributes of a DataLoader that the user's code may read.
        self.dataset = source.dataset
        self.collate_fn = source.collate
        self.batch_size = batch.size

    # What the training loop may ask

    @abstractmethod
    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch.

        Every rank must call it and take the same steps, because the ranks may exchange data. They
        all get the same number of steps, and of microbatches in each. Use up a step's microbatches
        before taking the next step.

        The position is read when the first step is taken, and may be advanced from then on.
        `length` and `steps_per_epoch` are brought up to date at that time too. The last step has
        `is_last` set. If the position is at or past the epoch's end, there is no step.
        """

    @abstractmethod
    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns single samples like those that the next steps will take, for measuring them.

        It needs no other rank, and does not change what `epoch` gives. An indexed data set starts
        at the position's step, in the order that was drawn last. A stream starts at its beginning.
        """

    def samples_in(self, steps: int) -> int:
        """Returns how many samples so many full steps take."""
        return steps * self.batch.size

    def redraw(self, epoch: int) -> None:  # noqa: B027 (without a sampler, there is nothing to do)
        """Has the user's sampler, if there is one, draw that epoch's order again.

        Every rank must call it.
        """

    @property
    def dataset_length(self) -> int | None:
        """The data set's length now, if that alone decides the length of an epoch, or else None.

        It does for an indexed data set without a sampler.
        """
        return None

    @property
    def order_depends_on_layout(self) -> bool:
        """Whether another number of ranks or workers would take the samples in another order."""
        return False

    # What the user's code may do with it, as with a DataLoader

    def as_trainer_attribute(self) -> Any:
        """Returns what the user's code finds as `trainer.train_dataloader`."""
        return self

    def __len__(self) -> int:
        """Returns the steps in an epoch, or raises TypeError if they are not known."""
        if self.steps_per_epoch is None:
            raise TypeError("an iterable data set has no length")
        return self.steps_per_epoch

    def __bool__(self) -> bool:
        """Returns True, where Python would otherwise ask for a length that there may not be."""
        return True

    def __iter__(self) -> Iterator[Any]:
        """Yields all the samples, in batches as large as a microbatch, for a look at the data.

        The ranks do not share them out, and the position of the training stays as it is.
        """
        samples = self.upcoming(Position())
        while batch_samples := list(itertools.islice(samples, self.batch.micro)):
            yield self.source.collate(batch_samples)

    # For subclasses

    def _set_length(self, length: int, limit: float | None) -> None:
        """Sets `length` and `steps_per_epoch`, and refuses an epoch with no step or a huge one.

        `limit` is Lightning's `limit_train_batches`, which counts steps here.
        """
        if self.source.drop_last:
            steps = length // self.batch.size
        else:
            steps = ceil_div(length, self.batch.size)
        self.length = length
        self.steps_per_epoch = limited(steps, limit)
        if length == 0:
            raise empty(self.source.key)
        if steps == 0:
            raise self._no_full_step(length)
        limits.check_step(self.source, self.batch, length)

    def _no_full_step(self, length: int) -> Refused:
        """Returns the error for an epoch whose only step `drop_last` would drop."""
        return Refused(
            f"{self.source.key} has {length} samples, "
            f"and drop_last leaves no step of {self.batch.size}.\n"
            "Lower data.global_batch_size, or do not drop the last step."
        )


@dataclass(slots=True)
class _StepIndices:
    """The indices of one rank's microbatches in one step, before they are loaded."""

    samples: int  # over all ranks
    to_load: list[Sequence[Any]]
    to_count: list[Sequence[Any]]  # the same, but empty for a padding batch


class IndexedStepSource(StepSource):
    """Gives the steps of a data set that can be indexed. Each rank loads only its own samples.

    The constructor draws the order of the position's epoch, so every rank must call it.
    """

    def __init__(
        self,
        source: Source,
        batch: Batch,
        seed: int,
        group: Group,
        position: Position,
        limit: float | None,
    ) -> None:
        super().__init__(source, batch, seed, group)
        self._limit = limit
        self._loader: MicrobatchLoader | None = None  # made at first use, when `settings` is final
        self._order: Sequence[Any] = ()
        self._epoch_of_order = position.epoch
        self._draw_order(position.epoch)

    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch. See `StepSource.epoch`."""
        epoch = position.epoch
        first_step = position.index
        if self._loader is None:
            self._loader = MicrobatchLoader(self.source, self.settings)
        # A sampler draws once an epoch. Without one the order is cheap, and is always made again,
        # because a hook may have resized the data set.
        if epoch != self._epoch_of_order or self.source.sampler is None:
            self._draw_order(epoch)

        # Workers load ahead, so the loader reads the same indices through an iterator of its own.
        steps, steps_to_load = itertools.tee(self._step_indices(self._order, first_step))
        batches = self._loader.load(_requests(epoch, steps_to_load))
        for index, step in enumerate(steps, first_step):
            microbatches = (Microbatch(next(batches), indices) for indices in step.to_count)
            is_last = index + 1 == self.steps_per_epoch
            yield Step(step.samples, len(step.to_count), microbatches, is_last)

    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns the samples from the position's step on, and at least the epoch's last one."""
        order = self._order
        start = min(self.samples_in(position.index), len(order) - 1)
        indices = (order[place] for place in range(start, len(order)))
        return Fetch(self.source, self.seed).preview(self._epoch_of_order, indices)

    def redraw(self, epoch: int) -> None:
        """Draws that epoch's order again. Every rank must call it."""
        self._draw_order(epoch)

    @property
    def dataset_length(self) -> int | None:
        """The data set's length now, or None if a sampler decides the length of an epoch."""
        if self.source.sampler is not None:
            return None
        return len(self.dataset)

    def _draw_order(self, epoch: int) -> None:
        self.source.set_epoch(epoch)
        self._order = self.source.order(self.seed, epoch, self.group)
        self._epoch_of_order = epoch
        self._set_length(len(self._order), self._limit)

    def _step_indices(self, order: Sequence[Any], first_step: int) -> Iterator[_StepIndices]:
        """Yields this rank's indices for each step, from `first_step` to the end of the epoch."""
        size = self.batch.size
        cut = functools.cache(self.batch.cut)  # All steps but the last are cut alike.
        for start in range(self.samples_in(first_step), self.samples_in(len(self)), size):
            samples = min(size, len(order) - start)
            step = _StepIndices(samples, [], [])
            for span in cut(samples, self.group.rank):
                if span:
                    indices = order[start + span.start : start + span.stop]
                    step.to_load.append(indices)
                    step.to_count.append(indices)
                else:  # A padding batch repeats the step's first samples.
                    padding_size = min(PADDING_SAMPLES, self.batch.micro, samples)
                    step.to_load.append(order[start : start + padding_size])
                    step.to_count.append(())
            yield step


def _requests(epoch: int, steps: Iterator[_StepIndices]) -> Iterator[Request]:
    """Yields a request to load each microbatch of the steps."""
    for step in steps:
        for indices in step.to_load:
            yield epoch, indices
