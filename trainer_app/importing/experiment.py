"""The experiment while it is put together: our keys, and where their values came from."""

import copy
from typing import Any

from trainer_app.errors import Refused
from trainer_app.importing.notes import Notes
from trainer_app.importing.tree import (
    Key,
    Tree,
    Unresolved,
    children,
    dotted,
    is_interpolation,
    is_within,
)


class Experiment:
    """Takes values from the source's tree into ours.

    Attributes:
        moves: Our key for each source key that was copied, interpolations and all.
        loggers: The options of the group `logger` to choose.
        layout_keys: The source's keys for devices, nodes and accumulation.
    """

    def __init__(self, source: Tree, notes: Notes) -> None:
        self.source = source
        self.notes = notes
        self.tree = Tree({})
        self.moves: dict[Key, Key] = {}
        self.loggers: list[str] = []
        self.layout_keys: list[Key] = []
        self._accounted_for: list[Key] = []

    def value(self, key: Key) -> Any:
        """Returns the source's resolved value, which the import cannot do without."""
        try:
            return self.source.resolve(key)
        except Unresolved as error:
            raise Refused(
                f"{dotted(key)} cannot be resolved: {error}.\n"
                f"Add a plain value to this command: {dotted(key)}=VALUE."
            ) from None

    def copy(self, source_key: Key, key: Key) -> None:
        """Copies a value as it is written."""
        self.tree.set(key, copy.deepcopy(self.source.get(source_key)))
        self.moves[source_key] = key
        self.account_for(source_key)

    def set(self, key: Key, value: Any, instead_of: Key | None = None) -> None:
        """Sets a plain value."""
        self.tree.set(key, value)
        if instead_of:
            self.account_for(instead_of)

    def leave_out(self, source_key: Key, reason: str, label: str | None = None) -> None:
        """Reports a key as left out, by its label if it has one."""
        self.notes.leave_out(label or dotted(source_key), reason)
        self.account_for(source_key)

    def account_for(self, source_key: Key) -> None:
        """Marks a key as dealt with, so that `unaccounted` does not list it."""
        self._accounted_for.append(source_key)

    def unaccounted(self, key: Key = ()) -> list[Key]:
        """Returns the source's keys that have a value, and that nothing has dealt with."""
        value = self.source.get(key)
        if self.source.origin(key) in self._accounted_for or key in self._accounted_for:
            return []
        if value in (None, {}, []):
            return []
        if isinstance(value, list) and all(map(is_interpolation, value)):
            return [each for n in range(len(value)) for each in self.unaccounted((*key, n))]
        if key and not any(is_within(each, key) for each in self._accounted_for):
            return [key]
        return [each for name, _ in children(value) for each in self.unaccounted((*key, name))]
