"""Reads every attribute of a run's objects, with a mark that changes whenever its value does."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainer_app.training.checkpoint.live import owners, values
from trainer_app.training.checkpoint.live.owners import Owner
from trainer_app.training.checkpoint.live.values import Encoder, Limits, NotPlain

_LIMITS = Limits(items=100_000, bytes=math.inf)
# In data sets and data modules, a value past these is taken for the data itself. The bytes are of all values together.
_DATA_ITEMS, _DATA_BYTES = 10_000, 16 * 2**20
SMALL = 64 * 2**10  # bytes that are too few to count


@dataclass(frozen=True)
class Slot:
    """One attribute as it is now. `mark` changes whenever its value does."""

    owner: Owner | None  # None for a root, such as an optimizer
    key: str
    value: Any
    is_plain: bool
    encoded: Any
    size: int  # bytes in tensors and arrays
    mark: str
    tensors: tuple[int, ...] = ()  # where they are in memory

    @property
    def identity(self) -> tuple[int, tuple[int, ...]]:
        return id(self.value), self.tensors

    @property
    def is_iterator(self) -> bool:
        """Whether it moves on with nothing to show for it, as `itertools.cycle` over a second loader does."""
        return isinstance(self.value, Iterator) and not isinstance(self.value, io.IOBase)


Slots = dict[str, Slot]


def find_owners(roots: dict[str, Any]) -> list[Owner]:
    """The owners of attributes. A scheduler is none, since its state dict is all of its attributes."""
    return owners.walk(
        {path: item for path, item in roots.items() if not path.startswith("schedulers.")}
    )


def _slot(owner: Owner, key: str, value: Any, encoder: Encoder) -> Slot:
    try:
        encoded = encoder.encode(value)
    except NotPlain:
        return _opaque(owner, key, value, encoder.is_past_limits)
    return Slot(
        owner,
        key,
        value,
        True,
        encoded,
        encoder.bytes,
        values.digest(encoded),
        tuple(encoder.tensors),
    )


def _opaque(owner: Owner | None, key: str, value: Any, is_large: bool = False) -> Slot:
    content = values.sample(value) if is_large else ""
    return Slot(
        owner, key, value, False, None, 0, f"{id(value)} {values.describe(value)} {content}"
    )


def scan(roots: dict[str, Any], weights: set[int]) -> Slots:
    """Every attribute by its dotted path, less the tensors at the addresses in `weights`."""
    slots = {path: _opaque(None, path, item) for path, item in roots.items()}
    left_for_data = _DATA_BYTES
    for owner in find_owners(roots):
        for key, value in owner.attributes.items():
            if values.is_dense(value) and values.address(value) in weights:
                continue
            limits = Limits(_DATA_ITEMS, max(SMALL, left_for_data)) if owner.is_data else _LIMITS
            slot = slots[f"{owner.path}.{key}"] = _slot(owner, key, value, Encoder(limits, weights))
            if owner.is_data and slot.size > SMALL:
                left_for_data -= slot.size
    return slots
