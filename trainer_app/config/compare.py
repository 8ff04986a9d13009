"""Where two configs differ."""

import json
import re
from collections.abc import Callable
from typing import Any

from trainer_app.config import secrets

ABSENT = "<not set>"


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def show(value: Any) -> str:
    """A value much as a user types it."""
    return value if isinstance(value, str) and value else json.dumps(value, default=str)


def moved(value: Any, old_path: Any, new_path: Any) -> Any:
    """What a value built from data.path becomes when data.path changes."""
    if isinstance(value, str) and isinstance(old_path, str) and isinstance(new_path, str):
        return new_path + value[len(old_path) :] if value.startswith(old_path) else value
    return new_path if value == old_path else value


def differences(
    old: dict[str, Any], new: dict[str, Any], matters: Callable[[str], object]
) -> dict[str, tuple[Any, Any]]:
    """Both values of each key that matters and differs, other than by following data.path."""
    before, after = flatten(old), flatten(new)
    paths = before.get("data.path"), after.get("data.path")
    pairs = {
        key: (before.get(key, ABSENT), after.get(key, ABSENT))
        for key in {**before, **after}
        if matters(key)
    }
    return {
        key: (a, b)
        for key, (a, b) in pairs.items()
        if not _alike(a, b) and not secrets.same(moved(a, *paths), b)
    }


def _alike(a: Any, b: Any) -> bool:
    return secrets.same(a, b) or show(a) == show(b) or (_empty(a) and _empty(b))


def _empty(value: Any) -> bool:
    return value in (ABSENT, None, {})


def between_nodes(first: dict[str, Any], other: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Nodes may differ in node rank, network settings and paths."""
    free = r"run_dir|ckpt_path|init_from|launcher\.(node_rank|interface|master_\w+|env\.\w+_IFNAME)"
    return {
        key: pair
        for key, pair in differences(first, other, lambda key: not re.fullmatch(free, key)).items()
        if not (
            re.search(r"(path|dir|root|file|folder)$", key)
            and all(isinstance(value, str) for value in pair)
        )
    }
