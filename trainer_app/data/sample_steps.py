"""Cuts the samples of an indexed data set into steps of exactly G."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from trainer_app.data import limits, own_iter, trial
from trainer_app.data.fetch import Fetch, Request, collate_seed
from trainer_app.data.loading import PADDING_SAMPLES, Microbatch, MicrobatchLoader
from trainer_app.data.source import Source, empty
from trainer_app.data.steps import Position, Step, StepSource, limited
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div


class SampleStepSource(StepSource):
    """A source that cuts single samples into steps. The `batch_size` that it shows is G.

    A subclass calls `_set_length` when it knows the length.

    Attributes:
        source: The parts of the user's loader. Steps are collated by whatever `source.collate` is
            when they are loaded, so it may be wrapped before the first one.
    """

    batch: Batch

    def __init__(self, source: Source, batch: Batch, seed: int, group: Group) -> None:
        super().__init__(source.key, source.loader, batch, seed, group)
        self.source = source
        self.shown_attributes["batch_size"] = batch.size

    def samples_in(self, steps: int) -> int:
        return steps * self.batch.size

    def trial_batch(self, position: Position, size: int) -> Any:
        """Returns a batch of so many samples like those of the next steps, to try them out."""
        microbatch = Microbatch(self._load_trial_batch(position, size), range(size))
        [microbatch] = self._through_own_iter([microbatch], position.epoch, length=1)
        return microbatch.batch

    def __iter__(self) -> Iterator[Any]:
        """Yields all the samples, in batches as large as a microbatch, for a look at the data.

        The ranks do not share them out, and the position of the training stays as it is.
        """
        batches = enumerate(self._all_batches())
        microbatches = (Microbatch(batch, [number]) for number, batch in batches)
        length = ceil_div(self.length or 0, self.batch.micro)
        return (each.batch for each in self._through_own_iter(microbatches, 0, length))

    def draws_per_batch(self) -> bool:
        """Returns whether making a batch draws random numbers that belong to no single sample.

        Ask after the first step.
        """
        return self.source.has_drawn_per_batch

    @abstractmethod
    def _load_trial_batch(self, position: Position, size: int) -> Any:
        """Returns the batch for `trial_batch`, repeating samples if there are too few."""

    @abstractmethod
    def _all_batches(self) -> Iterator[Any]:
        """Returns the batches for `__iter__`."""

    def _through_own_iter(
        self, microbatches: Iterable[Microbatch], epoch: int, length: int
    ) -> Iterator[Microbatch]:
        """Returns the microbatches as the `__iter__` of the loader's class changes them."""
        return own_iter.run(self.source, microbatches, (self.seed, epoch), length)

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
class _StepRequests:
    """One rank's microbatches in one step, before they are loaded."""

    samples: int  # over all ranks
    to_load: list[Request]
    to_count: list[Sequence[Any]]  # their indices, but none for a padding batch


class IndexedStepSource(SampleStepSource):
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
        self._fetch = Fetch(source, seed)
        self._loader: MicrobatchLoader | None = None  # made at first use, when `settings` is final
        self._order: Sequence[Any] = ()
        self._opened: tuple[Iterator[_StepRequests], Iterator[Microbatch]] | None = None
        self._epoch_of_order = position.epoch
        self.redraw(position.epoch)

    def open(self, position: Position) -> None:
        """Prepares the loading from a position on. See `StepSource.open`."""
        if self._loader is None:
            self._loader = MicrobatchLoader(self._fetch, self.settings, self.source.start_worker)
        # A sampler draws once an epoch. Without one the order is cheap, and is always made again,
        # because a hook may have resized the data set.
        if position.epoch != self._epoch_of_order or self.source.sampler is None:
            self.redraw(position.epoch)
        # The loader's own `__iter__` may count batches, so it always sees the whole epoch.
        first_step = position.index
        if self.source.runs_own_iter:
            first_step = 0

        # Workers load ahead, so each stage reads the requests through an iterator of its own.
        requests = self._requests(position.epoch, first_step, position.step - position.index)
        steps, to_load, to_count = itertools.tee(requests, 3)
        batches = self._loader.load(request for step in to_load for request in step.to_load)
        all_indices = (indices for step in to_count for indices in step.to_count)
        loaded = (Microbatch(next(batches), indices) for indices in all_indices)
        microbatches = self._through_own_iter(loaded, position.epoch, self._microbatches_in_epoch())
        self._opened = (steps, microbatches)

        def catch_up() -> None:
            for step in itertools.islice(steps, position.index):
                for _ in step.to_count:
                    next(microbatches)

        if self.source.runs_own_iter:
            self.wrap_open(catch_up)
            self._fetch.search_generators_again()

    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch. See `StepSource.epoch`."""
        if self._opened is None:
            self.open(position)
        assert self._opened is not None
        steps, microbatches = self._opened
        self._opened = None
        for index, step in enumerate(steps, position.index):
            count = len(step.to_count)
            is_last = index + 1 == self.steps_per_epoch
            yield Step(step.samples, count, itertools.islice(microbatches, count), is_last)

    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns the samples from the position's step on, and at least the epoch's last one."""
        indices = self._upcoming_indices(position)
        return Fetch(self.source, self.seed).preview(self._epoch_of_order, indices)

    def upcoming_batches(self, position: Position, size: int) -> Iterator[Any]:
        """Returns the same samples as batches of that size, for measuring them."""
        indices = self._upcoming_indices(position)
        return Fetch(self.source, self.seed).preview_batches(self._epoch_of_order, indices, size)

    def redraw(self, epoch: int) -> None:
        """Draws that epoch's order. Every rank must call it."""
        self.source.set_epoch(epoch)
        self._order = self.source.order(self.seed, epoch, self.group)
        self._epoch_of_order = epoch
        self._set_length(len(self._order), self._limit)

    def draws_per_batch(self) -> bool:
        """Where workers make the batches, it makes a small one in another process to find out."""
        source = self.source
        cannot_draw = source.collate is default_collate and not source.fetches_in_bulk
        if cannot_draw or not self.settings.workers:
            return source.has_drawn_per_batch

        fetch = Fetch(source, self.seed)
        request = self._trial_request(Position(), size=2)

        def make_a_batch() -> bool:
            fetch.load(request)
            return source.has_drawn_per_batch

        return bool(trial.in_child(make_a_batch))

    @property
    def dataset_length(self) -> int | None:
        """The data set's length now, or None if a sampler decides the length of an epoch."""
        if self.source.sampler is not None:
            return None
        return len(self.source.dataset)

    @property
    def length_may_vary(self) -> bool:
        return self.source.batched

    @property
    def order_depends_on_layout(self) -> bool:
        return self.source.is_distributed

    def _upcoming_indices(self, position: Position) -> Iterator[Any]:
        order = self._order
        start = min(self.samples_in(position.index), len(order) - 1)
        return (order[place] for place in range(start, len(order)))

    def _load_trial_batch(self, position: Position, size: int) -> Any:
        return Fetch(self.source, self.seed).load(self._trial_request(position, size))

    def _trial_request(self, position: Position, size: int) -> Request:
        indices = itertools.islice(itertools.cycle(self._upcoming_indices(position)), size)
        return Request(self._epoch_of_order, list(indices))

    def _all_batches(self) -> Iterator[Any]:
        fetch = Fetch(self.source, self.seed)
        order = self._order
        size = self.batch.micro
        for start in range(0, len(order), size):
            yield fetch.load(Request(self._epoch_of_order, order[start : start + size]))

    def _microbatches_in_epoch(self) -> int:
        """Returns how many microbatches this rank loads in an epoch, padding included."""
        full_steps = len(self) - 1
        last_size = min(self.batch.size, len(self._order) - self.samples_in(full_steps))
        in_full_step = ceil_div(min(self.batch.microbatches, self.batch.size), self.batch.world)
        return full_steps * in_full_step + len(self.batch.cut(last_size, self.group.rank))

    def _requests(
        self, epoch: int, first_step: int, steps_before_epoch: int
    ) -> Iterator[_StepRequests]:
        """Yields this rank's requests for each step, from `first_step` to the end of the epoch."""
        order = self._order
        cut = functools.cache(self.batch.cut)  # All steps but the last are cut alike.
        for index in range(first_step, len(self)):
            start = self.samples_in(index)
            step = _StepRequests(min(self.batch.size, len(order) - start), [], [])
            for micro_index, span in enumerate(cut(step.samples, self.group.rank)):
                if span:
                    indices = order[start + span.start : start + span.stop]
                    step.to_count.append(indices)
                else:  # A padding batch repeats the step's first samples.
                    padding_size = min(PADDING_SAMPLES, self.batch.micro, step.samples)
                    indices = order[start : start + padding_size]
                    step.to_count.append(())
                seed = None
                if self.batch.fixed:
                    number = micro_index * self.group.world_size + self.group.rank
                    seed = collate_seed(self.seed, steps_before_epoch + index + 1, number)
                step.to_load.append(Request(epoch, indices, seed))
            yield step
