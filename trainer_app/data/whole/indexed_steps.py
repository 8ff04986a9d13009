"""Gives the steps of whole batches from loaders that can be indexed."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from trainer_app.data.fetch import collate_seed
from trainer_app.data.loading import Microbatch, MicrobatchLoader
from trainer_app.data.source import Source
from trainer_app.data.steps import Position, Step
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.data.whole.indexed import CombinedFetch, CombinedRequest, EpochBatches
from trainer_app.data.whole.steps import WholeStepSource
from trainer_app.distributed.group import Group
from trainer_app.plan.batch import ceil_div
from trainer_app.plan.whole_batches import WholeBatches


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
