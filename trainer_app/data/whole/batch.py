"""One of the user's own batches, and how several loaders combine theirs."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytorch_lightning.utilities.combined_loader import CombinedLoader
from pytorch_lightning.utilities.data import extract_batch_size
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from trainer_app.compat.lightning_loaders import combination_mode
from trainer_app.data.loading import Microbatch
from trainer_app.data.stand_in import users_own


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
    """Returns the length of a batch's first tensor, which Lightning takes for its size, or 1."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Trying to infer the `batch_size`")
            return max(1, extract_batch_size(batch))
    except (MisconfigurationException, RecursionError):
        return 1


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
        self.users_loader = users_own(users_loader)
        if isinstance(self.users_loader, CombinedLoader):
            self._combined = self.users_loader
        else:
            self._combined = CombinedLoader(self.users_loader, "max_size_cycle")
        self.members = [users_own(member) for member in self._combined.flattened]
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
