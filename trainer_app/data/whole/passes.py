"""Makes one pass over the user's own batches, to score or predict each on exactly one rank."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainer_app.data import own_iter
from trainer_app.data.fetch import Request
from trainer_app.data.loading import Microbatch, MicrobatchLoader
from trainer_app.data.passes import EPOCH, EvaluationPass
from trainer_app.data.source import Source, empty
from trainer_app.data.steps import limited
from trainer_app.data.whole.batch import LoaderGroup, WholeBatch, count_samples
from trainer_app.data.whole.indexed import CombinedFetch, CombinedRequest, EpochBatches
from trainer_app.data.whole.iterated import IteratedLoaders, share_batch
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import ceil_div, part


class IndexedWholePass(EvaluationPass):
    """A pass over loaders that can be indexed, in which the ranks take consecutive shares.

    A position is a sample's where the samples can be told apart, and otherwise a batch's.
    `limit` is Lightning's, and counts the loader's batches.
    """

    def __init__(
        self,
        loaders: LoaderGroup,
        sources: list[Source],
        name: str,
        seed: int,
        group: Group,
        limit: float | None,
    ) -> None:
        super().__init__(loaders.users_loader, name, seed, group)
        self.sources = sources
        self.fetch = CombinedFetch(loaders, sources, seed)
        self._batches = EpochBatches(loaders, sources, seed, EPOCH, group)
        self._batch_count = limited(len(self._batches), limit)
        self._loader: MicrobatchLoader | None = None  # made at first use, when `settings` is final
        self.total = self._span(self._batch_count - 1).stop
        if self._batches.with_samples is None:
            self.unit = "batch"

    def __len__(self) -> int:
        """Returns the most batches that a rank has."""
        return max(1, ceil_div(len(self._remaining()), self.group.world_size))

    def upcoming(self) -> Iterator[Any]:
        """Returns the batches of all ranks, for measuring them."""
        return (self.fetch.load(self._batches.request(n)) for n in range(self._batch_count))

    def dataset_indices(self, positions: Sequence[int]) -> list[Any]:
        only_loader = self._batches.with_samples
        if only_loader is None:
            return list(positions)
        return [only_loader.order[position] for position in positions]

    def _microbatches(self) -> Iterator[Microbatch]:
        source = self.sources[0]
        seed_names = (self.settings.seed, source.split)
        last = None
        count = 0
        for last in own_iter.run(source, self._loaded(), seed_names, max(1, len(self._own()))):
            count += 1
            yield last
        if last and count < len(self) and self.step_uses_collectives:
            yield Microbatch(last.batch, ())

    def _own(self) -> Sequence[int]:
        """Returns the numbers of this rank's batches."""
        remaining = self._remaining()
        share = part(len(remaining), self.group.world_size, self.group.rank)
        return remaining[share.start : share.stop]

    def _loaded(self) -> Iterator[Microbatch]:
        """Yields this rank's batches, or one padding batch if it has none."""
        if self._loader is None:
            self._loader = MicrobatchLoader(self.fetch, self.settings, self.fetch.start_worker)
        own = self._own()
        for number, batch in zip(own, self._loader.load(map(self._request, own)), strict=True):
            yield self._batches.microbatch(batch, self._request(number), self._positions(number))
        if not own:
            [batch] = self._loader.load([self._batches.request(0)])
            yield Microbatch(batch, ())

    def _span(self, number: int) -> range:
        only_loader = self._batches.with_samples
        if only_loader is None:
            return range(number, number + 1)
        return only_loader.span(number)

    def _positions(self, number: int) -> Sequence[int]:
        """Returns the positions in a batch that are not `done`."""
        span = self._span(number)
        if not self.done:
            return span
        return [position for position in span if not _is_in(self.done, position)]

    def _remaining(self) -> Sequence[int]:
        """Returns the numbers of the batches that are still to do, on any rank."""
        numbers = range(self._batch_count)
        if not self.done:
            return numbers
        return [number for number in numbers if self._positions(number)]

    def _request(self, number: int) -> CombinedRequest:
        if self.done and self._batches.with_samples:
            return [Request(EPOCH, self.dataset_indices(self._positions(number)))]
        return self._batches.request(number)


class IteratedWholePass(EvaluationPass):
    """A pass over loaders that can only be iterated over. The ranks take turns by the batch.

    A position is a batch's. Where each rank has its own batches, those count as interleaved.
    `make_again` gives new loaders for a later pass, where the first pass uses them up.
    """

    unit = "batch"

    def __init__(
        self,
        iterated: IteratedLoaders,
        make_again: Callable[[], IteratedLoaders],
        name: str,
        seed: int,
        group: Group,
        limit: float | None,
    ) -> None:
        super().__init__(iterated.loaders.users_loader, name, seed, group)
        self.iterated = iterated
        self._make_again = make_again
        self._is_used_up = False
        self.is_sharded = iterated.is_sharded
        self._key = iterated.loaders.key
        length = iterated.length()
        if length is not None and not iterated.is_sharded:
            self.total = limited(length, limit)
        elif isinstance(limit, float) and limit != 1:
            raise Refused(
                f"{self._key} has no length to take a fraction of.\n"
                "Limit it by a number of batches."
            )
        self._most = self.total or 2**62
        if isinstance(limit, int):
            self._most = min(self._most, limit)

    def __len__(self) -> int:
        """Returns the most batches that a rank has, or raises TypeError if that is not known."""
        if self.total is None:
            raise TypeError("an iterable has no length")
        return max(1, ceil_div(self.total, self.group.world_size))

    def _microbatches(self) -> Iterator[Microbatch]:
        rank = self.group.rank
        world_size = self.group.world_size
        if self._is_used_up:
            self.iterated = self._make_again()
        self._is_used_up = self.iterated.is_one_shot
        reader = self.iterated.open(EPOCH)
        positions = range(self._most)
        if self.is_sharded:
            positions = range(rank, self._most, world_size)

        batches = reader.take(len(positions))
        first = list(itertools.islice(batches, 1))
        batch = next(iter(first), None)  # After the loop it is the last one, to pad with.
        if self.is_sharded:
            batch = share_batch(batch, self.group)
        own_count = 0
        for position, batch in zip(positions, itertools.chain(first, batches), strict=False):
            if position % world_size == rank and not _is_in(self.done, position):
                own_count += 1
                yield WholeBatch(self.settings.finish(batch), [position], count_samples(batch))
        if batch is None and reader.taken == 0:
            raise empty(self._key)

        is_behind = not self.is_sharded and own_count < ceil_div(reader.taken, world_size)
        if own_count == 0 or (is_behind and self.step_uses_collectives):
            yield Microbatch(batch, ())


def _is_in(spans: list[list[int]], position: int) -> bool:
    """Returns whether one of the sorted [start, stop) spans holds the position."""
    last_started = bisect.bisect(spans, position, key=lambda span: span[0]) - 1
    return last_started >= 0 and position < spans[last_started][1]
