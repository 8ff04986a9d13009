"""Reads a stream with a state in chunks of samples, for steps that are cut anew."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from trainer_app.data.generators import HeldGenerators
from trainer_app.data.packing import pack
from trainer_app.data.stateful.lanes import Readable
from trainer_app.data.stream import Stream


class StreamChunks(Readable):
    """A stream, whose units are its chunks."""

    def __init__(self, stream: Stream, workers: int) -> None:
        super().__init__(stream.source.key, stream.source.dataset, workers)
        self._stream = stream

    def set_epoch(self, epoch: int) -> None:
        self._stream.source.set_epoch(epoch)

    def read(self, epoch: int, first: int, load: Callable[[], None]) -> Iterator[Any]:
        return self._stream.read_chunks(epoch, first, load)

    def read_in_workers(self, lanes: data.IterableDataset[Any], epoch: int) -> Iterator[Any]:
        return self._stream.in_workers(lanes, self.workers)

    def generators(self) -> HeldGenerators:
        return HeldGenerators.of(self.holder)

    def measure(self, content: Any) -> tuple[int, int]:
        return len(content), len(content)

    def for_sending(self, content: Any) -> Any:
        return pack(content)

    def items(self, content: Any) -> list[Any]:
        if self.workers:
            return pickle.loads(content)
        return content
