"""Reads an iterable data set, called a stream, and finds out whether it shards itself.

A stream shards itself if it gives each rank other samples.
"""

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils import data

from trainer_app.data import loading, seeds, trial
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.loading import PADDING_SAMPLES, LoaderSettings
from trainer_app.data.packing import pack
from trainer_app.data.source import Source, empty
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed, Refused

# The samples that are read at once, and under one seed. Stored runs rely on this number.
_CHUNK_SIZE = 16


@dataclass(frozen=True)
class Stream:
    """An iterable data set that is read under fixed seeds. `open_stream` makes one.

    Attributes:
        sharded: Whether each rank gets other samples from it.
        padding_samples: A few samples from any rank, for a padding batch on a rank that has none.
        report_progress: Is called for each chunk, so that skipping samples is not taken for a hang.
        used_generators: Which of the generators that the data set holds it draws from.
        rank_name: This rank, if the user has seeded those generators by rank, and else nothing.
    """

    source: Source
    seed: int
    sharded: bool
    padding_samples: list[Any]
    report_progress: Callable[[], None]
    used_generators: list[int] = field(default_factory=list)
    rank_name: tuple[int, ...] = ()

    def read(self, epoch: int, workers: int) -> Iterator[Any]:
        """Yields an epoch's samples from its beginning, read by so many workers."""
        self.source.set_epoch(epoch)
        for chunk in self._chunks(epoch, workers):
            self.report_progress()
            if workers:
                yield from pickle.loads(chunk)
            else:
                yield from chunk

    def peek(self, workers: int = 1) -> list[bytes]:
        """Returns the first chunk of each worker, packed.

        Reading in a worker leaves this process's data set as it was.
        """
        return list(itertools.islice(self._chunks(0, workers), workers))

    def divides_among_workers(self) -> bool:
        """Returns whether two workers get different samples, and each time the same ones."""
        first_chunks = self.peek(2)
        return len(set(first_chunks)) == 2 and first_chunks == self.peek(2)

    def generators(self) -> HeldGenerators:
        """Returns the generators that the data set holds and draws from."""
        if not self.used_generators:
            return HeldGenerators([])
        return HeldGenerators.of(self.source.dataset).only(self.used_generators)

    def read_chunks(
        self, epoch: int, first: int = 0, load: Callable[[], None] = lambda: None
    ) -> Iterator[list[Any]]:
        """Yields lists of samples, each read in this process under a seed of its own.

        Every rank and every worker uses the same seeds, so that a stream that first shuffles and
        then shards sees one order everywhere. `load` brings the data set to the chunk `first`.
        """
        seed_names = (self.seed, self.source.split, epoch)
        seeds.seed_host(seeds.derive(*seed_names))
        self.generators().seed(seeds.derive(*seed_names, *self.rank_name))
        load()
        samples = iter(self.source.dataset)
        for number in itertools.count(first):
            seeds.seed_host(seeds.derive(*seed_names, number))
            chunk = list(itertools.islice(samples, _CHUNK_SIZE))
            if not chunk:
                return
            yield chunk

    def in_workers(self, items: data.IterableDataset[Any], workers: int) -> Iterator[Any]:
        """Returns what so many workers get from their copies of `items`, from each in turn."""
        settings = LoaderSettings(self.seed, workers)
        return loading.iterate(loading.make_dataloader(items, self.source.start_worker, settings))

    def _chunks(self, epoch: int, workers: int) -> Iterator[Any]:
        """Returns the epoch's chunks: lists of samples, which are packed if workers read them."""
        chunks = _Chunks(self, epoch)
        if not workers:
            return loading.iterate(chunks)
        return self.in_workers(chunks, workers)


class _Chunks(data.IterableDataset[Any]):
    """Gives an epoch's chunks. A `Failed` error is yielded, for `loading.iterate` to raise."""

    def __init__(self, stream: Stream, epoch: int) -> None:
        self._stream = stream
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        try:
            for chunk in self._stream.read_chunks(self._epoch):
                if data.get_worker_info():
                    yield pack(chunk)
                else:
                    yield chunk
        except Failed as error:
            yield error


@dataclass(frozen=True)
class _Beginning:
    """What one rank tells the others of the first chunk of its stream."""

    digest: int
    has_samples: bool
    varies: bool  # A second reading gave other samples.


def open_stream(
    source: Source, seed: int, sharded: bool | str, group: Group, beat: Callable[[], None]
) -> Stream:
    """Returns the source as a stream, after the ranks have compared their first samples.

    `sharded` is the value of `data.sharded`. With "auto", the stream counts as sharded if the
    ranks' first samples differ. `beat` reports progress. Every rank must call this function.
    """
    stream = Stream(source, seed, sharded=False, padding_samples=[], report_progress=beat)
    if not source.is_legacy:
        stream = replace(stream, used_generators=_generators_used(source.dataset))
    if group.world_size == 1:
        return stream
    if sharded is True and stream.generators().differ_by_rank(group):
        stream = replace(stream, rank_name=(group.rank,))

    first_chunks = stream.peek()
    beginnings = group.all_gather(
        _Beginning(
            digest=seeds.derive(first_chunks),
            has_samples=bool(first_chunks),
            varies=sharded == "auto" and first_chunks != stream.peek(),
        )
    )
    ranks_with_samples = [rank for rank, start in enumerate(beginnings) if start.has_samples]
    if not ranks_with_samples:
        raise empty(source.key)
    if any(beginning.varies for beginning in beginnings):
        raise Refused(
            f"{source.key} gives other samples each time it is read, "
            "so the ranks cannot share it out.\n"
            "Draw its randomness from torch, numpy.random or random, which are seeded; "
            "or set data.sharded=true if no two ranks can get the same sample."
        )

    if sharded == "auto":
        is_sharded = len({beginning.digest for beginning in beginnings}) > 1
    else:
        is_sharded = sharded is True
    padding_samples = _share_padding_samples(first_chunks, ranks_with_samples[0], group)
    return replace(stream, sharded=is_sharded, padding_samples=padding_samples)


def _generators_used(dataset: Any) -> list[int]:
    return trial.generators_used(dataset, lambda: list(itertools.islice(dataset, _CHUNK_SIZE)))


def _share_padding_samples(first_chunks: list[bytes], sender: int, group: Group) -> list[Any]:
    """Returns the first samples of the rank `sender`, on every rank."""
    chunk = b""
    if group.rank == sender:
        chunk = first_chunks[0]
    samples = pickle.loads(group.all_gather(chunk)[sender])
    return samples[:PADDING_SAMPLES]
