"""A config as nested dicts and lists, whose interpolations are still text."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer_app.config import resolving, secrets

Key = tuple[Any, ...]  # the names and list indices that lead to a value
ABSENT: Any = object()

# An interpolation that names another key, as opposed to calling a resolver.
REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w\[\]-][\w.\[\]-]*)\s*\}")
# The interpolations that get their values when the experiment is trained.
_LATE = re.compile(r"(?<!\\)\$\{(?:hydra:runtime\.(?:output_dir|cwd)|datamodule:[\w.]*)\}")
_STAND_IN = re.compile(r"/LATE_([0-9a-f]+)_")


class Unresolved(Exception):
    """A value's interpolation fails. The text is OmegaConf's reason."""


def dotted(key: Key) -> str:
    """Returns a key as an override spells it."""
    return ".".join(map(str, key))


def reference_to(key: Key) -> str:
    """Returns the interpolation that reads a key."""
    return "${" + dotted(key) + "}"


def is_interpolation(value: Any) -> bool:
    """Returns whether a value is a text with an interpolation in it."""
    return isinstance(value, str) and "${" in value


def is_within(key: Key, ancestor: Key) -> bool:
    """Returns whether a key is `ancestor` or lies below it."""
    return key[: len(ancestor)] == ancestor


def children(value: Any) -> list[tuple[Any, Any]]:
    """Returns the names or indices in a mapping or a list, with their values."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list):
        return list(enumerate(value))
    return []


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields a value and every value inside it, with their keys. Parents come first."""
    yield key, value
    for name, child in children(value):
        yield from walk(child, (*key, name))


def referred_key(match: re.Match[str], holder: Key) -> Key:
    """Returns the key that a match of `REFERENCE` names, in the value at `holder`."""
    dots, path = match.groups()
    names = [int(name) if name.isdecimal() else name for name in re.findall(r"[\w-]+", path)]
    if dots:
        return (*holder[: -len(dots)], *names)
    return tuple(names)


class Tree:
    """Reads and writes a config by `Key`."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root

    def copy(self) -> "Tree":
        """Returns a tree that shares nothing with this one."""
        return Tree(copy.deepcopy(self.root))

    def get(self, key: Key, default: Any = ABSENT) -> Any:
        """Returns the value at a key as it is written."""
        value: Any = self.root
        for name in key:
            entries = dict(children(value))
            if name not in entries:
                return default
            value = entries[name]
        return value

    def has(self, key: Key) -> bool:
        """Returns whether the key is there, even if its value is null."""
        return self.get(key) is not ABSENT

    def set(self, key: Key, value: Any) -> None:
        """Sets a value, and makes the mappings above it where they are missing."""
        if not isinstance(self.get(key[:-1]), dict | list):
            self.set(key[:-1], {})
        self.get(key[:-1])[key[-1]] = value

    def origin(self, key: Key) -> Key:
        """Follows values that only name another key, and returns the last key of that chain."""
        seen = {key}
        while match := REFERENCE.fullmatch(str(self.get(key))):
            target = referred_key(match, key)
            if target in seen or not self.has(target):
                break
            seen.add(target)
            key = target
        return key

    def resolve(self, key: Key) -> Any:
        """Returns the value at a key with its interpolations resolved, or raises `Unresolved`."""
        value = self.get(key)
        if "${" not in str(value):
            return value
        return self.resolver()(key)

    def resolver(self) -> Callable[[Key], Any]:
        """Returns `resolve` for the tree as it is now, which is faster for many keys."""
        content = secrets.map_strings(self.root, _with_stand_ins)
        config = OmegaConf.create(content, flags={"allow_objects": True})

        def resolve(key: Key) -> Any:
            value: Any = config
            try:
                for name in key:
                    value = value[name]
                if OmegaConf.is_config(value):
                    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            except OmegaConfBaseException as error:
                raise Unresolved(str(error).strip().partition("\n")[0]) from None
            return value

        return resolve


def as_written(resolved: Any) -> Any:
    """Returns what a config must say for `Tree.resolve` to give this value."""

    def restore(text: str) -> str:
        return _STAND_IN.sub(lambda match: bytes.fromhex(match[1]).decode(), text)

    return secrets.map_strings(resolving.escape(resolved), restore)


def _with_stand_ins(text: str) -> str:
    return _LATE.sub(lambda match: f"/LATE_{match[0].encode().hex()}_", text)
