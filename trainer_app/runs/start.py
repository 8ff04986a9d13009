"""Where a start goes on from, and what the folder remembers in order to tell.

Its marks are `saved`, which says whether it has ever held a checkpoint, and `job` with `job_began_at`, which say what
job last trained in it and from which step. Folders of the first release lack all three.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.runs import checkpoints
from trainer_app.runs.folder import RunFolder

_JOB_NAMES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "SUBMITIT_LOCAL_JOB_ID")


def _saved_ckpt_path(folder: RunFolder) -> str | None:
    path: str | None = secrets.reveal((folder.read_config() or {}).get("ckpt_path"))
    return path


def _is_inside(path: str, folder: RunFolder) -> bool:
    parent = Path(path).expanduser().parent
    return parent.is_dir() and folder.checkpoints.is_dir() and parent.samefile(folder.checkpoints)


def names_new_checkpoint(config: Config, folder: RunFolder) -> bool:
    """Whether ckpt_path is another than at the last start. The same command goes on, and does not go back again."""
    return config.ckpt_path not in (None, _saved_ckpt_path(folder))


def is_rewind(config: Config, folder: RunFolder) -> bool:
    """Whether ckpt_path takes the run back to one of its own checkpoints."""
    return names_new_checkpoint(config, folder) and _is_inside(config.ckpt_path or "", folder)


def goes_back(config: Config, folder: RunFolder) -> bool:
    """Whether ckpt_path is new and anywhere in checkpoints/, so that even a finished run must heed or refuse it."""
    path = Path(config.ckpt_path or "").expanduser().resolve()
    return names_new_checkpoint(config, folder) and path.is_relative_to(
        folder.checkpoints.resolve()
    )


def newest(folder: RunFolder, warn: Callable[[str], None]) -> Path | None:
    """The run's newest whole checkpoint."""
    last = folder.checkpoints / checkpoints.LAST
    # The first release left the checkpoints that a rewind abandoned in place, so their steps say nothing.
    rewound = "saved" not in folder.marks() and _was_rewound(folder)
    if rewound and checkpoints.is_whole(last):
        warn(
            f"{folder.path} seems to have been rewound, so {last.name} is used though there are later steps."
        )
        return last
    return checkpoints.newest_whole(folder.checkpoints, warn)


def _was_rewound(folder: RunFolder) -> bool:
    """Whether the run has gone on from a point before its highest checkpoint, by the steps and times of the files."""
    last = folder.checkpoints / checkpoints.LAST
    found = checkpoints.candidates(folder.checkpoints)
    if last not in found or found[0] == last:
        return False
    step = checkpoints.step_of(found[0]) or 0
    ended_before = folder.read("result").get("global_step", step) < step
    return bool(ended_before or _is_inside(_saved_ckpt_path(folder) or "/", folder))


def _has_saved(folder: RunFolder) -> bool:
    marks = folder.marks()
    if "saved" in marks:
        return bool(marks["saved"])
    if not (folder.read_config() or {}).get("trainer", {}).get("enable_checkpointing", True):
        return False
    result = folder.read("result")
    ended_with_a_save = (
        result.get("status") in ("finished", "stopped") and result.get("global_step", 0) > 0
    )
    return bool(ended_with_a_save or len(folder.read("plan").get("starts", [])) > 1)


def check_checkpoints_exist(config: Config, folder: RunFolder) -> None:
    """Refuses to begin again at step 0 in a folder whose checkpoints have gone missing."""
    name = folder.path / "checkpoints"
    if folder.checkpoints.is_symlink() and not folder.checkpoints.exists():
        raise Refused(
            f"{name} is a link to {folder.checkpoints.readlink()}, which does not exist.\n"
            "Mount or restore that folder, or start again with a new run_dir."
        )
    if checkpoints.candidates(folder.checkpoints) or names_new_checkpoint(config, folder):
        return
    if _has_saved(folder):
        raise Refused(
            f"the run in {folder.path} has saved checkpoints, but {name} holds none now.\n"
            "Restore them, give a copy as ckpt_path, or start again with a new run_dir."
        )


def job_identity(folder: RunFolder, env: Mapping[str, str], process: str) -> str:
    """A name for this job in this folder, which lasts across its restarts and requeues.

    `process` stands in where no scheduler names the job. The folder's inode is part of the name, so a folder that was
    copied from elsewhere never bears it.
    """
    job = [env[name] for name in _JOB_NAMES if name in env] or [process]
    return hashlib.sha256(repr((job, os.getuid(), folder.root.stat().st_ino)).encode()).hexdigest()


def record_job(folder: RunFolder, identity: str | None, step: int) -> None:
    """Notes that this job trains here from `step` on, once all later checkpoints have been set aside."""
    marks = folder.marks()
    if marks.get("job") == identity:
        step = min(step, marks.get("job_began_at", step))
    folder.mark(
        job=identity, job_began_at=step, saved=bool(checkpoints.candidates(folder.checkpoints))
    )


def was_saved_by(identity: str, checkpoint: Path, folder: RunFolder) -> bool:
    """Whether this job wrote the checkpoint itself, and so may unpickle the Python objects in it."""
    marks = folder.marks()
    return (
        marks.get("job") == identity
        and (checkpoints.step_of(checkpoint) or 0) > marks["job_began_at"]
    )
