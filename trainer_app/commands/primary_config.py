"""Chooses the folder that Hydra composes a command line from: conf/, or one for `config_from`.

For `config_from`, it is a temporary copy of conf/ in which the run's values are the defaults. So
overrides, config groups and sweeps go on top of them just as they do on the built-in ones.
"""

import copy
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf

from trainer_app.config import compose, overrides, references, resolving, unknown
from trainer_app.config.compare import lookup
from trainer_app.config.composed import as_written
from trainer_app.errors import Refused
from trainer_app.runs.folder import RunFolder
from trainer_app.runs.repeating import config_to_repeat, is_same_folder

_SAVED_OPTION = "saved"
_REPLACED_GROUPS = ("model", "data", "logger", "callbacks")


@contextmanager
def folder(arguments: list[str]) -> Iterator[Path]:
    """Yields the folder whose config.yaml Hydra is to compose this command line from."""
    parsed = _overrides_if_repeating(arguments)
    typed = {override.key_or_group: override.value() for override in parsed}
    if typed.get("config_from") is None or typed.get("command") == "import":
        yield compose.CONF
        return
    run = RunFolder(Path(str(typed["config_from"])).expanduser())
    saved, to_keys = config_to_repeat(run, typed)
    defaults = _without_unread_keys(references.put_back(resolving.escape(saved), to_keys))
    continues = is_same_folder(typed.get("run_dir"), run)
    first_of_each_key = {override.key_or_group: override for override in reversed(parsed)}
    for override in first_of_each_key.values():
        _undo(override, defaults, continues)
    with tempfile.TemporaryDirectory() as temporary:
        conf = Path(shutil.copytree(compose.CONF, temporary, dirs_exist_ok=True))
        _make_defaults(defaults, conf)
        yield conf


def _overrides_if_repeating(arguments: list[str]) -> list[Override]:
    """Returns the overrides, or none if config_from is not among them."""
    if not any(argument.lstrip("+").startswith("config_from=") for argument in arguments):
        return []
    parsed = overrides.parse_arguments(arguments)
    for override in parsed:
        if override.key_or_group == "config_from" and override.is_sweep_override():
            raise Refused("config_from names several runs.\nGive one; a sweep can go on top of it.")
    return parsed


def _undo(override: Override, saved: dict[str, Any], continues: bool) -> None:
    """Lets `+KEY` and `~KEY` apply to a config that has had them, which Hydra would refuse.

    A run that `continues` saves what the command gives, and must then take the same command again.
    """
    parent_key, _, name = override.key_or_group.rpartition(".")
    node = lookup(saved, parent_key)
    if not parent_key or not isinstance(node, dict):
        return
    if override.is_add() and not isinstance(node.get(name), dict | list):
        node.pop(name, None)
    elif override.is_delete() and continues and override.value() is None:
        node.setdefault(name, "to be deleted")


def _make_defaults(saved: dict[str, Any], conf: Path) -> None:
    """Writes a run's config into a copy of conf/, as the defaults."""
    primary = _read(conf / "config.yaml")
    for group in _REPLACED_GROUPS:
        OmegaConf.save(saved.pop(group, None) or {}, conf / group / f"{_SAVED_OPTION}.yaml")
        _choose(primary, group, _SAVED_OPTION)

    # Options such as trainer=gpu build on these files, and so change only their own keys.
    _update(conf / "trainer" / "default.yaml", saved.pop("trainer", {}))
    launcher = saved.pop("launcher", {})
    kind = launcher.pop("kind", "auto")
    common_keys = _read(conf / "launcher" / "auto.yaml")
    for key, value in launcher.items():
        option = "auto" if key in common_keys else kind
        _update(conf / "launcher" / f"{option}.yaml", {key: value})
    _choose(primary, "launcher", kind)

    saved["checkpoint"] = primary["checkpoint"] | saved.get("checkpoint", {})
    OmegaConf.save(primary | saved, conf / "config.yaml")


def _without_unread_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys that were there only for references that the run has not recorded."""
    saved = copy.deepcopy(saved)
    while unread := unknown.unread_keys(saved):
        for key in unread:
            parent_key, _, name = key.rpartition(".")
            del lookup(saved, parent_key)[name]
    return saved


def _choose(primary: dict[str, Any], group: str, option: str) -> None:
    for entry in primary["defaults"]:
        if isinstance(entry, dict) and group in entry:
            entry[group] = option


def _read(file: Path) -> dict[str, Any]:
    return as_written(OmegaConf.load(file))


def _update(file: Path, values: dict[str, Any]) -> None:
    OmegaConf.save(_read(file) | values, file)
