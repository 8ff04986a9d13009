"""Loads and collates the samples of an indexed data set, each under a seed of its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from trainer_app.data import seeds
from trainer_app.data.source import Source
from trainer_app.errors import Failed

Request = tuple[int, Sequence[Any]]
"""An epoch, and the indices of the samples of one microbatch."""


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

    def __getitem__(self, request: Request) -> Any:
        """Returns the microbatch, or the `Failed` error that loading it raised.

        The error travels as a value, because a DataLoader would fold a traceback into its text.
        """
        try:
            return self._load(*request)
        except Failed as error:
            return error

    def preview(self, epoch: int, indices: Iterable[Any]) -> Iterator[Any]:
        """Yields single samples that are looked at and not trained on. Only torch is seeded."""
        seed_torch = torch.default_generator.manual_seed
        for index in indices:
            yield self._load_sample(epoch, index, seed_torch)

    def _load(self, epoch: int, indices: Sequence[Any]) -> Any:
        """Loads a microbatch, with as few generators seeded as its samples allow."""
        if self._uses_python_or_numpy is None:
            return self._load_first_microbatch(epoch, indices)
        if not self._uses_python_or_numpy:
            seeds.start_detecting_draws()
            batch = self._load_seeded(epoch, indices, torch.default_generator.manual_seed)
            if not seeds.detected_draws():
                if self.source.split != "train":
                    # The detection leaves the same state each time, so the transfer hooks would
                    # draw alike for every batch. A training step seeds those hooks itself.
                    hooks_seed = seeds.derive(self.seed, self.source.split, epoch, indices[-1])
                    seeds.seed_python_and_numpy(hooks_seed)
                return batch
            self._uses_python_or_numpy = True
        return self._load_seeded(epoch, indices, seeds.seed_host)

    def _load_first_microbatch(self, epoch: int, indices: Sequence[Any]) -> Any:
        """Loads with every generator seeded, and notes whether Python's or NumPy's was used."""
        before_seeding = []
        after_seeding = []

        def seed_and_record(number: int) -> None:
            before_seeding.append(seeds.python_and_numpy_state())
            seeds.seed_host(number)
            after_seeding.append(seeds.python_and_numpy_state())

        batch = self._load_seeded(epoch, indices, seed_and_record)
        # The state that one sample leaves is the state before the next one is seeded.
        after_loading = [*before_seeding[1:], seeds.python_and_numpy_state()]
        self._uses_python_or_numpy = after_loading != after_seeding
        return batch

    def _load_seeded(
        self, epoch: int, indices: Sequence[Any], set_seed: Callable[[int], object]
    ) -> Any:
        """Loads and collates the samples, and calls `set_seed` with each one's seed before it."""
        samples = [self._load_sample(epoch, index, set_seed) for index in indices]
        return self.source.collate(samples)

    def _load_sample(self, epoch: int, index: Any, set_seed: Callable[[int], object]) -> Any:
        seed_of = seeds.series(self.seed, self.source.split, epoch)
        set_seed(seed_of(index))
        try:
            return self.source.dataset[index]
        except Exception as error:
            error.__notes__ = [f"while loading sample {index!r} of {self.source.key}"]
            raise
