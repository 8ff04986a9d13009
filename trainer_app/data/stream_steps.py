"""An iterable data set as steps of exactly G samples."""

import itertools
from collections.abc import Iterator
from typing import Any

from trainer_app.data import limits
from trainer_app.data.loading import Microbatch
from trainer_app.data.source import empty
from trainer_app.data.steps import PADDING_SAMPLES, Position, Step, StepSource
from trainer_app.data.stream import Stream
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.plan.batch import Batch, ceil_div, part

Share = tuple[list[Any], list[int]]  # this rank's samples, and how many each rank has


class StreamStepSource(StepSource):
    def __init__(self, stream: Stream, batch: Batch, group: Group, limit: float | None) -> None:
        super().__init__(stream.source, batch, stream.seed, group)
        self.stream = stream
        length = limits.known_length(self.source)
        limits.check_step(self.source, batch, length)
        if length is not None and not stream.sharded:
            self._count(length, limit)
        elif isinstance(limit, float) and limit != 1:
            raise Refused(
                f"{self.source.key} has no length to take a fraction of.\nLimit it by a number of steps."
            )
        self._most = self.per_epoch or (limit if isinstance(limit, int) else None)

    @property
    def order_depends_on_layout(self) -> bool:
        return self.stream.sharded or self.settings.workers > 1

    def upcoming(self, at: Position) -> Iterator[Any]:
        return self.stream.read(at.epoch, workers=1)

    def _strided(self, samples: Iterator[Any], at: Position) -> Iterator[Share]:
        """Every rank reads the whole stream, and keeps each W-th sample of a step."""
        size, world = self.batch.size, self.group.world_size
        samples = itertools.islice(samples, at.index * size, None)
        while True:
            own, seen = [], 0
            for seen, sample in enumerate(itertools.islice(samples, size), 1):
                if (seen - 1) % world == self.group.rank:
                    own.append(sample)
            yield own, [len(part(seen, world, rank)) for rank in range(world)]

    def _pooled(self, samples: Iterator[Any], taken: list[int]) -> Iterator[Share]:
        """Each rank reads its own stream. Those that still have samples make up for those that ran dry."""
        rank, world = self.group.rank, self.group.world_size
        samples, live = itertools.islice(samples, taken[rank], None), list(range(world))
        while True:
            own: list[Any] = []
            counts = [0] * world
            while live and (lacking := self.batch.size - sum(counts)):
                live.sort(key=lambda other: (taken[other] + counts[other], other))
                wanted = {
                    other: len(part(lacking, len(live), turn)) for turn, other in enumerate(live)
                }
                own += itertools.islice(samples, wanted.get(rank, 0))
                got = [
                    int(n)
                    for n in self.group.sum(
                        [len(own) * (other == rank) for other in range(world)],
                        "samples of an iterable",
                    )
                ]
                live, counts = (
                    [other for other in live if got[other] - counts[other] == wanted[other]],
                    got,
                )
            taken = [a + b for a, b in zip(taken, counts, strict=True)]
            yield own, counts

    def epoch(self, at: Position) -> Iterator[Step]:
        size, world, first = self.batch.size, self.group.world_size, at.index
        samples = self.stream.read(at.epoch, self.settings.workers)
        taken = (
            at.taken
            if len(at.taken) == world
            else [len(part(first * size, world, r)) for r in range(world)]
        )
        shares = self._pooled(samples, taken) if self.stream.sharded else self._strided(samples, at)
        least = size if self.source.drop_last else 1
        own, counts = next(shares)
        if sum(counts) < least and not first:
            again = f"{self.source.key} gives no samples in epoch {at.epoch}.\nMake its __iter__ start again each time."
            raise (
                self._no_full_step(sum(counts))
                if any(counts)
                else Refused(again)
                if at.epoch
                else empty(self.source.key)
            )
        for index in itertools.count(first + 1):
            if sum(counts) < least:
                return
            following = next(shares) if sum(counts) == size and index != self._most else ([], [0])
            taken = [a + b for a, b in zip(taken, counts, strict=True)]
            rounds = ceil_div(max(counts), self.batch.micro)
            micros = self._micros(own, rounds, (index - 1) * size)
            yield Step(
                sum(counts),
                rounds,
                micros,
                sum(following[1]) < least,
                taken if self.stream.sharded else [],
            )
            own, counts = following

    def _micros(self, own: list[Any], rounds: int, start: int) -> Iterator[Microbatch]:
        pieces, world = ceil_div(len(own), self.batch.micro), self.group.world_size
        positions = range(start + self.group.rank, start + len(own) * world, world)
        for number in range(pieces):
            span = part(len(own), pieces, number)
            yield Microbatch(
                self.source.collate(own[span.start : span.stop]), positions[span.start : span.stop]
            )
        for _ in range(pieces, rounds):
            yield Microbatch(
                self.source.collate(
                    (own or self.stream.example)[: min(PADDING_SAMPLES, self.batch.micro)]
                ),
                (),
            )
