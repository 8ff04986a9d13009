"""Keys that do not exist, and the nearest ones that do."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from trainer_app.config.schema import PASSED_ON, TAKEN_OVER, Config, TrainerConfig
from trainer_app.errors import Refused

_GROUPS = ("experiment", "debug")


def schema_keys(cls: type = Config, prefix: str = "") -> Iterator[str]:
    for field in fields(cls):
        if "section" in field.metadata:
            yield from schema_keys(field.metadata["section"], f"{prefix}{field.name}.")
        elif field.metadata:
            yield prefix + field.name


def nearest(key: str, known: Iterable[str]) -> list[str]:
    """Keys whose last part holds the typed one, else those spelt most alike."""
    names = sorted(set(known) - {key})
    group, _, leaf = key.lower().rpartition(".")
    holding = [name for name in names if len(leaf) > 1 and leaf in name.rpartition(".")[2]]
    beside = [name for name in holding if name.rpartition(".")[0] == group]
    return (beside or holding or difflib.get_close_matches(key.lower(), names, n=3, cutoff=0.7))[:4]


def refusal(key: str, others: Iterable[str] = ()) -> Refused:
    """For a key that was overridden but is not in the config. `others` are keys that the schema does not list."""
    group, _, leaf = key.rpartition(".")
    if group == "trainer" and leaf in TAKEN_OVER:
        return Refused(f"{key} cannot be set.\n{TAKEN_OVER[leaf]}")
    if group == "trainer" and leaf in PASSED_ON:
        return Refused(f"{key} is not in the config yet.\nAdd it with a plus: +{key}=VALUE.")
    known = [*schema_keys(), *_GROUPS, *others, *(f"trainer.{name}" for name in PASSED_ON)]
    if key in known and group in ("launcher", "logger"):
        option = (
            "logger=wandb"
            if group == "logger"
            else "launcher=ssh"
            if leaf == "hosts"
            else "launcher=slurm"
        )
        return Refused(f"{key} belongs to {option}.\nAdd {option} to the command.")
    near = nearest(key, known)
    hint = f"Did you mean {' or '.join(near)}?" if near else "--help lists every key."
    if re.match(
        r"(model|callbacks|launcher\.(env|sbatch)|data\.(\w+_dataset|module|collate_fn))\.", key
    ):
        hint += f" To add it, write +{key}=VALUE."
    return Refused(f"unknown key {key}.\n{hint}")


def check_keys(unresolved: dict[str, Any]) -> None:
    """Refuses a key that nothing reads. A key of the user's own counts as read if an interpolation names it."""
    used = {
        name
        for found in re.findall(r"\$\{[^}]*", str(unresolved))
        for name in re.findall(r"[\w.]+", found)
    }

    def check(cls: type, given: Any, prefix: str) -> None:
        known = {field.name: field.metadata for field in fields(cls) if field.metadata}
        for name in given if isinstance(given, dict) else ():
            key = f"{prefix}{name}"
            if "section" in known.get(name, {}):
                check(known[name]["section"], given[name], key + ".")
            elif name in known or (cls is TrainerConfig and name in PASSED_ON):
                continue
            elif key in _GROUPS:
                raise Refused(
                    f"the {key} file lacks its header.\nMake this its first line: # @package _global_"
                )
            elif not any(
                f"{ref}.".startswith(key + ".") or ref.lstrip(".") == name != ref for ref in used
            ):
                raise refusal(key)

    check(Config, unresolved, "")
