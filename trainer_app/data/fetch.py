"""Loads and collates the samples of an indexed data set, each under a seed of its own."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import data

from trainer_app.data import seeds
from trainer_app.data.generators import HeldGenerators, all_states
from trainer_app.data.source import EpochName, Source
from trainer_app.errors import Failed

SetSeed = Callable[[int], object]


class Request(NamedTuple):
    """The samples of one microbatch.

    Without a `collate_seed`, the collate function draws on from the last sample's seed.
    """

    epoch: EpochName
    indices: Sequence[Any]
    collate_seed: int | None = None


def collate_seed(run_seed: int, step_number: int, microbatch_number: int) -> int:
    """Returns the seed for collating one of a step's microbatches, counted over all ranks."""
    return seeds.derive(run_seed, "collate", step_number, microbatch_number)


class Fetch(data.Dataset[Any]):
    """A data set that maps a `Request` to the collated microbatch.

    What a sample draws at random depends on the seed, the epoch and the sample's index alone.

    Seeding Python's and NumPy's generators costs more than loading a cheap sample. So if the first
    microbatch uses neither, only torch's is seeded from then on. If a later microbatch uses one
    after all, it is loaded again with all three seeded, and so is every one after it.
    """

    def __init__(self, source: Source, seed: int) -> None:
        self.source = source
        self.seed = seed
        self._uses_python_or_numpy: bool | None = None  # None until the first microbatch
        self._fetches_in_bulk = source.fetches_in_bulk
        self._bulk_is_split = False  # `__getitems__` draws, so it gets one index at a time
        self._held = HeldGenerators([])
        self._epoch_of_held: EpochName | None = None

    def __getitem__(self, request: Request) -> Any:
        """Returns the microbatch, or the `Failed` error that loading it raised.

        The error travels as a value, because a DataLoader would fold a traceback into its text.
        """
        try:
            return self.load(Request(*request))
        except Failed as error:
            return error

    def load(self, request: Request) -> Any:
        """Returns the microbatch."""
        if request.epoch == self._epoch_of_held or self.source.is_legacy:
            return self._load(request)
        # A hook may have swapped the transforms, and the first sample may make a generator.
        self._epoch_of_held = request.epoch
        self._held = self._find_generators()
        batch = self._load(request)
        found_later = self._find_generators()
        if len(found_later) == len(self._held):
            return batch
        self._held = found_later
        return self._load(request)

    def search_generators_again(self) -> None:
        """Has the next load search for the generators, because they may have been replaced."""
        self._epoch_of_held = None

    def preview(self, epoch: EpochName, indices: Iterable[Any]) -> Iterator[Any]:
        """Yields single samples that are looked at and not trained on. Only torch is seeded."""
        seed_torch = torch.default_generator.manual_seed
        for index in indices:
            if self._fetches_in_bulk:
                yield self._call_getitems(epoch, [index], seed_torch)
            else:
                yield self._load_sample(epoch, index, seed_torch)

    def preview_batches(self, epoch: EpochName, indices: Iterable[Any], size: int) -> Iterator[Any]:
        """Yields collated batches of that size. It starts again if the indices run out."""
        endless = itertools.cycle(indices)
        while batch_indices := list(itertools.islice(endless, size)):
            yield self.load(Request(epoch, batch_indices))

    def _find_generators(self) -> HeldGenerators:
        return HeldGenerators.of(self.source.dataset, self.source.collate)

    def _load(self, request: Request) -> Any:
        """Loads a microbatch, with as few generators seeded as its samples allow."""
        if self._uses_python_or_numpy is None:
            return self._load_first_microbatch(request)
        if not self._uses_python_or_numpy:
            seeds.start_detecting_draws()
            batch = self._load_seeded(request, torch.default_generator.manual_seed)
            if not seeds.detected_draws():
                if self.source.split != "train":
                    # The detection leaves the same state each time, so the transfer hooks would
                    # draw alike for every batch. A training step seeds those hooks itself.
                    names = (self.source.split, request.epoch, request.indices[-1])
                    seeds.seed_python_and_numpy(seeds.derive(self.seed, *names))
                return batch
            self._uses_python_or_numpy = True
        return self._load_seeded(request, seeds.seed_host)

    def _load_first_microbatch(self, request: Request) -> Any:
        """Loads with every generator seeded, and notes whether Python's or NumPy's was used."""
        before_seeding = []
        after_seeding = []

        def seed_and_record(number: int) -> None:
            before_seeding.append(seeds.python_and_numpy_state())
            seeds.seed_host(number)
            after_seeding.append(seeds.python_and_numpy_state())

        batch = self._load_seeded(request, seed_and_record)
        # The state that one sample leaves is the state before the next one is seeded.
        after_loading = [*before_seeding[1:], seeds.python_and_numpy_state()]
        self._uses_python_or_numpy = after_loading != after_seeding
        return batch

    def _load_seeded(self, request: Request, seed_globals: SetSeed) -> Any:
        """Loads and collates the samples. `seed_globals` is called with each one's seed."""
        with self._seeding_held_generators_too(seed_globals) as set_seed:
            samples = self._load_samples(request, set_seed)
            if request.collate_seed is not None:
                set_seed(request.collate_seed)
            if self._uses_python_or_numpy is None:  # This is the first microbatch.
                return self.source.collate_and_watch(samples, self._held)
            return self.source.collate_samples(samples)

    @contextmanager
    def _seeding_held_generators_too(self, seed_globals: SetSeed) -> Iterator[SetSeed]:
        """Gives a function that seeds all generators. Loading leaves no trace in the held ones."""
        if not self._held:
            yield seed_globals
            return

        def set_seed(number: int) -> None:
            seed_globals(number)
            self._held.seed(number)

        with self._held.preserved():
            yield set_seed

    def _load_samples(self, request: Request, set_seed: SetSeed) -> Any:
        """Returns what the collate function gets."""
        epoch, indices, _ = request
        if self.source.is_prebatched:
            return self._load_sample(epoch, indices[0], set_seed)
        if self._fetches_in_bulk:
            return self._load_in_bulk(epoch, list(indices), set_seed)
        return [self._load_sample(epoch, index, set_seed) for index in indices]

    def _load_sample(self, epoch: EpochName, index: Any, set_seed: SetSeed) -> Any:
        seed_of = seeds.series(self.seed, self.source.split, epoch)
        set_seed(seed_of(index))
        try:
            return self.source.dataset[index]
        except Exception as error:
            error.__notes__ = [f"while loading sample {index!r} of {self.source.key}"]
            raise

    def _load_in_bulk(self, epoch: EpochName, indices: list[Any], set_seed: SetSeed) -> Any:
        """Loads with `__getitems__`.

        If that draws random numbers, they would depend on how the samples were cut into batches.
        So it is then called for one sample at a time, provided that it returns a list of samples.
        """
        if self.source.keeps_batches:
            return self._call_getitems(epoch, indices, set_seed)
        if not self._bulk_is_split:
            states = []

            def seed_and_record(number: int) -> None:
                set_seed(number)
                states.append(all_states(self._held))

            samples = self._call_getitems(epoch, indices, seed_and_record)
            if states == [all_states(self._held)]:
                return samples
            is_list_of_samples = _is_list_of(samples, len(indices)) and _is_list_of(
                self._call_getitems(epoch, indices[:1], set_seed), 1
            )
            if not is_list_of_samples:
                self.source.has_drawn_per_batch = True
                return samples
            self._bulk_is_split = len(indices) > 1
        return [self._call_getitems(epoch, [index], set_seed)[0] for index in indices]

    def _call_getitems(self, epoch: EpochName, indices: list[Any], set_seed: SetSeed) -> Any:
        """Calls `__getitems__` under the seed of its first sample."""
        seed_of = seeds.series(self.seed, self.source.split, epoch)
        set_seed(seed_of(indices[0]))
        try:
            return self.source.dataset.__getitems__(indices)
        except Exception as error:
            error.__notes__ = [f"while loading samples {indices!r:.200} of {self.source.key}"]
            raise


def _is_list_of(samples: Any, count: int) -> bool:
    return isinstance(samples, list) and len(samples) == count
