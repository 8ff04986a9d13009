"""The attributes that training changes: counters, flags, lists, tensors and random generators.

A resume builds every object anew, so only what has changed since then is saved. Where that is an object which a
checkpoint cannot hold, only its description is, and the resume says that it is missing.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from trainer_app.config import secrets
from trainer_app.training import snapshot
from trainer_app.training.live import owners, values
from trainer_app.training.live.owners import Owner
from trainer_app.training.live.values import Encoder, Limits, NotPlain

_LIMITS = Limits(items=100_000, bytes=math.inf)
_DATA_LIMITS = Limits(items=10_000, bytes=16 * 2**20)  # beyond these, it is taken for the data itself
_SMALL = 16 * 2**20  # bytes up to which a value is copied on the chance that it will change
_MONTH = 30 * 24 * 3600

# What is saved of one attribute: its `owner`'s path, its `key`, and one of a `value`, the description of an
# `object`, or that it was `absent`.
Entry = dict[str, Any]
Entries = dict[str, Entry]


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


Slots = dict[str, Slot]


@dataclass(frozen=True)
class Frozen:
    """A copy of the attributes at one moment. `changed` names those that had changed by then."""

    entries: Entries
    marks: dict[str, str]
    changed: frozenset[str]


def _walk(roots: dict[str, Any]) -> list[Owner]:
    """The owners of attributes. A scheduler is none, since its state dict is all of its attributes."""
    return owners.walk({path: item for path, item in roots.items() if not path.startswith("schedulers.")})


def _is_clock(number: Any) -> bool:
    """Whether a number may be a time or a deadline, which means nothing to another process."""
    if isinstance(number, bool) or not isinstance(number, int | float):
        return False
    uptime = time.monotonic()
    is_uptime = isinstance(number, float) and number != round(number, 3) and uptime / 2 < number < uptime + _MONTH
    return is_uptime or abs(number) > 1e9


def _assign(item: Any, key: str, value: Any, in_place: bool) -> None:
    present = getattr(item, key, None)
    is_parameter = isinstance(present, torch.nn.Parameter)
    if (in_place or is_parameter) and values.fill(present, value):
        return
    if isinstance(present, torch.nn.Parameter):
        present.data = value
    elif isinstance(item, torch.nn.Module | dict):
        setattr(item, key, value)
    else:
        vars(item)[key] = value  # a frozen dataclass would refuse setattr


class Attributes:
    """Tracks which attributes change. `roots` gives the objects to start from, and `weights` the addresses of the
    tensors that the checkpoint's state dict holds anyway."""

    def __init__(self, roots: Callable[[], dict[str, Any]], weights: Callable[[], set[int]], device: torch.device):
        self._roots, self._weights, self._device = roots, weights, device
        self._first: dict[str, str] = {}  # each one's mark when it was built
        self._identities: dict[str, int] = {}  # and its id then, to tell a change in place from an assignment
        self._at_start: dict[str, str] = {}  # the marks that on_fit_start and on_train_start left, where they set one
        self._remade: dict[str, str] = {}  # the marks of the objects that a resume makes again by itself
        self.touched: set[str] = set()  # to be saved even where they equal their first value

    def owners(self) -> list[Owner]:
        return _walk(self._roots())

    def scan(self, roots: dict[str, Any] | None = None) -> Slots:
        """Every attribute by its dotted path."""
        if roots is None:
            roots = self._roots()
        weights = self._weights()
        slots = {path: self._slot(None, path, item, weights) for path, item in roots.items()}
        for owner in _walk(roots):
            for key, value in owner.attributes.items():
                if not (values.is_dense(value) and values.address(value) in weights):
                    slots[f"{owner.path}.{key}"] = self._slot(owner, key, value, weights)
        return slots

    def _slot(self, owner: Owner | None, key: str, value: Any, weights: set[int]) -> Slot:
        encoder = Encoder(_DATA_LIMITS if owner and owner.is_data else _LIMITS, weights)
        try:
            if owner is None:
                raise NotPlain
            encoded = encoder.encode(value)
        except NotPlain:
            return Slot(owner, key, value, False, None, 0, f"{id(value)} {values.describe(value)}")
        return Slot(owner, key, value, True, encoded, encoder.bytes, values.digest(encoded))

    # Noticing changes

    def note_first_values(self) -> None:
        """Call it before the start hooks."""
        slots = self.scan()
        self._first = {name: slot.mark for name, slot in slots.items()}
        self._identities = {name: id(slot.value) for name, slot in slots.items()}

    def note_start(self) -> None:
        """Call it after `on_train_start`."""
        for name, slot in self.scan().items():
            if slot.mark != self._first.get(name):
                self._identities[name] = id(slot.value)
                self.touched.add(name)
                (self._at_start if slot.is_plain else self._remade)[name] = slot.mark

    @contextmanager
    def watching_hooks(self) -> Iterator[list[str]]:
        """Around hooks that a resume may run again. Fills the list with the paths of the objects that they make."""
        before = {name: slot.mark for name, slot in self.scan().items()}
        made: list[str] = []
        yield made
        for name, slot in self.scan().items():
            if slot.mark != before.get(name):
                self.touched.add(name)
                self._at_start.pop(name, None)
                if not slot.is_plain:
                    self._remade[name] = slot.mark
                    made.append(name)

    @contextmanager
    def watching_a_build(self) -> Iterator[None]:
        """Around the building of a loader. The objects that this makes have not changed: a resume builds them too."""
        if not self._first:
            yield
            return
        before = self.scan()
        yield
        for name, slot in self.scan().items():
            old = before.get(name)
            same_owner = old and old.owner and slot.owner and old.owner.item is slot.owner.item
            if not same_owner and (slot.owner or not old or old.mark != slot.mark):
                self._first[name], self._identities[name] = slot.mark, id(slot.value)
                self.touched.discard(name)
            elif old and old.mark != slot.mark and not slot.is_plain:
                self._remade[name] = slot.mark

    # Saving

    def _has_changed(self, name: str, slot: Slot) -> bool:
        return name in self.touched or slot.mark != self._first.get(name)

    def _entry(self, name: str, slot: Slot) -> Entry:
        entry: Entry = {"owner": slot.owner and slot.owner.path, "key": slot.key}
        if not slot.is_plain:
            return entry | {"object": values.describe(slot.value), "remade": self._remade.get(name) == slot.mark}
        return entry | {
            "value": slot.encoded,
            "mark": slot.mark,
            "in_place": self._identities.get(name) == id(slot.value),
            "of_start": self._at_start.get(name) == slot.mark and not slot.size,
        }

    def changes(self, now: Slots) -> Entries:
        """What has changed, with tensors that are not copies."""
        return {name: self._entry(name, slot) for name, slot in now.items() if self._has_changed(name, slot)}

    def freeze(self, slots: Slots, large: bool) -> Frozen:
        """Copies the attributes, to tell later what they were. Large ones only if asked, and if they have changed."""
        changed = frozenset(name for name, slot in slots.items() if self._has_changed(name, slot))
        entries = {}
        for name, slot in slots.items():
            if slot.size <= _SMALL or (large and name in changed):
                entries[name] = snapshot.rebuilt(self._entry(name, slot), lambda tensor: tensor.to("cpu", copy=True))
        return Frozen(entries, {name: slot.mark for name, slot in slots.items()}, changed)

    def as_they_were(self, frozen: Frozen, now: Slots, with_changed: bool) -> Entries:
        """The frozen values that differ from the present ones, and with `with_changed` those that `changes` gave."""
        entries = {}
        for name, entry in frozen.entries.items():
            is_same = name in now and now[name].mark == frozen.marks[name]
            if with_changed and name in frozen.changed:
                # The live tensors, since the checkpoint may hold them already and would hold a copy a second time.
                entries[name] = entry | {"value": now[name].encoded} if is_same and "value" in entry else entry
            elif not is_same and name in now and "value" in entry:
                entries[name] = entry
        if not with_changed:
            added = {name: slot for name, slot in now.items() if name not in frozen.marks and slot.is_plain}
            existing = {entry["owner"] for entry in frozen.entries.values()} | frozen.marks.keys()
            for name, slot in added.items():
                if slot.owner and slot.owner.path in existing:
                    entries[name] = {"owner": slot.owner.path, "key": slot.key, "absent": True}
        return entries

    # Restoring

    def put(self, entries: Entries, roots: dict[str, Any] | None = None) -> None:
        """Gives the attributes the values of the entries, as far as their owners exist."""
        items = {owner.path: owner.item for owner in _walk(self._roots() if roots is None else roots)}
        for entry in entries.values():
            if entry["owner"] not in items:
                continue
            item = items[entry["owner"]]
            if "value" in entry:
                _assign(item, entry["key"], values.decode(entry["value"], self._device), entry["in_place"])
            elif "absent" in entry:
                vars(item).pop(entry["key"], None)

    def restore(self, entries: Entries, same_setting: bool) -> list[str]:
        """Puts the saved attributes back, and returns a note on each that could not be.

        What `on_train_start` has just set stays if it may belong to this start: a text, a time, or, unless
        `same_setting`, any number, since that may follow from the run's length or the number of ranks.
        """
        now, notes, lacking = self.scan(), [], set()
        for name, entry in entries.items():
            if "object" not in entry:
                continue
            if name not in now or values.describe(now[name].value) != entry["object"]:
                lacking.add(entry["owner"])
                notes.append(f"{name} was {entry['object']}")
            elif not entry["remade"]:
                notes.append(f"{name} had been replaced")
        wanted = {}
        for name, entry in entries.items():
            if "value" not in entry:
                continue
            if entry["owner"] in lacking and isinstance(entry["value"], bool):
                notes.append(f"{name} is left as it is, since it may say that a missing object has been made")
                continue
            entry = entry | {"value": secrets.reveal(entry["value"])}
            if entry["of_start"] and name in now:
                if any(isinstance(each, str) or _is_clock(each) for each in values.scalars(entry["value"])):
                    continue
                if not same_setting:
                    if now[name].mark != entry["mark"]:
                        notes.append(f"{name} is as the start hooks have now set it")
                    continue
                self._at_start[name] = entry["mark"]
            wanted[name] = entry
        self.put(wanted)
        self.touched.update(wanted)
        return notes
