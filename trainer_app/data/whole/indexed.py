"""Lists the batches of loaders that can be indexed, so that any one can be loaded by itself."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from trainer_app.data.drawn import DrawnOrder
from trainer_app.data.fetch import Fetch, Request
from trainer_app.data.source import EpochName, Source, empty
from trainer_app.data.whole.batch import LoaderGroup, WholeBatch, count_samples
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed, Refused
from trainer_app.plan.batch import ceil_div

CombinedRequest = list[Request | None]
"""What each loader adds to one batch. None stands for a loader that adds nothing."""


class LoaderBatches:
    """The batches of one pass through one loader. Every rank must construct it."""

    def __init__(self, source: Source, seed: int, epoch: EpochName, group: Group) -> None:
        self.epoch = epoch
        self.order = source.order(seed, epoch, group)
        self._batch_size = source.batch_size
        self._ends = None
        if isinstance(self.order, DrawnOrder):
            self._ends = self.order.batch_ends
        if self._ends is not None:
            self._length = len(self._ends)
        elif source.drop_last:
            self._length = len(self.order) // source.batch_size
        else:
            self._length = ceil_div(len(self.order), source.batch_size)
        if not self.order:
            raise empty(source.key)
        if not self._length:
            raise Refused(
                f"{source.key} has {len(self.order)} samples, "
                f"and drop_last leaves no batch of {source.batch_size}.\n"
                "Lower its batch_size, or do not drop the last batch."
            )

    def __len__(self) -> int:
        return self._length

    def span(self, number: int) -> range:
        """Returns the positions in the order of a batch's samples."""
        if self._ends is None:
            start = number * self._batch_size
            return range(start, min(start + self._batch_size, len(self.order)))
        if number == 0:
            return range(self._ends[0])
        return range(self._ends[number - 1], self._ends[number])

    def request(self, number: int) -> Request:
        """Returns the request to load a batch."""
        span = self.span(number)
        return Request(self.epoch, self.order[span.start : span.stop])


class _RepeatedBatches:
    """The batches of one loader in an epoch, in which it may go through its data several times."""

    def __init__(self, first_pass: LoaderBatches) -> None:
        self.passes = [first_pass]
        self._ends = [len(first_pass)]

    def __len__(self) -> int:
        return self._ends[-1]

    def add(self, next_pass: LoaderBatches) -> None:
        self.passes.append(next_pass)
        self._ends.append(len(self) + len(next_pass))

    def request(self, number: int) -> Request | None:
        """Returns the request to load a batch, or None for a number that this loader lacks."""
        if not 0 <= number < len(self):
            return None
        place = bisect.bisect(self._ends, number)
        batches = self.passes[place]
        return batches.request(number - self._ends[place] + len(batches))


class EpochBatches:
    """The batches of an epoch, of one loader or of several. Every rank must construct it."""

    def __init__(
        self, loaders: LoaderGroup, sources: list[Source], seed: int, epoch: int, group: Group
    ) -> None:
        def draw(member: int, cycle: int) -> LoaderBatches:
            name: EpochName = (epoch, member, cycle)
            if loaders.is_single:
                name = epoch
            return LoaderBatches(sources[member], seed, name, group)

        self._sources = sources
        self._members = [_RepeatedBatches(draw(member, 0)) for member in range(len(sources))]
        lengths = [len(member) for member in self._members]
        self._length = loaders.length(lengths)
        self._starts = [0] * len(sources)  # the number of each loader's first batch
        if loaders.mode == "sequential":
            self._starts = [0, *itertools.accumulate(lengths[:-1])]
        if loaders.mode == "max_size_cycle":
            for number, member in enumerate(self._members):
                while len(member) < self._length:
                    member.add(draw(number, len(member.passes)))

        # The batches of the only loader, if the samples in them can be told apart.
        self.with_samples: LoaderBatches | None = None
        if loaders.is_single and not sources[0].is_prebatched:
            self.with_samples = self._members[0].passes[0]

    def __len__(self) -> int:
        return self._length

    def request(self, number: int, collate_seed: int | None = None) -> CombinedRequest:
        """Returns the request to load a batch."""
        requests: CombinedRequest = []
        for member, start in zip(self._members, self._starts, strict=True):
            request = member.request(number - start)
            if request and collate_seed is not None:
                request = Request(request.epoch, request.indices, collate_seed + len(requests))
            requests.append(request)
        return requests

    def known_size(self, requests: CombinedRequest) -> int | None:
        """Returns a batch's number of samples, unless only the loaded batch tells it.

        Of several loaders the first counts, as in Lightning.
        """
        for source, request in zip(self._sources, requests, strict=True):
            if request and source.is_prebatched:
                return None
            if request:
                return len(request.indices)
        return None

    def microbatch(self, batch: Any, requests: CombinedRequest, indices: Any = None) -> WholeBatch:
        """Returns a loaded batch with its size. Its `indices` default to those of its samples."""
        if indices is None:
            indices = [index for request in requests if request for index in request.indices]
        return WholeBatch(batch, indices, self.known_size(requests) or count_samples(batch))


class CombinedFetch(data.Dataset[Any]):
    """A data set that maps a `CombinedRequest` to the batch, as the module gets it."""

    def __init__(self, loaders: LoaderGroup, sources: Sequence[Source], seed: int) -> None:
        self._loaders = loaders
        self.members = [Fetch(source, seed) for source in sources]

    def __getitem__(self, requests: CombinedRequest) -> Any:
        """Returns the batch, or the `Failed` error that loading it raised, as `Fetch` does."""
        try:
            return self.load(requests)
        except Failed as error:
            return error

    def load(self, requests: CombinedRequest) -> Any:
        """Returns the batch."""
        pairs = zip(self.members, requests, strict=True)
        if self._loaders.mode == "sequential":
            return next(fetch.load(request) for fetch, request in pairs if request)
        return self._loaders.arrange([request and fetch.load(request) for fetch, request in pairs])

    def start_worker(self, worker_id: int) -> None:
        """Runs each loader's `worker_init_fn`."""
        for fetch in self.members:
            fetch.source.start_worker(worker_id)
