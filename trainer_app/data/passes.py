"""Makes one pass over a data set to score or predict it, with each sample on exactly one rank.

A sample's position is its place in the order of the whole pass, over all ranks.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from trainer_app.compat.lightning_loaders import batch_sampler_that_saw
from trainer_app.data import limits, own_iter
from trainer_app.data.fetch import Fetch, Request
from trainer_app.data.loading import PADDING_SAMPLES, LoaderSettings, Microbatch, MicrobatchLoader
from trainer_app.data.samplers import known_length
from trainer_app.data.source import Source, empty
from trainer_app.data.stream import Stream
from trainer_app.distributed.group import Group
from trainer_app.plan.batch import ceil_div, part

EPOCH = 0  # Every pass has the same order and the same seeds.


class EvaluationPass(ABC):
    """Yields this rank's batches of a pass. It takes the place of an evaluation loader.

    A rank with no samples yields one padding batch, so that its module and its metrics see the
    calls that those of the other ranks do.

    Attributes:
        name: The loader's name among those of its split.
        settings: The loader's workers and pinning. Set them before the first iteration.
        total: The number of positions in the pass, if it is known.
        unit: What a position stands for: "sample" or "batch".
        is_sharded: Whether the user's data gives each rank its own samples.
        done: The sorted [start, stop) spans of positions that an earlier job predicted.
        pending: Each batch that was yielded, without its content and oldest first, for the consumer
            to take off. Its indices are positions, and a padding batch has none.
        step_uses_collectives: Whether the module has been seen to wait for the other ranks in its
            step. A rank that has one whole batch fewer than others then adds a padding batch.
    """

    unit = "sample"

    def __init__(self, users_loader: Any, name: str, seed: int, group: Group) -> None:
        self.users_loader = users_loader
        self.shown_attributes: dict[str, Any] = {}  # see `LoaderStandIn`
        self.name = name
        self.group = group
        self.settings = LoaderSettings(seed)
        self.total: int | None = None
        self.is_sharded = False
        self.done: list[list[int]] = []
        self.pending: deque[Microbatch] = deque()
        self.step_uses_collectives = False
        self._seen_indices: list[list[Any]] | None = None

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        if self._seen_indices:
            self._seen_indices.clear()
        for microbatch in self._microbatches():
            self.pending.append(microbatch.with_batch(None))
            if self._seen_indices is not None:
                self._seen_indices.append(self.dataset_indices(microbatch.indices))
            yield microbatch.batch

    def record_batch_indices(self) -> None:
        """Lets Lightning tell a `BasePredictionWriter` the indices of each batch's samples."""
        self._seen_indices = []
        users_sampler = getattr(self.users_loader, "batch_sampler", None)
        sampler = batch_sampler_that_saw(self._seen_indices, users_sampler)
        self.shown_attributes["batch_sampler"] = sampler

    def dataset_indices(self, positions: Sequence[int]) -> list[Any]:
        """Returns the indices in the data set of the samples at those positions."""
        return list(positions)

    @abstractmethod
    def _microbatches(self) -> Iterator[Microbatch]:
        """Returns this rank's batches, each with its positions as its indices."""


class SamplePass(EvaluationPass):
    """A pass that cuts single samples into batches of `batch_size`."""

    def __init__(self, source: Source, name: str, batch_size: int, seed: int, group: Group) -> None:
        super().__init__(source.loader, name, seed, group)
        self.source = source
        self.batch_size = batch_size
        self.shown_attributes["batch_size"] = batch_size

    def _microbatches(self) -> Iterator[Microbatch]:
        seed_names = (self.settings.seed, self.source.split)
        return own_iter.run(self.source, self._collated(), seed_names, known_length(self) or 0)

    @abstractmethod
    def _collated(self) -> Iterator[Microbatch]:
        """Returns this rank's batches, before the loader's own `__iter__` has seen them."""


class IndexedPass(SamplePass):
    """A pass over a data set that can be indexed, in which the ranks take consecutive shares.

    All ranks get equally many batches, wherever a batch may hold two samples. Lower `total` to
    limit the pass.
    """

    total: int

    def __init__(self, source: Source, name: str, batch_size: int, seed: int, group: Group) -> None:
        super().__init__(source, name, batch_size, seed, group)
        self.order = source.order(seed, EPOCH, group)
        self.total = len(self.order)
        self._loader: MicrobatchLoader | None = None  # made at first use, when `settings` is final
        if not self.total:
            raise empty(source.key)
        limits.check_evaluation_batch(source, batch_size, self.total)

    def __len__(self) -> int:
        """Returns the number of this rank's batches, a padding batch included."""
        return max(1, self._batch_count())

    def upcoming(self) -> Iterator[Any]:
        """Returns the single samples that are still to do on any rank, for measuring them."""
        positions = itertools.chain.from_iterable(self._remaining_spans())
        indices = (self.order[position] for position in positions)
        return Fetch(self.source, self.settings.seed).preview(EPOCH, indices)

    def upcoming_batches(self, size: int) -> Iterator[Any]:
        """Returns the first samples as batches of that size, for measuring them."""
        return Fetch(self.source, self.settings.seed).preview_batches(EPOCH, self.order, size)

    def dataset_indices(self, positions: Sequence[int]) -> list[Any]:
        return [self.order[position] for position in positions]

    def _collated(self) -> Iterator[Microbatch]:
        if self._loader is None:
            fetch = Fetch(self.source, self.settings.seed)
            self._loader = MicrobatchLoader(fetch, self.settings, self.source.start_worker)
        batches = self._loader.load(self._requests())
        return map(Microbatch, batches, self._batch_positions())

    def _requests(self) -> Iterator[Request]:
        """Yields a request to load each batch. A padding batch repeats the first samples."""
        padding_positions = range(min(PADDING_SAMPLES, self.batch_size, self.total))
        for positions in self._batch_positions():
            yield Request(EPOCH, self.dataset_indices(positions or padding_positions))

    def _batch_positions(self) -> Iterator[list[int]]:
        """Yields the positions in each of this rank's batches, or one empty list if it has none."""
        batch_count = self._batch_count()
        if not batch_count:
            yield []
            return
        share = self._share()
        remaining = itertools.chain.from_iterable(_skip(self._remaining_spans(), share.start))
        for number in range(batch_count):
            batch_size = len(part(len(share), batch_count, number))
            yield list(itertools.islice(remaining, batch_size))

    def _share(self) -> range:
        """Returns which of the remaining samples are this rank's, counting only those from 0."""
        return part(self._remaining_count(), self.group.world_size, self.group.rank)

    def _batch_count(self) -> int:
        """Returns as many batches as the largest share needs, if this rank has as many samples."""
        largest_share = ceil_div(self._remaining_count(), self.group.world_size)
        return min(len(self._share()), ceil_div(largest_share, self.batch_size))

    def _remaining_count(self) -> int:
        return sum(len(span) for span in self._remaining_spans())

    def _remaining_spans(self) -> list[range]:
        """Returns the spans of positions before, between and after those that are `done`."""
        spans = []
        start = 0
        for done_start, done_stop in sorted(self.done):
            spans.append(range(start, min(done_start, self.total)))
            start = done_stop
        spans.append(range(start, self.total))
        return spans


def _skip(spans: list[range], count: int) -> Iterator[range]:
    """Yields the spans without the first `count` of their positions."""
    for span in spans:
        yield span[count:]
        count = max(0, count - len(span))


class StreamPass(SamplePass):
    """A pass over a stream, which ends before the position `most`, if that is given.

    The ranks take turns by the batch, unless the stream gives each its own samples.
    """

    def __init__(
        self, stream: Stream, name: str, batch_size: int, group: Group, most: int | None
    ) -> None:
        super().__init__(stream.source, name, batch_size, stream.seed, group)
        self.stream = stream
        self.is_sharded = stream.sharded
        self._max_samples = most
        bounds = [bound for bound in (known_length(self.source.dataset), most) if bound is not None]
        limits.check_evaluation_batch(self.source, batch_size, min(bounds, default=None))

    def _collated(self) -> Iterator[Microbatch]:
        numbered_samples = self._samples_of_this_rank()
        has_samples = False
        while pairs := list(itertools.islice(numbered_samples, self.batch_size)):
            has_samples = True
            positions = [position for position, _ in pairs]
            samples = [sample for _, sample in pairs]
            yield Microbatch(self.settings.finish(self.source.collate_samples(samples)), positions)
        if not has_samples and self.stream.padding_samples:
            padding_samples = self.stream.padding_samples[: self.batch_size]
            yield Microbatch(self.source.collate_samples(padding_samples), ())

    def _samples_of_this_rank(self) -> Iterator[tuple[int, Any]]:
        """Yields the position and the sample for each one that this rank has still to do."""
        rank = self.group.rank
        world_size = self.group.world_size
        done = sorted(self.done)
        done_starts = [start for start, _ in done]
        positions = itertools.count()
        if self.stream.sharded:  # The ranks' streams count as interleaved.
            positions = itertools.count(rank, world_size)
        samples = self.stream.read(EPOCH, self.settings.workers)

        position = None
        for position, sample in zip(positions, samples, strict=False):
            if self._max_samples is not None and position >= self._max_samples:
                return
            if not self.stream.sharded and position // self.batch_size % world_size != rank:
                continue
            last_span = bisect.bisect(done_starts, position) - 1  # the last that starts up to here
            is_done = last_span >= 0 and position < done[last_span][1]
            if not is_done:
                yield position, sample
        if position is None and world_size == 1:  # On more ranks, `open_stream` has checked this.
            raise empty(self.source.key)
