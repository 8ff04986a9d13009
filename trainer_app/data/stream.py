"""Reading an iterable data set, and finding out whether it shards itself."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from trainer_app.data import loading, seeds
from trainer_app.data.loading import LoaderSettings
from trainer_app.data.source import Source, empty
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed, Refused

_CHUNK = 16  # samples read at once, and under one seed. Stored runs rely on it.


def _tensor(array: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return (
        torch.from_numpy(array).view(dtype).reshape(shape)
        if array.size
        else torch.empty(shape, dtype=dtype)
    )


class _Pickler(pickle.Pickler):
    """Writes a tensor's own elements, where torch would write all of a view's storage under a varying name."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.layout == torch.strided:
            flat = obj.detach().flatten().clone(memory_format=torch.contiguous_format)
            return _tensor, (flat.view(torch.uint8).numpy(), obj.dtype, tuple(obj.shape))
        return NotImplemented


def pack(samples: Any) -> bytes:
    """Equal samples give equal bytes."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(samples)
    return buffer.getvalue()


class _Chunks(data.IterableDataset[Any]):
    """Every rank and worker seeds alike, so that a stream that shuffles and then shards sees one order."""

    def __init__(self, source: Source, seed: int, epoch: int) -> None:
        self.source, self.names = source, (seed, source.split, epoch)

    def __iter__(self) -> Iterator[Any]:
        try:
            seeds.seed_host(seeds.derive(*self.names))
            samples = iter(self.source.dataset)
            for number in itertools.count():
                seeds.seed_host(seeds.derive(*self.names, number))
                if not (chunk := list(itertools.islice(samples, _CHUNK))):
                    return
                yield pack(chunk) if data.get_worker_info() else chunk
        except Failed as error:
            yield error


@dataclass
class Stream:
    source: Source
    seed: int
    sharded: bool  # each rank gets other samples
    example: list[Any]  # a few samples from any rank, for fillers
    beat: Callable[[], None]  # reports progress while samples are skipped

    def _chunks(self, epoch: int, workers: int) -> Iterator[Any]:
        chunks = _Chunks(self.source, self.seed, epoch)
        return loading.items(
            loading.loader(chunks, self.source, LoaderSettings(self.seed, workers))
            if workers
            else chunks
        )

    def read(self, epoch: int, workers: int) -> Iterator[Any]:
        self.source.set_epoch(epoch)
        for chunk in self._chunks(epoch, workers):
            self.beat()
            yield from pickle.loads(chunk) if workers else chunk

    def peek(self, workers: int = 1) -> list[bytes]:
        """The first chunk of each worker. Reading in a worker leaves this process's data set as it was."""
        return list(itertools.islice(self._chunks(0, workers), workers))

    def divides_among_workers(self) -> bool:
        first = self.peek(2)
        return len(set(first)) == 2 and first == self.peek(2)


def open_stream(
    source: Source, seed: int, sharded: bool | str, group: Group, beat: Callable[[], None]
) -> Stream:
    stream = Stream(source, seed, sharded is True and group.world_size > 1, [], beat)
    if group.world_size == 1:
        return stream
    first = stream.peek()
    marks = group.all_gather(
        (seeds.derive(first), bool(first), sharded != "auto" or first == stream.peek())
    )
    if not any(has_samples for _, has_samples, _ in marks):
        raise empty(source.key)
    if not all(repeats for _, _, repeats in marks):
        raise Refused(
            f"{source.key} gives other samples each time it is read, so the ranks cannot share it out.\n"
            "Draw its randomness from torch, numpy.random or random, which are seeded; "
            "or set data.sharded=true if no two ranks can get the same sample."
        )
    stream.sharded |= sharded == "auto" and len({mark for mark, _, _ in marks}) > 1
    giver = next(rank for rank, (_, has_samples, _) in enumerate(marks) if has_samples)
    stream.example = pickle.loads(
        group.all_gather(first[0] if group.rank == giver else b"")[giver]
    )[:2]
    return stream
