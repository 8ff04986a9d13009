"""Replaces an attribute for a while.

`unittest.mock.patch.object` does the same, but it imports asyncio, which would slow the
commands that answer without torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an existing attribute of a class or an object, and puts the original back on exit."""
    if not hasattr(owner, name):
        raise AttributeError(f"{owner!r} has no {name} to replace")
    was_its_own = name in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_its_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
