"""Saves and restores the attributes that training changes, such as counters, lists and tensors.

A resume builds every object anew, so only what has changed since the objects were built is saved.
Where that is an object which a checkpoint cannot hold, only its description is saved, and the
resume says that it is missing.

The start hooks, below, are `on_fit_start` and `on_train_start`, which a resume runs again.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from trainer_app.config import secrets
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live import marks, slots, values
from trainer_app.training.checkpoint.live.across_ranks import AcrossRanks
from trainer_app.training.checkpoint.live.owners import Owner
from trainer_app.training.checkpoint.live.slots import SMALL, Identity, Slot, Slots
from trainer_app.training.checkpoint.live.values import NotPlain

_SECONDS_IN_A_MONTH = 30 * 24 * 3600

Entry = dict[str, Any]
"""What a checkpoint holds of one attribute.

Every entry has the path of its `owner`, which is None for a root, and its `key` there. The rest
is one of three sets of keys.

A value that a checkpoint can hold:
    value: The encoded value.
    mark, size: Those of its `Slot`. The mark leaves out the values of spread tensors.
    in_place: The attribute is still the object that it was at first, so it was changed in place.
    same_tensors: The tensors in it are still those that were in it at first.
    of_start: The start hooks set this value, and nothing has changed it since.

Any other object:
    object: Its description.
    remade: A resume makes it again by itself, as it was.

An attribute that did not exist at the time:
    absent: True.
"""

Entries = dict[str, Entry]
"""Entries by the dotted paths of their attributes."""


@dataclass(frozen=True)
class Frozen:
    """A copy of the attributes at one moment.

    Attributes:
        entries: The attributes that were copied.
        marks: The marks of all attributes, copied or not.
        changed: The paths of those that had changed by then.
    """

    entries: Entries
    marks: dict[str, str]
    changed: frozenset[str]

    def unlike(self, now: Slots) -> set[str]:
        """Returns the paths of the copied attributes that have changed or gone since."""
        return {p for p in self.entries if p not in now or now[p].mark != self.marks[p]}


class Attributes:
    """Tracks which attributes change, and saves and restores those.

    Args:
        roots: Returns the objects to start from, by their paths.
        weights: Returns the addresses of the tensors that the checkpoint's state dict holds anyway.
        device: Where restored tensors go that were not on the CPU.

    Attributes:
        touched: The paths of the attributes to save even where they equal their first value.
    """

    def __init__(
        self,
        roots: Callable[[], dict[str, Any]],
        weights: Callable[[], set[int]],
        device: torch.device,
    ) -> None:
        self._roots = roots
        self._weights = weights
        self._device = device
        # Each attribute's mark when its owner was built.
        self._first_marks: dict[str, str] = {}
        # Where its value was in memory then, to tell a change in place from an assignment.
        self._first_identities: dict[str, Identity] = {}
        # The marks of the plain values that the start hooks have set.
        self._start_marks: dict[str, str] = {}
        # The marks of the other objects that a resume makes again by itself.
        self._remade_marks: dict[str, str] = {}
        self.touched: set[str] = set()

    def owners(self) -> list[Owner]:
        """Returns the objects whose attributes are tracked."""
        return slots.find_owners(self._roots())

    def scan(self, roots: dict[str, Any] | None = None) -> Slots:
        """Returns every attribute as it is now, or only those under `roots`."""
        if roots is None:
            roots = self._roots()
        return slots.scan(roots, self._weights())

    # Noticing changes

    def note_first_values(self) -> None:
        """Records the values against which changes are told. Call it before the start hooks."""
        now = self.scan()
        self._first_marks = {path: slot.mark for path, slot in now.items()}
        self._first_identities = {path: slot.identity for path, slot in now.items()}

    def note_start(self) -> None:
        """Records what the start hooks have set. Call it after `on_train_start`."""
        for path, slot in self.scan().items():
            if slot.mark == self._first_marks.get(path):
                continue
            self._first_identities[path] = slot.identity
            self.touched.add(path)
            if slot.is_plain:
                self._start_marks[path] = slot.mark
            else:
                self._remade_marks[path] = slot.mark

    @contextmanager
    def watching_hooks(self) -> Iterator[list[str]]:
        """Records what the hooks inside the block change. A resume may run those hooks again.

        It yields a list, and on exit fills it with the paths of the objects that they have made.
        """
        before = self.scan()
        new_objects: list[str] = []
        yield new_objects
        for path, slot in self.scan().items():
            old_slot = before.get(path)
            if old_slot is not None and slot.mark == old_slot.mark:
                continue
            self.touched.add(path)
            self._start_marks.pop(path, None)
            was_assigned = old_slot is None or slot.value is not old_slot.value
            if was_assigned and not slot.is_plain:
                self._remade_marks[path] = slot.mark
                new_objects.append(path)

    @contextmanager
    def watching_a_build(self) -> Iterator[None]:
        """Records the objects that building a loader makes inside the block, as first values.

        They do not count as changes, because a resume builds them too.
        """
        if not self._first_marks:  # `note_first_values` is still to come, and will see them.
            yield
            return
        before = self.scan()
        yield
        for path, slot in self.scan().items():
            old_slot = before.get(path)
            if old_slot is None or _is_of_a_new_object(slot, old_slot):
                self._first_marks[path] = slot.mark
                self._first_identities[path] = slot.identity
                self.touched.discard(path)
            elif slot.mark != old_slot.mark and not slot.is_plain:
                self._remade_marks[path] = slot.mark

    # Saving

    def agree_on_changes(self, now: Slots, ranks: AcrossRanks) -> None:
        """Has a spread value count as changed on all ranks if any rank's rows have. All call it."""
        spread = {path: slot for path, slot in now.items() if slot.is_spread}
        self.touched |= ranks.union({p for p, slot in spread.items() if self._has_changed(p, slot)})

    def changes(self, now: Slots) -> Entries:
        """Returns the entries of the attributes that have changed. Their tensors are not copies."""
        return {
            path: self._entry(path, slot)
            for path, slot in now.items()
            if self._has_changed(path, slot)
        }

    def freeze(self, now: Slots, is_wanted: Callable[[Slot, bool], bool]) -> Frozen:
        """Copies attributes, so that `as_they_were` can tell later what they were.

        It copies every small one, and a larger one if `is_wanted(slot, has_changed)` is true.
        """
        changed = frozenset(path for path, slot in now.items() if self._has_changed(path, slot))
        entries = {}
        for path, slot in now.items():
            if slot.size <= SMALL or is_wanted(slot, path in changed):
                entries[path] = snapshot.map_tensors(self._entry(path, slot), _copy_to_cpu)
        return Frozen(entries, {path: slot.mark for path, slot in now.items()}, changed)

    def as_they_were(
        self, frozen: Frozen, now: Slots, with_changed: bool, elsewhere: Container[str] = ()
    ) -> Entries:
        """Returns the entries of the frozen values that differ from the present ones.

        With `with_changed`, it adds what `changes` would have returned at that moment, so that the
        entries can be put on newly built objects. Without it, they are for putting on the present
        objects, so it marks the attributes that have been added since as absent. `elsewhere`
        has the paths of the spread values that differ on any rank.
        """
        entries = {}
        for path, entry in frozen.entries.items():
            is_same = path in now and now[path].mark == frozen.marks[path]
            if is_same and now[path].is_spread and path in elsewhere:
                is_same = False
            if with_changed and path in frozen.changed:
                entries[path] = entry
                if is_same and "value" in entry:
                    # The checkpoint may hold the live tensors already, and would hold their copies
                    # a second time.
                    entries[path] = entry | {"value": now[path].encoded}
            elif path in now and not is_same and "value" in entry:
                entries[path] = entry
        if not with_changed:
            entries.update(_added_since(frozen, now))
        return entries

    def _has_changed(self, path: str, slot: Slot) -> bool:
        return path in self.touched or slot.is_iterator or slot.mark != self._first_marks.get(path)

    def _entry(self, path: str, slot: Slot) -> Entry:
        entry: Entry = {"owner": None, "key": slot.key}
        if slot.owner is not None:
            entry["owner"] = slot.owner.path
        if not slot.is_plain:
            # A range stands for a module's hooks, which are as they were if they are as many.
            is_remade = self._remade_marks.get(path) == slot.mark or isinstance(slot.value, range)
            entry["object"] = marks.describe(slot.value)
            entry["remade"] = is_remade and not slot.is_iterator
            return entry
        first = self._first_identities.get(path, Identity(None, ()))
        entry["value"] = slot.encoded
        entry["mark"] = slot.mark
        if slot.is_spread:
            entry["mark"] = marks.of_plain_value(slot.encoded, with_own_rows=False)
        entry["size"] = slot.size
        entry["in_place"] = first.object_id == id(slot.value)
        entry["same_tensors"] = bool(slot.tensors) and first.tensors == slot.tensors
        entry["of_start"] = self._start_marks.get(path) == slot.mark
        return entry

    # Restoring

    def put(self, entries: Entries, roots: dict[str, Any] | None = None) -> None:
        """Gives the attributes the values in the entries, as far as their owners exist."""
        if roots is None:
            roots = self._roots()
        objects = {owner.path: owner.item for owner in slots.find_owners(roots)}
        for entry in entries.values():
            if entry["owner"] not in objects:
                continue
            owner = objects[entry["owner"]]
            if "value" in entry:
                with suppress(NotPlain):  # It is a random generator of another kind of device.
                    _assign(owner, entry, values.decode(entry["value"], self._device))
            elif "absent" in entry and isinstance(owner, dict):
                owner.pop(entry["key"], None)
            elif "absent" in entry:
                getattr(owner, "__dict__", {}).pop(entry["key"], None)

    def restore(self, entries: Entries, same_setting: bool) -> list[str]:
        """Puts a checkpoint's attributes back, and returns a note on each that could not be.

        Call it after the start hooks. Of what they have just set, strings and times stay, since
        those may belong to this start. Unless `same_setting`, a value without tensors, or with
        tensors of another size, stays whole, since it may follow from the run's length or ranks.
        """
        now = self.scan()
        existing_owners = {owner.path for owner in self.owners()}
        missing, notes = _missing_objects(entries, now)
        incomplete_owners = {entries[path]["owner"] for path in missing}
        to_put = {}
        for path, entry in entries.items():
            if "value" not in entry:
                continue
            owner_path = entry["owner"]
            if owner_path not in existing_owners:
                if not any(path.startswith(f"{parent}.") for parent in missing):
                    missing.append(owner_path)
                    notes.append(f"{owner_path} does not exist yet")
            elif owner_path in incomplete_owners and isinstance(entry["value"], bool):
                notes.append(
                    f"{path} is left as it is, since it may say that a missing object has been made"
                )
            elif entry["of_start"] and path in now and now[path].is_plain:
                value = _merge_with_start(entry, now[path])
                mark = marks.of_plain_value(value)
                if same_setting or _has_tensors_of_same_size(entry, now[path]):
                    to_put[path] = entry | {"value": value}
                    self._start_marks[path] = mark
                elif mark != now[path].mark:
                    notes.append(f"{path} is as the start hooks have now set it")
            else:
                to_put[path] = entry
        self.put(secrets.reveal(to_put))
        self.touched.update(to_put)
        return notes


def _is_of_a_new_object(slot: Slot, old_slot: Slot) -> bool:
    """Returns whether another object now owns the attribute or, for a root, is that root."""
    if slot.owner is None:
        return slot.mark != old_slot.mark
    return old_slot.owner is None or slot.owner.item is not old_slot.owner.item


def _copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def _added_since(frozen: Frozen, now: Slots) -> Entries:
    """Returns an `absent` entry for each plain attribute that an owner has gained since then."""
    existing_then = {entry["owner"] for entry in frozen.entries.values()} | frozen.marks.keys()
    entries = {}
    for path, slot in now.items():
        if path in frozen.marks or not slot.is_plain:
            continue
        if slot.owner is not None and slot.owner.path in existing_then:
            entries[path] = {"owner": slot.owner.path, "key": slot.key, "absent": True}
    return entries


def _missing_objects(entries: Entries, now: Slots) -> tuple[list[str], list[str]]:
    """Returns the paths of the objects that the run had and now lacks, and notes for the user.

    There is a note on each of those, and on each object that exists but is not as it was.
    """
    missing = []
    notes = []
    for path, entry in entries.items():
        if "object" not in entry:
            continue
        if path not in now or marks.describe(now[path].value) != entry["object"]:
            missing.append(path)
            notes.append(f"{path} was {entry['object']}")
        elif not entry["remade"]:
            notes.append(f"{path} had changed, and is {entry['object']}")
    return missing, notes


def _merge_with_start(entry: Entry, slot: Slot) -> Any:
    """Returns a saved value of the start hooks, with the strings and times that they have now set.

    Such a part may belong to one start, as a host name or a deadline does.
    """
    return values.replace_leaves(entry["value"], slot.encoded, _is_string_or_time)


def _has_tensors_of_same_size(entry: Entry, slot: Slot) -> bool:
    return entry["size"] > 0 and entry["size"] == slot.size


def _is_string_or_time(leaf: Any) -> bool:
    return isinstance(leaf, str) or _may_be_a_time(leaf)


def _may_be_a_time(number: Any) -> bool:
    """Returns whether a number may be a time or a deadline, which a new process cannot use."""
    if isinstance(number, bool) or not isinstance(number, int | float):
        return False
    if abs(number) > 1e9:  # as from time.time()
        return True
    # A reading of time.monotonic() has many decimals, and is near this machine's uptime.
    has_many_decimals = isinstance(number, float) and number != round(number, 3)
    uptime = time.monotonic()
    return has_many_decimals and uptime / 2 < number < uptime + _SECONDS_IN_A_MONTH


def _assign(owner: Any, entry: Entry, value: Any) -> None:
    """Sets the entry's attribute on `owner` to the decoded value.

    Where the run had changed the attribute in place, so does this, since others may hold it too.
    """
    key = entry["key"]
    current = getattr(owner, key, None)
    if isinstance(current, torch.Tensor) and isinstance(value, torch.Tensor):
        value = value.to(current.device)
    elif isinstance(current, defaultdict) and isinstance(value, defaultdict):
        value.default_factory = current.default_factory
    if entry["same_tensors"]:
        value = values.fill_tensors(current, value)
    if value is current:
        return
    if isinstance(current, torch.nn.Parameter):
        if not values.fill(current, value):
            current.data = value
        return
    if entry["in_place"] and values.fill(current, value):
        return
    if isinstance(owner, torch.nn.Module | dict):
        setattr(owner, key, value)
    else:
        object.__setattr__(owner, key, value)  # A frozen dataclass would refuse setattr.
