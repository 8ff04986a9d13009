"""Looks after the attributes that a resume sets in an iterable, and in its parts with a state."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from trainer_app.data.generators import reachable
from trainer_app.data.stateful.fingerprint import fingerprint

_ABSENT = object()


class Leftovers:
    """The attributes that a resume has set, and that reading has not touched since.

    Many iterables keep the place that was loaded, and would begin every later epoch there too.
    Make it before the state is loaded, call `note` afterwards, and `remove` when the epoch ends.
    """

    def __init__(self, holder: Any) -> None:
        self._before = [(attributes, dict(attributes)) for attributes in _attributes(holder)]
        self._loaded: list[tuple[dict[str, Any], str, Any, Any, int | None]] = []

    def note(self) -> None:
        """Notes the attributes that have been assigned to."""
        for attributes, before in self._before:
            for name, value in attributes.items():
                first_value = before.get(name, _ABSENT)
                if value is not first_value:
                    self._loaded.append((attributes, name, first_value, value, _content(value)))

    def remove(self) -> None:
        """Gives those that are still as they were noted their first values."""
        for attributes, name, first_value, value, content in self._loaded:
            if attributes.get(name, _ABSENT) is not value or _content(value) != content:
                continue
            if first_value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = first_value


def open_iterators(holder: Any) -> list[tuple[dict[str, Any], str, Any]]:
    """Returns each attribute that is an iterator: its object's `__dict__`, its name, and itself."""
    return [
        (attributes, name, value)
        for attributes in _attributes(holder)
        for name, value in attributes.items()
        if isinstance(value, Iterator)
    ]


def _attributes(holder: Any) -> list[dict[str, Any]]:
    return [
        vars(item)
        for item in reachable([holder], skipped=(torch.nn.Module,))
        if hasattr(type(item), "load_state_dict") and hasattr(item, "__dict__")
    ]


def _content(value: Any) -> int | None:
    with suppress(Exception):  # It cannot be pickled.
        return fingerprint(value)
    return None
