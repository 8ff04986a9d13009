"""The attributes that training changes: counters, flags, lists, tensors and random generators.

A resume builds every object anew, so only what has changed since then is saved. Where that is an object which a
checkpoint cannot hold, only its description is, and the resume says that it is missing.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from trainer_app.config import secrets
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live import slots, values
from trainer_app.training.checkpoint.live.owners import Owner
from trainer_app.training.checkpoint.live.slots import SMALL, Slot, Slots
from trainer_app.training.checkpoint.live.values import NotPlain

_MONTH = 30 * 24 * 3600

# What is saved of one attribute: its `owner`'s path, its `key`, and one of a `value`, the description of an
# `object`, or that it was `absent`.
Entry = dict[str, Any]
Entries = dict[str, Entry]


@dataclass(frozen=True)
class Frozen:
    """A copy of the attributes at one moment. `changed` names those that had changed by then."""

    entries: Entries
    marks: dict[str, str]
    changed: frozenset[str]


def _belongs_to_its_start(leaf: Any) -> bool:
    return isinstance(leaf, str) or _is_clock(leaf)


def _is_clock(number: Any) -> bool:
    """Whether a number may be a time or a deadline, which means nothing to another process."""
    if isinstance(number, bool) or not isinstance(number, int | float):
        return False
    uptime = time.monotonic()
    is_uptime = (
        isinstance(number, float)
        and number != round(number, 3)
        and uptime / 2 < number < uptime + _MONTH
    )
    return is_uptime or abs(number) > 1e9


def _assign(item: Any, key: str, value: Any, entry: Entry) -> None:
    """Sets an attribute. Where the run had changed it in place, so does this, since others may hold it too."""
    present = getattr(item, key, None)
    if isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor):
        value = value.to(present.device)
    elif isinstance(present, defaultdict) and isinstance(value, defaultdict):
        value.default_factory = present.default_factory
    if entry["same_tensors"]:
        value = values.fill_tensors(present, value)
    if value is present:
        return
    is_parameter = isinstance(present, torch.nn.Parameter)
    if (entry["in_place"] or is_parameter) and values.fill(present, value):
        return
    if isinstance(present, torch.nn.Parameter):
        present.data = value
    elif isinstance(item, torch.nn.Module | dict):
        setattr(item, key, value)
    else:
        object.__setattr__(item, key, value)  # a frozen dataclass would refuse setattr


class Attributes:
    """Tracks which attributes change. `roots` gives the objects to start from, and `weights` the addresses of the
    tensors that the checkpoint's state dict holds anyway."""

    def __init__(
        self,
        roots: Callable[[], dict[str, Any]],
        weights: Callable[[], set[int]],
        device: torch.device,
    ):
        self._roots, self._weights, self._device = roots, weights, device
        self._first: dict[str, str] = {}  # each one's mark when it was built
        # Its id and its tensors' addresses then, to tell a change in place from an assignment.
        self._identities: dict[str, tuple[int, tuple[int, ...]]] = {}
        self._at_start: dict[
            str, str
        ] = {}  # the marks that on_fit_start and on_train_start left, where they set one
        self._remade: dict[
            str, str
        ] = {}  # the marks of the objects that a resume makes again by itself
        self.touched: set[str] = set()  # to be saved even where they equal their first value

    def owners(self) -> list[Owner]:
        return slots.find_owners(self._roots())

    def scan(self, roots: dict[str, Any] | None = None) -> Slots:
        """Every attribute by its dotted path."""
        if roots is None:
            roots = self._roots()
        return slots.scan(roots, self._weights())

    # Noticing changes

    def note_first_values(self) -> None:
        """Call it before the start hooks."""
        now = self.scan()
        self._first = {name: slot.mark for name, slot in now.items()}
        self._identities = {name: slot.identity for name, slot in now.items()}

    def note_start(self) -> None:
        """Call it after `on_train_start`."""
        for name, slot in self.scan().items():
            if slot.mark != self._first.get(name):
                self._identities[name] = slot.identity
                self.touched.add(name)
                (self._at_start if slot.is_plain else self._remade)[name] = slot.mark

    @contextmanager
    def watching_hooks(self) -> Iterator[list[str]]:
        """Around hooks that a resume may run again. Fills the list with the paths of the objects that they make."""
        before = self.scan()
        made: list[str] = []
        yield made
        for name, slot in self.scan().items():
            old = before.get(name)
            if old is None or slot.mark != old.mark:
                self.touched.add(name)
                self._at_start.pop(name, None)
                if not slot.is_plain and (old is None or slot.value is not old.value):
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
                self._first[name], self._identities[name] = slot.mark, slot.identity
                self.touched.discard(name)
            elif old and old.mark != slot.mark and not slot.is_plain:
                self._remade[name] = slot.mark

    # Saving

    def _has_changed(self, name: str, slot: Slot) -> bool:
        return name in self.touched or slot.is_iterator or slot.mark != self._first.get(name)

    def _entry(self, name: str, slot: Slot) -> Entry:
        entry: Entry = {"owner": slot.owner and slot.owner.path, "key": slot.key}
        if not slot.is_plain:
            is_remade = self._remade.get(name) == slot.mark or isinstance(slot.value, range)
            return entry | {
                "object": values.describe(slot.value),
                "remade": is_remade and not slot.is_iterator,
            }
        first_id, first_tensors = self._identities.get(name, (None, ()))
        return entry | {
            "value": slot.encoded,
            "mark": slot.mark,
            "size": slot.size,
            "in_place": first_id == id(slot.value),
            "same_tensors": bool(slot.tensors) and first_tensors == slot.tensors,
            "of_start": self._at_start.get(name) == slot.mark,
        }

    def changes(self, now: Slots) -> Entries:
        """What has changed, with tensors that are not copies."""
        return {
            name: self._entry(name, slot)
            for name, slot in now.items()
            if self._has_changed(name, slot)
        }

    def freeze(self, now: Slots, is_wanted: Callable[[Slot, bool], bool]) -> Frozen:
        """Copies attributes, to tell later what they were: the small ones, and the others for which `is_wanted` holds.

        That also gets whether the attribute has changed.
        """
        changed = frozenset(name for name, slot in now.items() if self._has_changed(name, slot))
        entries = {}
        for name, slot in now.items():
            if slot.size <= SMALL or is_wanted(slot, name in changed):
                entries[name] = snapshot.rebuilt(
                    self._entry(name, slot), lambda tensor: tensor.to("cpu", copy=True)
                )
        return Frozen(entries, {name: slot.mark for name, slot in now.items()}, changed)

    def as_they_were(self, frozen: Frozen, now: Slots, with_changed: bool) -> Entries:
        """The frozen values that differ from the present ones, and with `with_changed` those that `changes` gave."""
        entries = {}
        for name, entry in frozen.entries.items():
            is_same = name in now and now[name].mark == frozen.marks[name]
            if with_changed and name in frozen.changed:
                # The live tensors, since the checkpoint may hold them already and would hold a copy a second time.
                entries[name] = (
                    entry | {"value": now[name].encoded} if is_same and "value" in entry else entry
                )
            elif not is_same and name in now and "value" in entry:
                entries[name] = entry
        if not with_changed:
            added = {
                name: slot
                for name, slot in now.items()
                if name not in frozen.marks and slot.is_plain
            }
            existing = {entry["owner"] for entry in frozen.entries.values()} | frozen.marks.keys()
            for name, slot in added.items():
                if slot.owner and slot.owner.path in existing:
                    entries[name] = {"owner": slot.owner.path, "key": slot.key, "absent": True}
        return entries

    # Restoring

    def put(self, entries: Entries, roots: dict[str, Any] | None = None) -> None:
        """Gives the attributes the values of the entries, as far as their owners exist."""
        items = {
            owner.path: owner.item
            for owner in slots.find_owners(self._roots() if roots is None else roots)
        }
        for entry in entries.values():
            if entry["owner"] not in items:
                continue
            item = items[entry["owner"]]
            if "value" in entry:
                with suppress(NotPlain):  # a random generator of another kind of device
                    _assign(item, entry["key"], values.decode(entry["value"], self._device), entry)
            elif "absent" in entry:
                getattr(item, "__dict__", {}).pop(entry["key"], None)

    def restore(self, entries: Entries, same_setting: bool) -> list[str]:
        """Puts the saved attributes back, and returns a note on each that could not be.

        What `on_train_start` has just set stays if it may belong to this start: a text or a time. Unless
        `same_setting`, so does a number, or a table of another size, since it may follow from the length or the ranks.
        """
        now = self.scan()
        present = {owner.path for owner in self.owners()}
        missing, notes = _missing_objects(entries, now)
        lacking = {entries[name]["owner"] for name in missing}
        wanted = {}
        for name, entry in entries.items():
            if "value" not in entry:
                continue
            if entry["owner"] not in present:
                if not name.startswith(tuple(f"{each}." for each in missing)):
                    missing.append(entry["owner"])
                    notes.append(f"{entry['owner']} does not exist yet")
            elif entry["owner"] in lacking and isinstance(entry["value"], bool):
                notes.append(
                    f"{name} is left as it is, since it may say that a missing object has been made"
                )
            elif not entry["of_start"] or name not in now or not now[name].is_plain:
                wanted[name] = entry
            elif same_setting or 0 < entry["size"] == now[name].size:
                value = values.prefer(entry["value"], now[name].encoded, _belongs_to_its_start)
                wanted[name] = entry | {"value": value}
                self._at_start[name] = values.digest(value)
            elif (
                values.digest(
                    values.prefer(entry["value"], now[name].encoded, _belongs_to_its_start)
                )
                != now[name].mark
            ):
                notes.append(f"{name} is as the start hooks have now set it")
        self.put(secrets.reveal(wanted))
        self.touched.update(wanted)
        return notes


def _missing_objects(entries: Entries, now: Slots) -> tuple[list[str], list[str]]:
    """The paths of the objects that the run had and now lacks, and a note on each that is not as it was."""
    missing, notes = [], []
    for name, entry in entries.items():
        if "object" not in entry:
            continue
        if name not in now or values.describe(now[name].value) != entry["object"]:
            missing.append(name)
            notes.append(f"{name} was {entry['object']}")
        elif not entry["remade"]:
            notes.append(f"{name} had changed, and is {entry['object']}")
    return missing, notes
