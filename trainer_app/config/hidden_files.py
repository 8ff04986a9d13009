"""Refuses a file in --config-dir that a built-in file of the same name hides.

Hydra would take the built-in file, and say nothing.
"""

import shlex
from pathlib import Path
from typing import Any

from trainer_app.errors import Refused

_PRIMARY_NAMES = ("config.yaml", "train.yaml", "default.yaml", "main.yaml")


def check_not_hidden(hydra: Any, built_in: Path) -> None:
    """Checks the files that a job has chosen. `hydra` is the job's `hydra` node."""
    for source in hydra.runtime.config_sources:
        folder = Path(source.path)
        if source.provider != "command-line" or not folder.is_dir() or built_in.samefile(folder):
            continue
        if folder.is_relative_to(Path.cwd()):  # Hydra has made it absolute
            folder = folder.relative_to(Path.cwd())
        for group, option in hydra.runtime.choices.items():
            name = f"{group}/{option}.yaml"
            if (folder / name).exists() and (built_in / name).exists():
                raise Refused(
                    f"{folder / name} is hidden by the built-in {group}={option}.\n"
                    f"Rename it, and choose it with {group}=NEW_NAME. {import_advice(folder)}"
                )


def import_advice(folder: Path) -> str:
    """Returns the sentence that says how to bring over the project whose config is in a folder."""
    primary_files = [folder / name for name in _PRIMARY_NAMES if (folder / name).exists()]
    primary_files.append(folder / "PRIMARY.yaml")
    source = shlex.quote(f"source={primary_files[0]}")
    return f"If this is a Hydra project's config, bring it over: command=import {source} name=NAME."
