"""Gives the commands that use a run's weights the model and the data of that run.

Hydra composes twice. The first composition says which run is meant, and knows only the default
model and data: `deferred` prepares the arguments for it. Once the run is found, `adopt` has Hydra
compose again, from the run's saved config with the typed overrides on top.
"""

import copy
from typing import Any

from hydra.core.override_parser.types import Override

from trainer_app.config import overrides
from trainer_app.config.compare import moved

_COMMANDS_THAT_ADOPT = {"command=evaluate", "command=predict", "command=export"}
_SAVED_GROUPS = ("model", "data")
_SAVED_KEYS = (*_SAVED_GROUPS, "seed", "name")


def deferred(arguments: list[str]) -> list[str]:
    """Returns the arguments for the first composition, which must not refuse a key of the run's.

    An override inside the run's model or data gets Hydra's `++`, and a deletion is left out.
    `adopt` checks both later, against the keys that the run really has.
    """
    postponed = {override.input_line: override for override in _postponed(arguments)}
    first_arguments = []
    for argument in arguments:
        override = postponed.get(argument)
        if override is None:
            first_arguments.append(argument)
        elif not override.is_delete():
            first_arguments.append(overrides.as_force_add(override))
    return first_arguments


def as_typed(job_overrides: list[str], arguments: list[str]) -> list[str]:
    """Undoes `deferred` for one job of a sweep, so that `adopt` gets what the user typed.

    Args:
        job_overrides: The job's overrides, as the sweeper made them from the deferred arguments.
        arguments: The sweep's command line as typed.
    """
    lines = list(job_overrides)
    restored = []
    for override in _postponed(arguments):
        typed_key = str(override.input_line).partition("=")[0]
        if override.is_delete():
            restored.append(str(override.input_line))
            continue
        deferred_start = f"++{override.key_or_group}="
        for line in job_overrides:
            if line.startswith(deferred_start) and line in lines:
                lines.remove(line)
                restored.append(f"{typed_key}={line.removeprefix(deferred_start)}")
    return lines + restored


def adopt(saved: dict[str, Any], given: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Returns `given` with the run's model and data, and the typed overrides on top of those.

    Args:
        saved: The run's config.yaml.
        given: The resolved config of the first composition.
        arguments: The command line as typed, before `deferred`.
    """
    typed = overrides.parse_arguments(arguments)
    typed_keys = _keys(typed)
    if "experiment" in typed_keys:
        return copy.deepcopy(given)

    base = _with_saved_values(given, saved, typed_keys)
    raw = overrides.apply(base, _inside_saved_groups(typed), typed_values=given)
    if "data" in typed_keys:
        return raw
    return with_path(raw, saved["data"].get("path"), raw["data"].get("path"))


def with_path(raw: dict[str, Any], old: Any, new: Any) -> dict[str, Any]:
    """Returns a config whose data.path is `new` instead of `old`.

    A saved config is resolved, so the values that were built from data.path are moved with it.
    """
    data = {name: _move_paths(node, old, new) for name, node in raw["data"].items()}
    data["path"] = new
    return raw | {"data": data}


def _postponed(arguments: list[str]) -> list[Override]:
    """Returns the overrides that can be checked only against the run's saved config."""
    if _COMMANDS_THAT_ADOPT.isdisjoint(arguments):
        return []
    typed = overrides.parse_arguments(arguments)
    if "experiment" in _keys(typed):
        return []
    return _inside_saved_groups(typed)


def _keys(typed: list[Override]) -> set[str]:
    """Returns the keys and config groups that are set, less groups put elsewhere with `@`."""
    return {override.key_or_group for override in typed if override.package is None}


def _inside_saved_groups(typed: list[Override]) -> list[Override]:
    """Returns the overrides of keys inside the model or the data, where those are the run's."""
    typed_keys = _keys(typed)
    prefixes = tuple(f"{group}." for group in _SAVED_GROUPS if group not in typed_keys)
    return [override for override in typed if override.key_or_group.startswith(prefixes)]


def _with_saved_values(
    given: dict[str, Any], saved: dict[str, Any], typed_keys: set[str]
) -> dict[str, Any]:
    """Returns a copy of `given` with the run's values, except those that the user has chosen."""
    raw = copy.deepcopy(given)
    for key in _SAVED_KEYS:
        if key not in typed_keys:
            raw[key] = copy.deepcopy(saved[key])
    if "imports" not in typed_keys and saved.get("imports"):
        raw["imports"] = saved["imports"]
    if "callbacks" not in typed_keys:
        # A callback of the run may swap in other weights, such as an average.
        raw["callbacks"] = saved.get("callbacks", {}) | raw["callbacks"]
    if typed_keys.isdisjoint({"trainer", "trainer.precision"}):
        raw["trainer"]["precision"] = saved["trainer"]["precision"]
    if saved["trainer"].get("strategy") == "fsdp":  # Its model may not fit otherwise.
        for name in ("strategy", "shard_within", "shard_units"):
            if f"trainer.{name}" not in typed_keys and name in saved["trainer"]:
                raw["trainer"][name] = copy.deepcopy(saved["trainer"][name])
    return raw


def _move_paths(node: Any, old_path: Any, new_path: Any) -> Any:
    """Returns a node of the data config with every path under `old_path` moved to `new_path`."""
    if not isinstance(node, dict) or old_path == new_path:
        return node
    new_node = {}
    for name, value in node.items():
        if name == "path" or (old_path and isinstance(value, str)):
            new_node[name] = moved(value, old_path, new_path)
        else:
            new_node[name] = _move_paths(value, old_path, new_path)
    return new_node
