"""Gives an iterable data set to the loop as steps of exactly G samples."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer_app.data import limits, seeds
from trainer_app.data.fetch import collate_seed
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.loading import PADDING_SAMPLES, Microbatch
from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.samplers import known_length
from trainer_app.data.source import empty
from trainer_app.data.stateful.chunks import StreamChunks
from trainer_app.data.stateful.reader import StatefulReader, has_state, known_gap
from trainer_app.data.steps import Position, Step
from trainer_app.data.stream import Stream
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div, part


@dataclass(slots=True)
class _Share:
    """This rank's samples in one step, and how many each rank has."""

    samples: list[Any]
    counts: list[int]


class StreamStepSource(SampleStepSource):
    """Gives the steps of a stream. It reaches a position by its state, or by reading up to there.

    With `cuts_in_order`, a step is cut into consecutive microbatches, as an indexed data set's is.
    Otherwise the ranks take turns by the sample, which stored runs rely on.
    """

    def __init__(
        self, stream: Stream, batch: Batch, group: Group, limit: float | None, cuts_in_order: bool
    ) -> None:
        super().__init__(stream.source, batch, stream.seed, group)
        self._cuts_in_order = cuts_in_order and not stream.sharded
        self._has_collated = False
        self._held = HeldGenerators([])
        if not stream.source.is_legacy:
            self._held = HeldGenerators.of(stream.source.collate)
        self.stream = stream
        self.is_sharded = stream.sharded
        self._opened: Iterator[Any] | None = None  # by `open`, until `epoch` takes it
        length = known_length(self.source.dataset)
        limits.check_step(self.source, batch, length)
        if length is not None and not stream.sharded:
            self._set_length(length, limit)
        elif isinstance(limit, float) and limit != 1:
            raise Refused(
                f"{self.source.key} has no length to take a fraction of.\n"
                "Limit it by a number of steps."
            )
        self._max_steps: int | None = None  # in an epoch
        if self.steps_per_epoch:
            self._max_steps = self.steps_per_epoch
        elif isinstance(limit, int):
            self._max_steps = limit

    def use_own_state(self, warn: Callable[[str], None]) -> None:
        """Has a stream with a state read so that it can resume from that. Set `settings` first."""
        if not has_state(self.source.dataset):
            return
        self.why_state_is_unused = known_gap(self.source.dataset)
        if not self.why_state_is_unused:
            chunks = StreamChunks(self.stream, self.settings.workers)
            self.reader = StatefulReader(chunks, self.stream.report_progress, warn)

    def items_taken(self, position: Position) -> int:
        if self.stream.sharded:
            return self._taken_by_rank(position)[self.group.rank]
        return self.samples_in(position.index)

    def open(self, position: Position) -> None:
        """Begins the position's epoch, at the position. See `StepSource.open`."""
        taken = self.items_taken(position)
        if self.reader is None:
            samples = self.stream.read(position.epoch, self.settings.workers)
            self._opened = itertools.islice(samples, taken, None)
            return
        self.reader.end_epoch()
        self.source.set_epoch(position.epoch)
        self._opened = self.reader.open(position.epoch, taken)
        self.reader.note_loaded()

    def epoch(self, position: Position) -> Iterator[Step]:
        """Yields the steps from a position to the end of its epoch. See `StepSource.epoch`.

        It reads one step ahead, since nothing else tells whether a step is the epoch's last.
        """
        epoch = position.epoch
        index = position.index
        steps_before_epoch = position.step - index
        taken = self._taken_by_rank(position)
        if self._opened is None:
            self.open(position)
        samples = self._opened
        assert samples is not None
        self._opened = None
        if self.stream.sharded:
            shares = self._shares_of_sharded_stream(samples, taken)
        else:
            shares = self._shares_of_common_stream(samples)
        smallest_step = 1
        if self.source.drop_last:
            smallest_step = self.batch.size

        share = next(shares)
        if index == 0 and sum(share.counts) < smallest_step:
            raise self._no_first_step(sum(share.counts), position.epoch)
        while sum(share.counts) >= smallest_step:
            step_size = sum(share.counts)
            if step_size == self.batch.size and index + 1 != self._max_steps:
                next_share = next(shares)
            else:
                next_share = _Share([], [])
            parts = self._cut(share, index)
            microbatches = self._collate(parts, steps_before_epoch + index + 1)
            microbatches = self._through_own_iter(microbatches, epoch, len(parts))
            is_last = sum(next_share.counts) < smallest_step
            step = Step(step_size, len(parts), microbatches, is_last)
            if self.stream.sharded:
                taken = _add_by_rank(taken, share.counts)
                step.taken = taken
            if self.reader:
                self.reader.advance(self.items_taken(position))
            if self.reader and is_last:
                self.reader.end_epoch()
            yield step
            share = next_share
            index += 1

    def upcoming(self, position: Position) -> Iterator[Any]:
        """Returns the samples from the beginning of the position's epoch, read in a worker."""
        return self.stream.read(position.epoch, workers=1)

    @property
    def order_depends_on_layout(self) -> bool:
        """Whether the stream divides itself among the ranks, or among a rank's workers."""
        return self.stream.sharded or self.settings.workers > 1

    def _load_trial_batch(self, position: Position, size: int) -> Any:
        samples = itertools.islice(itertools.cycle(self.upcoming(position)), size)
        return self.source.collate_samples(list(samples))

    def _all_batches(self) -> Iterator[Any]:
        samples = self.upcoming(Position())
        while batch_samples := list(itertools.islice(samples, self.batch.micro)):
            yield self.source.collate_samples(batch_samples)

    def _taken_by_rank(self, position: Position) -> list[int]:
        """Returns how many samples each rank has taken in the position's epoch.

        If the position does not say so for this number of ranks, they count as shared out evenly.
        """
        if len(position.taken) == self.group.world_size:
            return position.taken
        return self._even_counts(self.samples_in(position.index))

    def _even_counts(self, total: int) -> list[int]:
        """Returns how many samples each rank gets when so many are shared out evenly."""
        world_size = self.group.world_size
        return [len(part(total, world_size, rank)) for rank in range(world_size)]

    def _shares_of_common_stream(self, samples: Iterator[Any]) -> Iterator[_Share]:
        """Yields shares for ever. Each rank reads every sample, and keeps each W-th of a step.

        Where steps are cut in order, it keeps all, since the cut depends on how many there are.
        """
        rank = self.group.rank
        world_size = self.group.world_size
        while True:
            kept = []
            step_size = 0
            for sample in itertools.islice(samples, self.batch.size):
                if self._cuts_in_order or step_size % world_size == rank:
                    kept.append(sample)
                step_size += 1
            yield _Share(kept, self._even_counts(step_size))

    def _shares_of_sharded_stream(
        self, samples: Iterator[Any], taken: list[int]
    ) -> Iterator[_Share]:
        """Yields shares for ever. Each rank reads its own samples, and has `taken` some before.

        The ranks that still have samples make up for those that have run out.
        """
        active_ranks = list(range(self.group.world_size))
        while True:
            kept: list[Any] = []
            counts = [0] * self.group.world_size
            while active_ranks and sum(counts) < self.batch.size:
                lacking = self.batch.size - sum(counts)
                quotas = _quotas(lacking, active_ranks, _add_by_rank(taken, counts))
                kept += itertools.islice(samples, quotas.get(self.group.rank, 0))
                new_counts = self._gather_counts(len(kept))
                # A rank that fell short of its quota has run out.
                active_ranks = [
                    rank for rank in active_ranks if new_counts[rank] - counts[rank] == quotas[rank]
                ]
                counts = new_counts
            taken = _add_by_rank(taken, counts)
            yield _Share(kept, counts)

    def _gather_counts(self, count: int) -> list[int]:
        """Returns every rank's `count`. It uses a sum, which is far faster than `all_gather`."""
        counts = [0] * self.group.world_size
        counts[self.group.rank] = count
        return [int(total) for total in self.group.sum(counts, "samples of an iterable")]

    def _cut(self, share: _Share, step_index: int) -> list[Microbatch]:
        """Returns this rank's microbatches as lists of samples, and then any padding.

        A stream's samples have no indices, so each gets its position in the epoch for one.
        """
        samples = share.samples
        start = self.samples_in(step_index)
        if self._cuts_in_order:
            positions = range(start, start + len(samples))
            spans = self.batch.cut(len(samples), self.group.rank)
        else:
            world_size = self.group.world_size
            start += self.group.rank
            positions = range(start, start + len(samples) * world_size, world_size)
            real_count = ceil_div(len(samples), self.batch.micro)
            spans = [part(len(samples), real_count, number) for number in range(real_count)]
            spans += [range(0)] * (ceil_div(max(share.counts), self.batch.micro) - real_count)

        padding_size = min(PADDING_SAMPLES, self.batch.micro)
        padding = (samples or self.stream.padding_samples)[:padding_size]
        return [
            Microbatch(
                samples[span.start : span.stop] or padding, positions[span.start : span.stop]
            )
            for span in spans
        ]

    def _collate(self, parts: list[Microbatch], step_number: int) -> Iterator[Microbatch]:
        """Yields the microbatches, each collated when it is asked for."""
        for micro_index, microbatch in enumerate(parts):
            number = micro_index * self.group.world_size + self.group.rank
            seed = collate_seed(self.seed, step_number, number)
            # A step may read nothing in this process, and a resume would find other random states.
            if self.batch.fixed or (micro_index == 0 and not self.source.is_legacy):
                seeds.seed_host(seed)
            self._held.seed(seed)
            samples = list(microbatch.batch)
            if self._has_collated:
                batch = self.source.collate_samples(samples)
            else:
                batch = self.source.collate_and_watch(samples, self._held)
            self._has_collated = True
            yield microbatch.with_batch(self.settings.finish(batch))

    def _no_first_step(self, sample_count: int, epoch: int) -> Refused:
        """Returns the error for an epoch whose samples do not make a step."""
        if sample_count:
            return self._no_full_step(sample_count)
        if epoch == 0:
            return empty(self.source.key)
        return Refused(
            f"{self.source.key} gives no samples in epoch {epoch}.\n"
            "Make its __iter__ start again each time."
        )


def _quotas(sample_count: int, ranks: list[int], taken: list[int]) -> dict[int, int]:
    """Divides samples evenly among ranks. A remainder goes to those that have taken least."""
    ranks = sorted(ranks, key=lambda rank: (taken[rank], rank))
    return {rank: len(part(sample_count, len(ranks), place)) for place, rank in enumerate(ranks)}


def _add_by_rank(first: list[int], second: list[int]) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]
