"""The folder export/ of a run. It is written under another name, and then renamed as a whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from trainer_app.runs import lock
from trainer_app.runs.files import read_json, sync, unused_name

FOLDER = "export"
CHECKPOINT = "model.ckpt"
WEIGHTS = "model.safetensors"
PRETRAINED = "pretrained"
ADAPTER = "adapter"
SOURCE = "source.json"  # says which checkpoint was exported


@contextmanager
def staging(run_folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write an export to, and removes what is left of it afterwards.

    It has a lock of its own, so that a run can be exported while it trains.
    """
    work_folder = run_folder / f".{FOLDER}"
    work_folder.mkdir(exist_ok=True)
    with lock.acquire(work_folder) or nullcontext():
        try:
            staged = work_folder / "new"
            shutil.rmtree(staged, ignore_errors=True)  # of an export that was killed
            staged.mkdir()
            yield staged
        finally:
            shutil.rmtree(work_folder, ignore_errors=True)
    shutil.rmtree(work_folder, ignore_errors=True)  # On NFS, the open lock file has kept it.


def publish(staged: Path, run_folder: Path) -> Path | None:
    """Makes the staged folder the run's export. Returns where an earlier one went, if it is kept.

    Its checkpoint may be gone by now, so it is deleted only if the new one has all that it had.
    """
    for path in [*staged.rglob("*"), staged]:
        sync(path)
    target = run_folder / FOLDER
    set_aside = None
    if target.exists() and _is_repeated_by(target, staged):
        target.rename(unused_name(staged.parent, "old-{}"))
    elif target.exists():
        (run_folder / "set-aside").mkdir(exist_ok=True)
        set_aside = unused_name(run_folder / "set-aside", FOLDER + "-{}")
        target.rename(set_aside)
    staged.rename(target)
    sync(run_folder)
    return set_aside


def _is_repeated_by(old: Path, new: Path) -> bool:
    """Returns whether both are of one checkpoint, and nobody has added to or edited the old one."""
    fingerprint = read_json(new / SOURCE).get("fingerprint")
    if fingerprint is None or fingerprint != read_json(old / SOURCE).get("fingerprint"):
        return False
    finished_at = (old / SOURCE).stat().st_mtime_ns
    return all(
        (new / path.relative_to(old)).exists() and path.stat().st_mtime_ns <= finished_at
        for path in old.rglob("*")
    )
