"""Refuses keys that do not exist, and suggests the nearest ones that do."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trainer_app.config import kinds
from trainer_app.config.schema import (
    PASSED_ON,
    TAKEN_OVER,
    Config,
    LoggerConfig,
    TrainerConfig,
    declared_fields,
    kinds_by_key,
)
from trainer_app.errors import Refused

# The config groups whose files set keys anywhere, and so need the `@package _global_` header.
_GLOBAL_GROUPS = ("experiment", "debug")
# The nodes under which a user may add any key.
_OPEN_NODE = re.compile(
    r"(model|callbacks|logger\.\w+|launcher\.(env|sbatch)|data\.(\w+_dataset|module|collate_fn))\."
)
_MAX_SUGGESTIONS = 4


def schema_keys() -> list[str]:
    """Returns every dotted key of the schema."""
    return [key for key, _ in kinds_by_key()]


def refusal(key: str, other_keys: Mapping[str, Any] | None = None) -> Refused:
    """Returns the refusal for a key that was overridden but is not in the config.

    `other_keys` are keys to suggest that the schema does not list, such as a model's arguments,
    with their values.
    """
    other_keys = other_keys or {}
    parent, _, leaf = key.rpartition(".")
    if parent == "trainer" and leaf in TAKEN_OVER:
        return Refused(f"{key} cannot be set.\n{TAKEN_OVER[leaf]}")
    if parent == "trainer" and leaf in PASSED_ON:
        return Refused(f"{key} is not in the config yet.\nAdd it with a plus: +{key}=VALUE.")

    if key == "data.path":
        return Refused(
            "data.path is a mixture already, and a new one would be merged with it.\nAdd a source "
            "with '+data.path.NAME={path: PATH, weight: 1}', and remove one with ~data.path.NAME."
        )

    trainer_keys = [f"trainer.{name}" for name in PASSED_ON]
    known_keys = [*schema_keys(), *_GLOBAL_GROUPS, *other_keys, *trainer_keys]
    if key in known_keys and parent in ("launcher", "logger"):
        option = _option_that_adds(key)
        return Refused(f"{key} belongs to {option}.\nAdd {option} to the command.")

    if suggestions := _nearest_keys(key, known_keys):
        hint = f"Did you mean {' or '.join(suggestions)}?"
    else:
        hint = "--help lists every key."
    if recipe_node := _recipe_node_above(key, other_keys):
        names = _arguments_of(recipe_node, other_keys)
        if not suggestions:
            hint = f"The built-in {recipe_node} takes {', '.join(names)}."
    elif _OPEN_NODE.match(key) or key == "logger._target_":
        hint += f" To add it, write +{key}=VALUE."
    return Refused(f"unknown key {key}.\n{hint}")


def _recipe_node_above(key: str, other_keys: Mapping[str, Any]) -> str | None:
    """Returns the key of the nearest node above, if it is built in: those list all they take."""
    while key := key.rpartition(".")[0]:
        if target := other_keys.get(f"{key}._target_"):
            if str(target).startswith("trainer_app.recipes."):
                return key
            return None
    return None


def _arguments_of(node_key: str, other_keys: Iterable[str]) -> list[str]:
    prefix = f"{node_key}."
    names = [key.removeprefix(prefix).split(".")[0] for key in other_keys if key.startswith(prefix)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def check_keys(unresolved: dict[str, Any]) -> None:
    """Refuses a key that nothing reads."""
    for key in unread_keys(unresolved):
        if key in _GLOBAL_GROUPS:
            raise Refused(
                f"the {key} file lacks its header.\nMake this its first line: # @package _global_"
            )
        section, _, name = key.partition(".")
        if section == "logger" and isinstance(unresolved[section][name], dict):
            raise Refused(f"{key} has no _target_.\nGive it one: +{key}._target_=my.Logger.")
        raise refusal(key)


def unread_keys(unresolved: dict[str, Any]) -> list[str]:
    """Returns the keys that are outside the schema, and that no interpolation names."""
    references = set()
    for interpolation in re.findall(r"\$\{[^}]*", str(unresolved)):
        references.update(re.findall(r"[\w.]+", interpolation))
    return list(_unread_in_section(Config, unresolved, "", references))


def _unread_in_section(cls: type, node: Any, prefix: str, references: set[str]) -> Iterator[str]:
    if not isinstance(node, dict):
        return  # `parse` refuses it, with a better message.
    declared = {field.name: field.metadata for field in declared_fields(cls)}
    for name, value in node.items():
        key = f"{prefix}{name}"
        if "section" in declared.get(name, {}):
            yield from _unread_in_section(declared[name]["section"], value, f"{key}.", references)
        elif name in declared or _is_read_all_the_same(cls, node, name):
            continue
        elif key in _GLOBAL_GROUPS or not any(_refers_to(each, key, name) for each in references):
            yield key


def _is_read_all_the_same(cls: type, section: dict[str, Any], name: str) -> bool:
    """Returns whether a section takes a key that its class does not declare."""
    if cls is TrainerConfig:
        return name in PASSED_ON
    if cls is LoggerConfig:
        is_logger = (kinds.NODE | kinds.NULL).accepts(section[name])
        return is_logger or name == "chosen" or "_target_" in section
    return False


def _refers_to(reference: str, key: str, name: str) -> bool:
    """Returns whether an interpolation reads a key: as `${key}`, `${key.part}` or `${.name}`."""
    if reference == key or reference.startswith(f"{key}."):
        return True
    return reference.startswith(".") and reference.lstrip(".") == name


def _option_that_adds(key: str) -> str:
    """Returns the choice of launcher or logger whose file holds a key."""
    if key.startswith("logger."):
        return "logger=wandb"
    if key == "launcher.hosts":
        return "launcher=ssh"
    return "launcher=slurm"


def _nearest_keys(key: str, known_keys: Iterable[str]) -> list[str]:
    """Returns the keys whose last part contains the typed one, or else those spelt most alike."""
    candidates = sorted(set(known_keys) - {key})
    parent, _, leaf = key.lower().rpartition(".")
    containing = []
    if len(leaf) > 1:
        containing = [name for name in candidates if leaf in name.rpartition(".")[2]]
    if not containing:
        return difflib.get_close_matches(key.lower(), candidates, n=3, cutoff=0.7)
    siblings = [name for name in containing if name.rpartition(".")[0] == parent]
    return (siblings or containing)[:_MAX_SUGGESTIONS]
