"""One pass over a data set for scoring or predicting, in which each sample falls to one rank."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from trainer_app.data import limits
from trainer_app.data.loading import Fetch, LoaderSettings, Microbatch, MicrobatchLoader
from trainer_app.data.source import Source, empty
from trainer_app.data.steps import PADDING_SAMPLES
from trainer_app.data.stream import Stream
from trainer_app.distributed.group import Group
from trainer_app.plan.batch import ceil_div, part


def gaps(done: Sequence[Sequence[int]], total: int) -> list[range]:
    """What the [start, stop) spans leave of range(total)."""
    edges = [0, *itertools.chain.from_iterable(sorted(map(tuple, done))), total]
    return [
        gap
        for start, stop in zip(edges[::2], edges[1::2], strict=True)
        if (gap := range(start, min(stop, total)))
    ]


class EvaluationPass:
    """The base of what stands in for an evaluation loader. `pending` holds the positions of the batches yielded.

    A rank with no samples yields one filler, so that its module and its metrics see the calls that the others do.
    """

    def __init__(self, source: Source, name: str, batch_size: int, seed: int, group: Group) -> None:
        self.source, self.name, self.batch_size, self.group = source, name, batch_size, group
        self.dataset, self.collate_fn = source.dataset, source.collate
        self.settings = LoaderSettings(seed)
        self.done: list[list[int]] = []  # spans of positions to leave out
        self.pending: deque[Sequence[int]] = deque()

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        for micro in self._micros():
            self.pending.append(micro.indices)
            yield micro.batch

    def _micros(self) -> Iterator[Microbatch]:
        raise NotImplementedError


class IndexedPass(EvaluationPass):
    """Ranks take consecutive shares, in equally many batches wherever a batch may hold two samples."""

    def __init__(self, source: Source, name: str, batch_size: int, seed: int, group: Group) -> None:
        super().__init__(source, name, batch_size, seed, group)
        self.order = source.order(seed, 0, group)
        self.total = len(self.order)
        self._loader: MicrobatchLoader | None = None
        if not self.total:
            raise empty(source.key)
        limits.check_evaluation_batch(source, batch_size, self.total)

    def upcoming(self) -> Iterator[Any]:
        positions = itertools.chain.from_iterable(gaps(self.done, self.total))
        return Fetch(self.source, self.settings.seed).glimpse(
            0, map(self.order.__getitem__, positions)
        )

    def _share(self) -> tuple[range, int]:
        """Among the samples still to do: this rank's, and its number of batches."""
        left = sum(map(len, gaps(self.done, self.total)))
        share = part(left, self.group.world_size, self.group.rank)
        return share, min(
            len(share), ceil_div(ceil_div(left, self.group.world_size), self.batch_size)
        )

    def __len__(self) -> int:
        return max(1, self._share()[1])

    def _positions(self) -> Iterator[list[int]]:
        (share, batches), todo = self._share(), gaps(self.done, self.total)
        ends = list(itertools.accumulate(map(len, todo)))
        for number in range(batches):
            span = part(len(share), batches, number)
            yield [
                todo[gap := bisect.bisect(ends, i)][i - ends[gap]]
                for i in share[span.start : span.stop]
            ]
        if not batches:
            yield []

    def _micros(self) -> Iterator[Microbatch]:
        self._loader = self._loader or MicrobatchLoader(self.source, self.settings)
        filler = range(min(PADDING_SAMPLES, self.batch_size, self.total))
        batches = self._loader.serve(
            (0, [self.order[i] for i in some or filler]) for some in self._positions()
        )
        return map(Microbatch, batches, self._positions())


class StreamPass(EvaluationPass):
    """Ranks take turns by the batch, unless the stream gives each its own samples."""

    def __init__(
        self, stream: Stream, name: str, batch_size: int, group: Group, most: int | None
    ) -> None:
        super().__init__(stream.source, name, batch_size, stream.seed, group)
        self.stream, self.most = stream, most
        bounds = [bound for bound in (limits.known_length(self.source), most) if bound is not None]
        limits.check_evaluation_batch(self.source, batch_size, min(bounds, default=None))

    def _own(self) -> Iterator[tuple[int, Any]]:
        rank, world, done = self.group.rank, self.group.world_size, sorted(self.done)
        starts = [start for start, _ in done]
        positions = itertools.count(rank, world) if self.stream.sharded else itertools.count()
        position = None
        for position, sample in zip(
            positions, self.stream.read(0, self.settings.workers), strict=False
        ):
            if self.most is not None and position >= self.most:
                return
            before = bisect.bisect(starts, position)
            ours = self.stream.sharded or position // self.batch_size % world == rank
            if ours and not (before and position < done[before - 1][1]):
                yield position, sample
        if position is None and world == 1:
            raise empty(self.source.key)

    def _micros(self) -> Iterator[Microbatch]:
        own, idle = self._own(), True
        while some := list(itertools.islice(own, self.batch_size)):
            idle = False
            yield Microbatch(
                self.source.collate([sample for _, sample in some]),
                [position for position, _ in some],
            )
        if idle and self.stream.example:
            yield Microbatch(self.source.collate(self.stream.example[: self.batch_size]), ())
