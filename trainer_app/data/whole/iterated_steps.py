"""Gives the steps of whole batches from loaders that can only be iterated over."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer_app.data.loading import Microbatch
from trainer_app.data.stateful.attributes import open_iterators
from trainer_app.data.stateful.batches import holder_of_state, readable_batches, why_not_resumable
from trainer_app.data.stateful.reader import StatefulReader, known_gap
from trainer_app.data.steps import Position, Step, limited
from trainer_app.data.whole.batch import WholeBatch, count_samples
from trainer_app.data.whole.iterated import BatchReader, IteratedLoaders, share_batch
from trainer_app.data.whole.steps import WholeStepSource
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import ceil_div
from trainer_app.plan.whole_batches import WholeBatches


@dataclass(frozen=True)
class _ReadBatches:
    """What the ranks have read for one step."""

    own: list[WholeBatch]
    counts: list[int]  # of batches, by rank
    samples: int  # over all ranks
    has_more: bool  # on any rank


class IteratedWholeSteps(WholeStepSource):
    """Gives the steps of loaders that can only be iterated over.

    Each epoch has a reader of its own, which `open` makes and brings to the position.
    `make_again` calls the user's method once more, and `on_used_up` is called for an epoch for
    which an iterator has no batches left. Every rank must call the constructor.
    """

    def __init__(
        self,
        iterated: IteratedLoaders,
        batch: WholeBatches,
        seed: int,
        group: Group,
        limit: float | None,
        drop_last: bool,
        make_again: Callable[[], Any],
        on_used_up: Callable[[], None],
    ) -> None:
        super().__init__(iterated.loaders, batch, seed, group, limit, drop_last)
        self.iterated = iterated
        self.is_sharded = iterated.is_sharded
        self._make_again = make_again
        self._on_used_up = on_used_up
        self._opened: BatchReader | None = None  # by `open`, until `epoch` takes it
        self._padding_batch: Any = None
        self._batches_to_read = batch.microbatches  # on this rank, in a step
        if iterated.is_sharded:
            self._batches_to_read = self._share(group.rank)
        self._update_length()
        if self.length is None and isinstance(limit, float) and limit != 1:
            raise Refused(
                f"{self.key} has no length to take a fraction of.\nLimit it by a number of steps."
            )

    def use_own_state(self, warn: Callable[[str], None]) -> None:
        """Has a loader with a state read so that it can resume from that."""
        holders = [holder_of_state(member) for member in self.loaders.members]
        if all(holder is None for holder in holders):
            return
        problem = why_not_resumable(self.iterated) or known_gap(holders[0])
        # The ranks save their places together, so they must agree.
        self.why_state_is_unused = next(filter(None, self.group.all_gather(problem)), None)
        if not self.why_state_is_unused:
            batches = readable_batches(self.iterated)
            self.reader = StatefulReader(batches, self.iterated.report_progress, warn)

    def items_taken(self, position: Position) -> int:
        return position.index * self._batches_to_read

    def repeat_epochs(self, epochs: range, most_steps: int) -> None:
        """Takes from a generator what it gave in those epochs of the run that is being resumed."""
        if not self.iterated.is_one_shot:
            return
        for epoch in epochs:
            reader = self.iterated.open(epoch)
            reader.skip_to(min(self._max_steps() or most_steps, most_steps) * self._batches_to_read)

    def open(self, position: Position) -> None:
        """Begins the position's epoch, and reads up to its step. See `StepSource.open`."""
        if self.reader:
            self._open_with_state(self.reader, position)
            return
        reader = self.iterated.open(position.epoch)
        self._opened = reader
        self._update_length()

        def catch_up() -> None:
            if position.index > 0:
                reader.skip_to(self.items_taken(position))
                reader.has_more()

        self.wrap_open(catch_up)

    def _open_with_state(self, stateful: StatefulReader, position: Position) -> None:
        stateful.end_epoch()
        self.iterated.set_epoch(position.epoch)
        length = self.iterated.length()
        self._update_length()
        iterators = []

        def catch_up() -> None:
            taken = self.items_taken(position)
            self._opened = BatchReader(stateful.open(position.epoch, taken), length, taken)
            if taken:
                self._opened.has_more()
                iterators.extend(open_iterators(stateful.readable.holder))

        self.wrap_open(catch_up)
        # That has put the checkpoint's attributes back, with None for an iterator. A loader such
        # as torchdata's gets its state from there.
        for attributes, name, iterator in iterators:
            attributes[name] = iterator
            stateful.reopened.add(name)
        stateful.note_loaded()

    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch. See `StepSource.epoch`."""
        if self._opened is None:
            self.open(position)
        reader = self._opened
        assert reader is not None
        self._opened = None
        for index in itertools.count(position.index):
            step = self._read_step(reader, index)
            if self.reader:
                self.reader.advance(index * self._batches_to_read)
            if self.reader and (step is None or step.is_last):
                self.reader.end_epoch()
            if step is None:
                if index == 0:
                    self._handle_empty_epoch(position, reader.taken)
                return
            yield step
            if step.is_last:
                return

    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns the batches of the user's loader, from its beginning."""
        return iter(self)

    def __iter__(self) -> Iterator[Any]:
        """Iterates over the user's loader, or over a new one if that would take from the run's."""
        if any(isinstance(member, Iterator) for member in self.loaders.members):
            return iter(self._make_again())
        return super().__iter__()

    @property
    def length_may_vary(self) -> bool:
        return True

    @property
    def order_depends_on_layout(self) -> bool:
        return self.iterated.is_sharded

    def _share(self, rank: int) -> int:
        """Returns how many of a full step's batches run on a rank."""
        return len(range(rank, self.batch.microbatches, self.group.world_size))

    def _update_length(self) -> None:
        lengths = self.group.all_gather(self.iterated.length())
        known = [length for length in lengths if length is not None]
        if len(known) < len(lengths):
            return
        if not self.iterated.is_sharded:
            self._set_length(min(known))
            if min(known) != max(known):
                raise Refused(
                    f"{self.key} has {min(known)} batches on one rank and {max(known)} on another."
                    "\nGive every node the whole data set: sharing it out is done for you."
                )
            return
        self._set_length(sum(known))
        shares = [(length, self._share(rank)) for rank, length in enumerate(known)]
        if self._drop_last:
            steps = min(length // share for length, share in shares)
        else:
            steps = max(ceil_div(length, share) for length, share in shares)
        self.steps_per_epoch = limited(steps, self._limit)

    def _max_steps(self) -> int | None:
        """Returns the most steps that the epoch may have, if anything limits them."""
        if self.steps_per_epoch is None and isinstance(self._limit, int):
            return self._limit
        return self.steps_per_epoch

    def _read_step(self, reader: BatchReader, index: int) -> Step | None:
        """Reads the next step, and returns None if too few batches are left for one."""
        if self.iterated.is_sharded:
            read = self._read_own_batches(reader, index)
        else:
            read = self._read_all_batches(reader, index)
        is_short = sum(read.counts) < self.batch.microbatches
        if sum(read.counts) == 0 or (is_short and self._drop_last):
            return None

        padding = [Microbatch(self._padding_batch, ())] * (max(read.counts) - len(read.own))
        step = Step(
            read.samples,
            microbatch_count=max(read.counts),
            microbatches=iter([*read.own, *padding]),
            is_last=not read.has_more,
            weight=self.batch.microbatches,
        )
        if self.iterated.is_sharded:
            step.taken = [(index + 1) * self._share(rank) for rank in range(len(read.counts))]
        return step

    def _read_all_batches(self, reader: BatchReader, index: int) -> _ReadBatches:
        """Reads all of the step's batches, and keeps this rank's."""
        world_size = self.group.world_size
        own = []
        batch_counts = [0] * world_size
        samples = 0
        for slot, batch in enumerate(reader.take(self.batch.microbatches)):
            microbatch = self._named(batch, index, slot)
            samples += microbatch.samples
            batch_counts[slot % world_size] += 1
            if slot == 0:
                self._padding_batch = batch
            if slot % world_size == self.group.rank:
                own.append(microbatch.with_batch(self.settings.finish(batch)))
        return _ReadBatches(own, batch_counts, samples, self._has_more(reader, index))

    def _read_own_batches(self, reader: BatchReader, index: int) -> _ReadBatches:
        """Reads this rank's batches from loaders that give each rank its own."""
        rank = self.group.rank
        world_size = self.group.world_size
        slots = range(rank, self.batch.microbatches, world_size)
        pairs = zip(slots, reader.take(len(slots)), strict=False)
        own = [self._named(self.settings.finish(batch), index, slot) for slot, batch in pairs]
        if own:
            self._padding_batch = own[0].batch

        counts = [0] * world_size
        counts[rank] = len(own)
        own_samples = sum(microbatch.samples for microbatch in own)
        numbers = [*counts, own_samples, self._has_more(reader, index), self._padding_batch is None]
        totals = [int(total) for total in self.group.sum(numbers, "batches of an iterable")]
        *batch_counts, samples, ranks_with_more, ranks_without_padding = totals
        if ranks_without_padding:
            self._padding_batch = share_batch(self._padding_batch, self.group)
        return _ReadBatches(own, batch_counts, samples, ranks_with_more > 0)

    def _has_more(self, reader: BatchReader, index: int) -> bool:
        """Returns whether another step follows. At a limit, a generator must not be read ahead."""
        return index + 1 != self._max_steps() and reader.has_more()

    def _named(self, batch: Any, index: int, slot: int) -> WholeBatch:
        number = index * self.batch.microbatches + slot
        return WholeBatch(batch, [f"batch {number}"], count_samples(batch))

    def _handle_empty_epoch(self, position: Position, batches: int) -> None:
        if position.step == 0:
            raise self._no_step(batches)
        if not any(isinstance(member, Iterator) for member in self.loaders.members):
            raise Refused(
                f"{self.key} gives too few batches for a step in epoch {position.epoch}.\n"
                "Make its __iter__ start again each time."
            )
        self._on_used_up()
