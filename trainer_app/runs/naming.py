"""Names for run folders and sweep jobs. None needs quoting in a shell or in an override."""

import hashlib
import itertools
import re
import time
from collections.abc import Mapping
from pathlib import Path

from trainer_app.runs.files import read_json, write_json

OUTPUTS = Path("outputs")
MARK = ".job.json"
_LONGEST = 120


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def safe(text: str, original: str | None = None) -> str:
    """`text` in [A-Za-z0-9._-], with a hash of `original` where that altered or cut it."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", text).lstrip(".-")[:_LONGEST]
    return name if name == text and name else f"{name}-{digest(original or text)}".lstrip("-")


def job_name(swept: Mapping[str, str]) -> str:
    return safe(
        "_".join(f"{key}-{value}" for key, value in swept.items()) or "job",
        repr(list(swept.items())),
    )


def new_folder(name: str, arguments: list[str], env: Mapping[str, str]) -> tuple[Path, list[Path]]:
    """A folder under outputs/, and the folders made for it, innermost first.

    It is a new one, unless the scheduler has started this same job and command again.
    """
    job = "/".join(env.get(key, "") for key in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"))
    mark = {"job": job, "command": digest(repr(arguments))}
    if any(
        env.get(key, "0") != "0" for key in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    ):
        earlier = [path for path in OUTPUTS.glob(f"*/*/{MARK}") if read_json(path) == mark]
        if earlier:
            return max(earlier, key=lambda path: path.stat().st_mtime).parent, []
    stem = OUTPUTS / safe(name) / time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        folder = stem if number == 1 else stem.with_name(f"{stem.name}_{number}")
        try:
            made = make(folder, exist_ok=False)
            break
        except FileExistsError:
            if not folder.exists():
                raise
    if job != "/":
        write_json(folder / MARK, mark)
    return folder, made


def make(folder: Path, exist_ok: bool = True) -> list[Path]:
    """Makes a folder, and returns those that were not there, innermost first."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=exist_ok)
    return missing
