"""Values that a config refers to, but that are known only after it has been resolved.

They are the run's folder, which may be chosen for the user or by a sweep, and the attributes of
the built data module. A resolved config keeps the interpolation's text in their place, as it does
for a secret. So a run whose folder has moved still has the same config.
"""

import os
import re
from pathlib import Path
from typing import Any

from trainer_app.config import secrets

RUN_DIR = "${run_dir}"  # the folder as the user knows it
OUTPUT_DIR = "${hydra:runtime.output_dir}"  # its absolute path
LINK = re.compile(r"\$\{datamodule:([\w.]*)\}")


def names_folder(value: Any) -> bool:
    """Returns whether a value, or one inside it, refers to the run's folder."""
    text = str(value)
    return RUN_DIR in text or OUTPUT_DIR in text


def with_folder(value: Any, folder: str | Path) -> Any:
    """Returns a copy of nested values with the run's folder filled in."""
    path = os.path.expanduser(folder)

    def fill(text: str) -> str:
        return text.replace(RUN_DIR, path).replace(OUTPUT_DIR, os.path.abspath(path))

    return secrets.map_strings(value, fill)


def same(saved: Any, value: Any) -> bool:
    """Returns whether a value equals a saved one, but for the run's folder.

    Earlier releases saved the folder itself, so any text may stand where `value` refers to it.
    """
    if not names_folder(value):
        return bool(saved == value)
    if isinstance(saved, list) and isinstance(value, list):
        return len(saved) == len(value) and all(map(same, saved, value))
    if isinstance(saved, dict) and isinstance(value, dict):
        return saved.keys() == value.keys() and all(same(saved[key], value[key]) for key in saved)
    if not isinstance(value, str):
        return False
    parts = value.replace(OUTPUT_DIR, RUN_DIR).split(RUN_DIR)
    if names_folder(saved):
        return str(saved).replace(OUTPUT_DIR, RUN_DIR).split(RUN_DIR) == parts
    return re.fullmatch(".+".join(map(re.escape, parts)), str(saved), re.DOTALL) is not None
