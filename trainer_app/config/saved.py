"""A run's own model and data, for the commands that use its weights."""

import copy
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from trainer_app.config import unknown
from trainer_app.config.compare import flatten, moved

_OF_THE_RUN = ("model", "data", "seed", "name")
_INSIDE = re.compile(r"\+{0,2}((model|data)\.[^=]*=.*)", re.DOTALL)
_REMOVED = re.compile(r"~((model|data)\.[^=]*)(=.*)?")


def _keys(arguments: list[str]) -> set[str]:
    return {argument.partition("=")[0].lstrip("+~") for argument in arguments}


def deferred(arguments: list[str]) -> list[str]:
    """The arguments for Hydra, which composes the default model and data and cannot know what keys the run's have."""
    if not {"command=evaluate", "command=predict"} & set(arguments) or "experiment" in _keys(
        arguments
    ):
        return arguments
    chosen = _keys(arguments)
    arguments = [
        each
        for each in arguments
        if not ((match := _REMOVED.fullmatch(each)) and match[2] not in chosen)
    ]
    return [
        f"++{match[1]}" if (match := _INSIDE.fullmatch(each)) and match[2] not in chosen else each
        for each in arguments
    ]


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)) or new.get(
        "_target_", old.get("_target_")
    ) != old.get("_target_"):
        return new
    return old | {name: _merged(old.get(name), value) for name, value in new.items()}


def adopt(saved: dict[str, Any], given: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """`given` with the run's model and data, and on top of those what the arguments say of them."""
    typed, raw = _keys(arguments), copy.deepcopy(given)
    if "experiment" in typed:
        return raw
    raw |= {key: copy.deepcopy(saved[key]) for key in _OF_THE_RUN if key not in typed}
    if "callbacks" not in typed:  # one may swap in other weights, such as an average
        raw["callbacks"] = saved.get("callbacks", {}) | raw["callbacks"]
    if not typed & {"trainer", "trainer.precision"}:
        raw["trainer"]["precision"] = saved["trainer"]["precision"]
    inside = [
        each for each in arguments if (match := _INSIDE.fullmatch(each)) and match[2] not in typed
    ]
    inside += [
        each for each in arguments if (match := _REMOVED.fullmatch(each)) and match[2] not in typed
    ]
    for override in OverridesParser.create().parse_overrides(inside):
        key, value = override.key_or_group, override.value()
        *groups, leaf = key.split(".")
        node = raw
        for name in groups:
            node[name] = node[name] if isinstance(node.get(name), dict) else {}
            node = node[name]
        if leaf not in node and not (override.is_add() or override.is_force_add()):
            raise unknown.refusal(key, flatten(raw))
        if override.is_delete():
            del node[leaf]
            continue
        node[leaf] = _merged(
            node.get(leaf), flatten(given).get(key, value) if "${" in str(value) else value
        )
    return (
        with_path(raw, saved["data"].get("path"), raw["data"].get("path"))
        if "data" not in typed
        else raw
    )


def with_path(raw: dict[str, Any], old: Any, new: Any) -> dict[str, Any]:
    """A stored config is resolved, so what was built from data.path has to be moved with it."""

    def follow(node: Any) -> Any:
        if not isinstance(node, dict) or old == new:
            return node
        return {
            k: moved(v, old, new) if k == "path" or (old and isinstance(v, str)) else follow(v)
            for k, v in node.items()
        }

    return raw | {
        "data": {name: follow(node) for name, node in raw["data"].items()} | {"path": new}
    }
