"""Names for run folders and sweep jobs. None needs quoting in a shell or in an override."""

import hashlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer_app.runs.files import read_json, write_json

OUTPUTS = Path("outputs")
MARK = ".job.json"  # Says which scheduler's job, and which command, a new folder was made for.
_MAX_NAME_LENGTH = 120
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
_RESTART_COUNT_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def digest(text: str) -> str:
    """Returns a hash of eight hexadecimal digits."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def safe(text: str, original: str | None = None) -> str:
    """Returns `text` in the characters [A-Za-z0-9._-].

    If that alters or cuts it, a hash of `original`, or else of `text`, keeps the name distinct.
    """
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", text)
    name = name.lstrip(".-")[:_MAX_NAME_LENGTH]
    if not name:
        return digest(original or text)
    if name != text:
        return f"{name}-{digest(original or text)}"
    return name


def job_name(swept: Mapping[str, str]) -> str:
    """Returns the name of a sweep's job, such as "model.lr-0.001_seed-1"."""
    name = "_".join(f"{key}-{value}" for key, value in swept.items())
    return safe(name or "job", original=repr(list(swept.items())))


def pattern(names: Sequence[str]) -> str:
    """Returns what some names share, with * where they differ, such as "model.lr-0.001_seed-*"."""
    if len(set(names)) == 1:
        return names[0]
    pieces = [re.findall(r"\d+|\D", name) for name in names]
    start = os.path.commonprefix(pieces)
    reversed_rests = [name[len(start) :][::-1] for name in pieces]
    end = os.path.commonprefix(reversed_rests)[::-1]
    return "".join([*start, "*", *end])


def new_folder(
    name: str, arguments: list[str], env: Mapping[str, str], elastic: bool = False
) -> tuple[Path, list[Path]]:
    """Returns a folder under outputs/, and the folders that were created for it, innermost first.

    It is a new one, unless the scheduler has started this same job and command again. torchrun
    does not count a restart for a change of nodes, so an `elastic` job takes any unfinished one.
    """
    job_ids = [env.get(variable, "") for variable in _JOB_ID_VARIABLES]
    mark = {"job": "/".join(job_ids), "command": digest(repr(arguments))}

    is_restart = any(env.get(variable, "0") != "0" for variable in _RESTART_COUNT_VARIABLES)
    if is_restart or elastic:
        earlier_marks = [path for path in OUTPUTS.glob(f"*/*/{MARK}") if read_json(path) == mark]
        if earlier_marks:
            newest = max(earlier_marks, key=lambda path: path.stat().st_mtime).parent
            if is_restart or read_json(newest / "result.json").get("status") != "finished":
                return newest, []

    folder, created = _make_dated_folder(OUTPUTS / safe(name))
    if any(job_ids):
        write_json(folder / MARK, mark)
    return folder, created


def make(folder: Path, exist_ok: bool = True) -> list[Path]:
    """Creates a folder and its parents, and returns those that were not there, innermost first."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=exist_ok)
    return missing


def _make_dated_folder(parent: Path) -> tuple[Path, list[Path]]:
    """Creates a folder that is named after the time, with a number if that name is taken."""
    timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    folder = parent / timestamp
    number = 1
    while True:
        try:
            return folder, make(folder, exist_ok=False)
        except FileExistsError:
            if not folder.exists():  # Something is in the way of a parent, so no number helps.
                raise
        number += 1
        folder = parent / f"{timestamp}_{number}"
