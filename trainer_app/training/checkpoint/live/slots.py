"""Reads every attribute of a run's objects, with a mark that changes whenever its value does."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer_app.training.checkpoint.live import marks, owners, values
from trainer_app.training.checkpoint.live.owners import Owner
from trainer_app.training.checkpoint.live.values import Encoder, Limits, NotPlain

SMALL = 64 * 2**10  # A value of up to so many bytes is too small for its size to matter.
_LIMITS = Limits(items=100_000, bytes=math.inf)
# In data sets and data modules, a value past these limits is taken for the data itself, and is not
# saved. The items are those of one value, and the bytes those of all values together.
_MAX_DATA_ITEMS = 10_000
_MAX_DATA_BYTES = 16 * 2**20


class Identity(NamedTuple):
    """Where a value is in memory: its `id`, and the `data_ptr` of each tensor in it."""

    object_id: int | None
    tensors: tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """One attribute as it is now.

    Attributes:
        owner: The object that has the attribute. It is None for a root, such as an optimizer.
        key: The attribute's name.
        mark: A string that changes whenever the value does.
        is_plain: Whether a checkpoint can hold the value. If not, the fields below are empty.
        encoded: The value as a checkpoint holds it. Its tensors are the live ones, not copies.
        size: The bytes in the value's tensors and arrays.
        tensors: The `data_ptr` of each of the value's tensors.
        is_spread: Whether any of those is spread, so that the mark covers only this rank's rows.
    """

    owner: Owner | None
    key: str
    value: Any
    mark: str
    is_plain: bool = False
    encoded: Any = None
    size: int = 0
    tensors: tuple[int, ...] = ()
    is_spread: bool = False

    @property
    def identity(self) -> Identity:
        """Where the value is in memory. A change in place leaves this as it was."""
        return Identity(id(self.value), self.tensors)

    @property
    def is_iterator(self) -> bool:
        """Whether the value may move on without a change in its mark.

        An example is `itertools.cycle` over a second loader. A file does not count.
        """
        return isinstance(self.value, Iterator) and not isinstance(self.value, io.IOBase)


Slots = dict[str, Slot]
"""Attributes by their dotted paths, such as "model.encoder.temperature"."""


def find_owners(roots: dict[str, Any]) -> list[Owner]:
    """Returns the objects whose attributes are tracked, starting from the roots.

    Schedulers are left out, since a scheduler's state dict already holds all of its attributes.
    """
    tracked = {path: root for path, root in roots.items() if not path.startswith("schedulers.")}
    return owners.walk(tracked)


def scan(roots: dict[str, Any], weights: set[int]) -> Slots:
    """Returns the roots and all attributes under them, but no tensor at an address in `weights`."""
    slots = {path: Slot(None, path, root, marks.of_object(root)) for path, root in roots.items()}
    bytes_left_for_data = _MAX_DATA_BYTES
    for owner in find_owners(roots):
        for key, value in owner.attributes.items():
            if values.is_dense(value) and values.address(value) in weights:
                continue
            limits = _LIMITS
            if owner.is_data:
                limits = Limits(_MAX_DATA_ITEMS, max(SMALL, bytes_left_for_data))
            slot = _read(owner, key, value, Encoder(limits, weights))
            slots[f"{owner.path}.{key}"] = slot
            if owner.is_data and slot.size > SMALL:
                bytes_left_for_data -= slot.size
    return slots


def _read(owner: Owner, key: str, value: Any, encoder: Encoder) -> Slot:
    """Returns the slot of one attribute. The encoder must be a new one."""
    try:
        encoded = encoder.encode(value)
    except NotPlain:
        return Slot(owner, key, value, marks.of_object(value, is_large=encoder.is_past_limits))
    return Slot(
        owner,
        key,
        value,
        mark=marks.of_plain_value(encoded),
        is_plain=True,
        encoded=encoded,
        size=encoder.bytes,
        tensors=tuple(encoder.tensors),
        is_spread=encoder.is_spread,
    )
