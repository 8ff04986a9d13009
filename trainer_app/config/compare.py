"""Finds the keys in which two configs differ."""

import json
import re
from collections.abc import Callable
from typing import Any

from trainer_app.config import late, secrets

ABSENT = "<not set>"
_PER_NODE_KEY = re.compile(
    r"run_dir|config_from|ckpt_path|init_from|launcher\.(node_rank|interface|master_\w+|env\.\w+_IFNAME)"
)
_PATH_OF_SOURCE = re.compile(r"data\.path\..+\.path")  # in a mixture
PATH_KEY = re.compile(r"(path|dir|root|file|folder)$")


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested dicts by dotted key. An empty dict counts as a value."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def lookup(node: Any, key: str) -> Any:
    """Returns the value at a dotted key, or None. The empty key gives the whole config."""
    for name in filter(None, key.split(".")):
        if not isinstance(node, dict):
            return None
        node = node.get(name)
    return node


def show(value: Any) -> str:
    """Returns a value much as a user types it."""
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, default=str)


def moved(value: Any, old_path: Any, new_path: Any) -> Any:
    """Returns what a value that was built from data.path becomes when data.path changes."""
    if value == old_path:
        return new_path
    are_strings = isinstance(value, str) and isinstance(old_path, str) and isinstance(new_path, str)
    if are_strings and value.startswith(old_path):
        return new_path + value.removeprefix(old_path)
    return value


def differences(
    old: dict[str, Any], new: dict[str, Any], matters: Callable[[str], object]
) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that matters and differs.

    A value that has only followed a change of data.path does not count as different.
    """
    old_values = flatten(old)
    new_values = flatten(new)
    moves = [(old_values.get("data.path"), new_values.get("data.path"))]
    for key in filter(_PATH_OF_SOURCE.fullmatch, old_values.keys() & new_values.keys()):
        moves.append((old_values[key], new_values[key]))

    changed = {}
    for key in old_values | new_values:
        old_value = old_values.get(key, ABSENT)
        new_value = new_values.get(key, ABSENT)
        if not matters(key) or _are_equivalent(old_value, new_value):
            continue
        if not any(secrets.same(moved(old_value, *move), new_value) for move in moves):
            changed[key] = (old_value, new_value)
    return changed


def between_nodes(first: dict[str, Any], other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the differences that two nodes of one job must not have.

    Nodes may differ in their node rank, their network settings and their paths.
    """
    changed = differences(first, other, matters=lambda key: not _PER_NODE_KEY.fullmatch(key))
    return {key: values for key, values in changed.items() if not _are_paths(key, values)}


def _are_paths(key: str, values: tuple[Any, Any]) -> bool:
    return bool(PATH_KEY.search(key)) and all(isinstance(value, str) for value in values)


def _are_equivalent(first: Any, second: Any) -> bool:
    if secrets.same(first, second) or late.same(first, second) or show(first) == show(second):
        return True
    return _is_unset(first) and _is_unset(second)


def _is_unset(value: Any) -> bool:
    return value in (ABSENT, None, {})
