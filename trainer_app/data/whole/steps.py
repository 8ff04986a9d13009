"""Gives the user's own batches to the loop as steps of K batches.

Step n of an epoch takes the batches nK to (n+1)K, and the k-th of them runs on rank k mod W.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from trainer_app.data.fetch import collate_seed
from trainer_app.data.loading import Microbatch, MicrobatchLoader
from trainer_app.data.source import Source, empty
from trainer_app.data.steps import Position, Step, StepSource, limited
from trainer_app.data.whole.batch import LoaderGroup, WholeBatch, count_samples
from trainer_app.data.whole.indexed import CombinedFetch, CombinedRequest, EpochBatches
from trainer_app.data.whole.iterated import BatchReader, IteratedLoaders, share_batch
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import ceil_div, count
from trainer_app.plan.whole_batches import WholeBatches


class WholeStepSource(StepSource):
    """What the two sources of whole batches have in common. Their `length` counts batches.

    `drop_last` leaves out an epoch's last step if it has fewer than K batches.
    """

    batch: WholeBatches
    unit = "batch"

    def __init__(
        self,
        loaders: LoaderGroup,
        batch: WholeBatches,
        seed: int,
        group: Group,
        limit: float | None,
        drop_last: bool,
    ) -> None:
        super().__init__(loaders.key, loaders.users_loader, batch, seed, group)
        self.loaders = loaders
        self._limit = limit
        self._drop_last = drop_last

    def samples_in(self, steps: int) -> int:
        """Returns 0, since only loading the batches would tell."""
        return 0

    def as_trainer_attribute(self) -> Any:
        """Returns several loaders in their list or dict, as Lightning does."""
        if self.loaders.is_single:
            return self
        return self.loaders.iterables

    def __iter__(self) -> Iterator[Any]:
        """Iterates over the user's loader. The position of the training stays as it is."""
        return iter(self.users_loader)

    def _set_length(self, length: int) -> None:
        """Sets `length` and `steps_per_epoch`, and refuses an epoch without a step."""
        if self._drop_last:
            steps = length // self.batch.microbatches
        else:
            steps = ceil_div(length, self.batch.microbatches)
        if steps == 0:
            raise self._no_step(length)
        self.length = length
        self.steps_per_epoch = limited(steps, self._limit)

    def _no_step(self, length: int) -> Refused:
        if length == 0:
            return empty(self.key)
        return Refused(
            f"{self.key} has {count(length, 'batch')}, "
            f"and data.drop_last leaves no step of {self.batch.microbatches}.\n"
            "Lower data.microbatches_per_step, or do not drop the last step."
        )


class IndexedWholeSteps(WholeStepSource):
    """Gives the steps of loaders that can be indexed. Each rank loads only its own batches.

    The constructor draws the batches of the position's epoch, so every rank must call it.
    `wrap_draw` is as that of a `Source`, for all the loaders together.
    """

    def __init__(
        self,
        loaders: LoaderGroup,
        sources: list[Source],
        batch: WholeBatches,
        seed: int,
        group: Group,
        position: Position,
        limit: float | None,
        drop_last: bool,
        wrap_draw: Callable[[Callable[[], Any]], Any],
    ) -> None:
        super().__init__(loaders, batch, seed, group, limit, drop_last)
        self.sources = sources
        self.fetch = CombinedFetch(loaders, sources, seed)
        self._wrap_draw = wrap_draw
        self._has_sampler = any(source.sampler is not None for source in sources)
        self._loader: MicrobatchLoader | None = None  # made at first use, when `settings` is final
        self.redraw(position.epoch)

    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch. See `StepSource.epoch`."""
        if self._loader is None:
            self._loader = MicrobatchLoader(self.fetch, self.settings, self.fetch.start_worker)
        # Without a sampler the order is cheap, and a hook may have resized the data set.
        if position.epoch != self._epoch_of_batches or not self._has_sampler:
            self.redraw(position.epoch)
        steps_before_epoch = position.step - position.index
        indices = range(position.index, len(self))

        # Workers load ahead, so the loader reads the same requests through an iterator of its own.
        all_requests = (self._requests(index, steps_before_epoch) for index in indices)
        by_step, to_load = itertools.tee(all_requests)
        batches = self._loader.load(itertools.chain.from_iterable(to_load))
        for index, requests in zip(indices, by_step, strict=True):
            is_last = index + 1 == self.steps_per_epoch
            step = Step(0, len(requests), iter(()), is_last, weight=self.batch.microbatches)
            step.microbatches = self._microbatches(step, self._numbers(index), requests, batches)
            yield step

    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns the batches from the position's step on, and at least the epoch's last one."""
        first = min(self._numbers(position.index).start, len(self._batches) - 1)
        numbers = range(first, len(self._batches))
        return (self.fetch.load(self._batches.request(number)) for number in numbers)

    def redraw(self, epoch: int) -> None:
        """Draws that epoch's batches. Every rank must call it."""
        for source in self.sources:
            source.set_epoch(epoch)

        def draw() -> EpochBatches:
            return EpochBatches(self.loaders, self.sources, self.seed, epoch, self.group)

        if self._has_sampler:
            self._batches: EpochBatches = self._wrap_draw(draw)
        else:
            self._batches = draw()
        self._epoch_of_batches = epoch
        self._set_length(len(self._batches))

    @property
    def length_may_vary(self) -> bool:
        return any(source.batched for source in self.sources)

    @property
    def dataset_length(self) -> int | None:
        if self._has_sampler:
            return None
        return sum(len(source.dataset) for source in self.sources)

    @property
    def order_depends_on_layout(self) -> bool:
        return any(source.is_distributed for source in self.sources)

    def _numbers(self, index: int) -> range:
        """Returns the numbers in the epoch of a step's batches, over all ranks."""
        start = index * self.batch.microbatches
        return range(start, min(start + self.batch.microbatches, len(self._batches)))

    def _requests(self, index: int, steps_before_epoch: int) -> list[CombinedRequest]:
        """Returns this rank's requests for a step. A padding batch repeats the step's first."""
        numbers = self._numbers(index)
        world_size = self.group.world_size
        slots = ceil_div(len(numbers), world_size) * world_size
        requests = []
        for slot in range(self.group.rank, slots, world_size):
            seed = collate_seed(self.seed, steps_before_epoch + index + 1, slot)
            if slot < len(numbers):
                requests.append(self._batches.request(numbers[slot], seed))
            else:
                requests.append(self._batches.request(numbers[0], seed))
        return requests

    def _microbatches(
        self, step: Step, numbers: range, requests: list[CombinedRequest], batches: Iterator[Any]
    ) -> Iterator[Microbatch]:
        """Yields this rank's microbatches. With the last of them, the step learns its samples."""
        own_count = len(numbers[self.group.rank :: self.group.world_size])
        own_samples = 0
        for place, request in enumerate(requests):
            microbatch = Microbatch(next(batches), ())
            if place < own_count:
                microbatch = self._batches.microbatch(microbatch.batch, request)
            own_samples += microbatch.samples
            if place + 1 == len(requests):
                step.samples = self._samples_of_all_ranks(numbers, own_samples)
            yield microbatch

    def _samples_of_all_ranks(self, numbers: range, own_samples: int) -> int:
        only_loader = self._batches.with_samples
        if only_loader:
            return only_loader.span(numbers[-1]).stop - only_loader.span(numbers[0]).start
        [samples] = self.group.sum([own_samples], "samples of whole batches")
        return int(samples)


class IteratedWholeSteps(WholeStepSource):
    """Gives the steps of loaders that can only be iterated over.

    It reaches a position by reading the epoch again up to there. `built_at_step` is the step at
    which the loaders were made, from which on an iterator has been read. `on_used_up` is called for
    an epoch for which an iterator has no batches left. Every rank must call the constructor.
    """

    def __init__(
        self,
        iterated: IteratedLoaders,
        batch: WholeBatches,
        seed: int,
        group: Group,
        limit: float | None,
        drop_last: bool,
        built_at_step: int,
        on_used_up: Callable[[], None],
    ) -> None:
        super().__init__(iterated.loaders, batch, seed, group, limit, drop_last)
        self.iterated = iterated
        self._built_at_step = built_at_step
        self._on_used_up = on_used_up
        self._reader: BatchReader | None = None
        self._padding_batch: Any = None
        self._batches_to_read = batch.microbatches  # on this rank, in a step
        if iterated.is_sharded:
            self._batches_to_read = self._share(group.rank)
        self._update_length()
        if self.length is None and isinstance(limit, float) and limit != 1:
            raise Refused(
                f"{self.key} has no length to take a fraction of.\nLimit it by a number of steps."
            )

    def open(self, position: Position) -> None:
        """Reads up to the position. See `StepSource.open`."""
        epoch = position.epoch
        steps_done = position.index
        if self.iterated.is_one_shot:  # It is read once, through all epochs.
            epoch = 0
            steps_done = position.step - self._built_at_step
        if self._reader is None:
            self._reader = self.iterated.open(epoch)
        reader = self._reader

        def catch_up() -> None:
            if steps_done > 0:
                reader.skip_to(steps_done * self._batches_to_read)
                reader.has_more()

        self.wrap_open(catch_up)

    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch. See `StepSource.epoch`."""
        if position.index == 0 and not self.iterated.is_one_shot:
            self._reader = None
        if position.index == 0 or self._reader is None:
            self.open(position)
        assert self._reader is not None
        self._update_length()
        max_steps = self.steps_per_epoch
        if isinstance(self._limit, int):
            max_steps = min(max_steps or self._limit, self._limit)

        epoch = position.epoch
        for index in itertools.count(position.index):
            step = self._read_step(self._reader, index, is_at_limit=index + 1 == max_steps)
            if step is None and index == 0 and self.iterated.is_one_shot and position.step > 0:
                self._on_used_up()
            elif step is None and index == 0:
                raise self._no_first_step(epoch)
            if step is None:
                return
            yield step
            if step.is_last:
                return

    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns the batches from the beginning of an epoch."""
        return self.iterated.open(position.epoch).take(self.length or 2**62)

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

    def _read_step(self, reader: BatchReader, index: int, is_at_limit: bool) -> Step | None:
        """Reads the next step, and returns None if too few batches are left for one."""
        if self.iterated.is_sharded:
            own, batch_counts, samples, has_more = self._read_own_batches(reader, index)
        else:
            own, batch_counts, samples, has_more = self._read_all_batches(reader, index)
        is_short = sum(batch_counts) < self.batch.microbatches
        if sum(batch_counts) == 0 or (is_short and self._drop_last):
            return None

        padding = [Microbatch(self._padding_batch, ())] * (max(batch_counts) - len(own))
        step = Step(
            samples,
            microbatch_count=max(batch_counts),
            microbatches=iter([*own, *padding]),
            is_last=is_at_limit or not has_more,
            weight=self.batch.microbatches,
        )
        if self.iterated.is_sharded:
            step.taken = [(index + 1) * self._share(rank) for rank in range(len(batch_counts))]
        return step

    def _read_all_batches(
        self, reader: BatchReader, index: int
    ) -> tuple[list[WholeBatch], list[int], int, bool]:
        """Returns this rank's batches, each rank's count, all their samples, and if more follow."""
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
                own.append(microbatch)
        return own, batch_counts, samples, reader.has_more()

    def _read_own_batches(
        self, reader: BatchReader, index: int
    ) -> tuple[list[WholeBatch], list[int], int, bool]:
        """Returns the same for loaders that give each rank its own batches."""
        rank = self.group.rank
        world_size = self.group.world_size
        slots = range(rank, self.batch.microbatches, world_size)
        pairs = zip(slots, reader.take(len(slots)), strict=False)
        own = [self._named(batch, index, slot) for slot, batch in pairs]
        if own:
            self._padding_batch = own[0].batch

        counts = [0] * world_size
        counts[rank] = len(own)
        own_samples = sum(microbatch.samples for microbatch in own)
        numbers = [*counts, own_samples, reader.has_more(), self._padding_batch is None]
        totals = [int(total) for total in self.group.sum(numbers, "batches of an iterable")]
        *batch_counts, samples, ranks_with_more, ranks_without_padding = totals
        if ranks_without_padding:
            self._padding_batch = share_batch(self._padding_batch, self.group)
        return own, batch_counts, samples, ranks_with_more > 0

    def _named(self, batch: Any, index: int, slot: int) -> WholeBatch:
        number = index * self.batch.microbatches + slot
        return WholeBatch(batch, [f"batch {number}"], count_samples(batch))

    def _no_first_step(self, epoch: int) -> Refused:
        if epoch == 0:
            assert self._reader is not None
            return self._no_step(self._reader.taken)
        return Refused(
            f"{self.key} gives too few batches for a step in epoch {epoch}.\n"
            "Make its __iter__ start again each time."
        )
