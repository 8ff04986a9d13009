"""One of the user's own batches, and how several loaders combine theirs."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities.combined_loader import CombinedLoader

from trainer_app.compat.lightning_loaders import combination_mode
from trainer_app.data.loading import Microbatch
from trainer_app.data.stand_in import LoaderStandIn

_MOST_ITEMS_SEARCHED = 16  # of a list in a batch
_MOST_DEPTH = 5


@dataclass
class WholeBatch(Microbatch):
    """A batch as the user's loader made it. It weighs as much as any other, as in Lightning.

    Where its samples have no indices, `indices` holds the batch's own number.
    """

    size: int = 0  # its samples

    @property
    def samples(self) -> int:
        return self.size

    @property
    def weight(self) -> int:
        return 1

    def with_batch(self, batch: Any) -> "WholeBatch":
        return WholeBatch(batch, self.indices, self.size)


def count_samples(batch: Any) -> int:
    """Returns the length of a batch's first tensor, which Lightning takes for its size.

    Without a tensor it is that of its first array, and without that it is 1.
    """
    first_array: torch.Tensor | np.ndarray | None = None
    for array in _arrays_in(batch, depth=0):
        if isinstance(array, torch.Tensor):
            first_array = array
            break
        if first_array is None:
            first_array = array
    if first_array is None or first_array.ndim == 0:
        return 1
    return max(1, len(first_array))


def _arrays_in(value: Any, depth: int) -> Iterator[torch.Tensor | np.ndarray]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
        return
    parts: Iterable[Any] = ()
    if isinstance(value, Mapping):
        parts = value.values()
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes | Iterator):
        parts = itertools.islice(value, _MOST_ITEMS_SEARCHED)
    if depth < _MOST_DEPTH:
        for part in parts:
            yield from _arrays_in(part, depth + 1)


class LoaderGroup:
    """The loaders that make one batch together. Often that is a single one.

    Attributes:
        key: How messages name them, such as "Data.train_dataloader()".
        users_loader: What that method has returned.
        members: The single loaders in it.
        mode: How their batches are combined, as CombinedLoader names it.
        is_single: Whether it is one loader, with no list or dict around it.
    """

    def __init__(self, users_loader: Any, key: str) -> None:
        self.key = key
        self.users_loader = LoaderStandIn.unwrap(users_loader)
        if isinstance(self.users_loader, CombinedLoader):
            self._combined = self.users_loader
        else:
            self._combined = CombinedLoader(self.users_loader, "max_size_cycle")
        self.members = [LoaderStandIn.unwrap(member) for member in self._combined.flattened]
        self.mode = combination_mode(self._combined)
        self.is_single = len(self.members) == 1 and self.iterables is self._combined.flattened[0]

    @property
    def iterables(self) -> Any:
        """The loaders in their list or dict, as Lightning shows them to the user's code."""
        return self._combined.iterables

    def member_key(self, number: int) -> str:
        """Returns how messages name one of the loaders."""
        if self.is_single:
            return self.key
        if isinstance(self.iterables, dict) and len(self.iterables) == len(self.members):
            return f"{self.key}.{list(self.iterables)[number]}"
        return f"{self.key}.{number}"

    def arrange(self, items: Sequence[Any]) -> Any:
        """Returns one item for each loader, in the lists and dicts that the loaders came in."""
        if self.is_single:
            return items[0]
        arranged = copy.copy(self._combined)
        arranged.flattened = list(items)
        return arranged.iterables

    def length(self, lengths: Sequence[int]) -> int:
        """Returns the number of combined batches, given each loader's."""
        if self.mode == "min_size":
            return min(lengths)
        if self.mode == "sequential":
            return sum(lengths)
        return max(lengths)
