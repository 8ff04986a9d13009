"""Lists the code that a config names."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_app.commands.trained_model import run_that_holds
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.runs.folder import RunFolder


def targets_in(config: Config) -> list[str]:
    """Returns the dotted path of every `_target_`, and of the collate function."""
    return list(_targets(config.raw))


def targets_of_trained_run(config: Config) -> list[str]:
    """Returns the same of the runs whose model and data the command may take over."""
    if config.command not in ("evaluate", "predict", "export"):
        return []
    folders = []
    if config.run_dir:
        folders.append(RunFolder(Path(config.run_dir).expanduser()))
    if config.ckpt_path and (holder := run_that_holds(Path(config.ckpt_path).expanduser())):
        folders.append(holder)
    with suppress(Refused, OSError):  # the command itself says what is wrong with the folder
        return list(_targets([folder.read_config() for folder in folders]))
    return []


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key in ("_target_", "collate_fn"):
            if isinstance(node.get(key), str):
                yield node[key]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _targets(child)
