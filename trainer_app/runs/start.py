"""Decides which checkpoint a start goes on from, and records what is needed in order to tell.

A rewind is a start whose ckpt_path takes a run back to one of its earlier checkpoints.

Three of the folder's marks belong to this module. Folders of the first release lack them all.

- `saved` says whether the folder has ever held a checkpoint.
- `job` says which job last trained in it.
- `job_began_at` says from which step that job trained.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.runs import checkpoints, manifest
from trainer_app.runs.files import display_path
from trainer_app.runs.folder import RunFolder

_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "SUBMITIT_LOCAL_JOB_ID")


def nickname(config: Config) -> str | None:
    """Returns "best" or "last", if ckpt_path is that word and no checkpoint has the name."""
    name = config.ckpt_path
    if name not in ("best", "last") or Path(name).is_file() or manifest.is_sharded(Path(name)):
        return None
    return name


def by_nickname(config: Config, warn: Callable[[str], None]) -> Path:
    """Returns the checkpoint of run_dir that `best` or `last` stands for, or refuses."""
    name = config.ckpt_path
    if not config.run_dir:
        raise Refused(
            f"ckpt_path={name} means the {name} checkpoint of run_dir, which is not set.\n"
            f"Give run_dir, or a path such as ckpt_path=RUN/checkpoints/{name}.ckpt."
        )
    folder = RunFolder(Path(config.run_dir).expanduser())
    folder.check()
    if not checkpoints.candidates(folder.checkpoints):
        fix = f"Give the folder of a run, or a path such as ckpt_path=RUN/checkpoints/{name}.ckpt."
        if config.command == "train":
            fix += " To begin a run, leave ckpt_path out: the same command will continue it."
        raise Refused(f"ckpt_path={name}, but run_dir={config.run_dir} holds no checkpoint.\n{fix}")
    if name == "last":
        return _newest_of_some(folder, warn)
    return _best(folder, "ckpt_path=best, but", "Use ckpt_path=last.")


def checkpoint_to_test(config: Config, folder: RunFolder, warn: Callable[[str], None]) -> Path:
    """Returns the best checkpoint, or the last where there is no monitor or no best one."""
    if config.checkpoint.monitor and (folder.checkpoints / checkpoints.BEST).exists():
        return _best(folder, "test=true, but", "Score another with command=evaluate split=test.")
    return _newest_of_some(folder, warn)


def _best(folder: RunFolder, opening: str, fix: str) -> Path:
    best = folder.checkpoints / checkpoints.BEST
    if not best.exists():
        raise Refused(
            f"{opening} the run in {folder.path} has no best checkpoint.\n"
            f"{fix} A run keeps a best one if it validates and has checkpoint.monitor."
        )
    if not checkpoints.is_whole(best):
        raise Refused(f"{opening} {display_path(best)} is damaged.\n{fix}")
    return best


def _newest_of_some(folder: RunFolder, warn: Callable[[str], None]) -> Path:
    path = newest(folder, warn)
    if path is None:
        raise Refused(
            f"the run in {folder.path} has no checkpoint.\n"
            "Restore one, or train again with a new run_dir."
        )
    return path


def names_new_checkpoint(config: Config, folder: RunFolder) -> bool:
    """Returns whether ckpt_path is set, and is another than at the last start.

    So the same command, run again, continues the run and does not go back a second time.
    """
    if nickname(config) == "last":  # A run goes on from there anyway.
        return False
    return config.ckpt_path not in (None, _saved_ckpt_path(folder))


def is_rewind(config: Config, folder: RunFolder) -> bool:
    """Returns whether ckpt_path takes the run back to one of its checkpoints."""
    if not names_new_checkpoint(config, folder):
        return False
    return bool(nickname(config)) or _is_checkpoint_of(config.ckpt_path, folder)


def goes_back(config: Config, folder: RunFolder) -> bool:
    """Returns whether ckpt_path is new and anywhere under checkpoints/, set-aside ones included.

    Even a finished run must then heed it or refuse it.
    """
    if not names_new_checkpoint(config, folder):
        return False
    if nickname(config):
        return True
    path = Path(config.ckpt_path or "").expanduser().resolve()
    return path.is_relative_to(folder.checkpoints.resolve())


def newest(folder: RunFolder, warn: Callable[[str], None]) -> Path | None:
    """Returns the run's newest whole checkpoint, or None if it has none."""
    last = folder.checkpoints / checkpoints.LAST
    if _was_rewound_by_first_release(folder) and checkpoints.is_whole(last):
        warn(
            f"{folder.path} seems to have been rewound, "
            f"so {last.name} is used though there are later steps."
        )
        return last
    return checkpoints.newest_whole(folder.checkpoints, warn)


def check_checkpoints_exist(config: Config, folder: RunFolder) -> None:
    """Refuses to begin again at step 0 in a folder whose checkpoints have gone missing."""
    shown_path = folder.path / "checkpoints"
    if folder.checkpoints.is_symlink() and not folder.checkpoints.exists():
        raise Refused(
            f"{shown_path} is a link to {folder.checkpoints.readlink()}, which does not exist.\n"
            "Mount or restore that folder, or start again with a new run_dir."
        )
    if checkpoints.candidates(folder.checkpoints) or names_new_checkpoint(config, folder):
        return
    if _has_ever_saved(folder):
        raise Refused(
            f"the run in {folder.path} has saved checkpoints, but {shown_path} holds none now.\n"
            "Restore them, give a copy as ckpt_path, or start again with a new run_dir."
        )


def job_identity(folder: RunFolder, env: Mapping[str, str], process: str) -> str:
    """Returns an id for this job in this folder, which lasts across its restarts and requeues.

    `process` stands in where no scheduler names the job. The folder's inode is part of the id, so
    a folder that was copied from elsewhere never bears it.
    """
    job_ids = [env[name] for name in _JOB_ID_VARIABLES if name in env]
    if not job_ids:
        job_ids = [process]
    parts = (job_ids, os.getuid(), folder.root.stat().st_ino)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def was_last_used_by_this_job(folder: RunFolder, env: Mapping[str, str]) -> bool:
    """Returns whether the job that a scheduler names in `env` is the last to have trained here."""
    return folder.marks().get("job") == job_identity(folder, env, process="")


def record_job(folder: RunFolder, identity: str | None, step: int) -> None:
    """Records that this job trains here from `step` on.

    Call it once all later checkpoints have been set aside.
    """
    marks = folder.marks()
    if marks.get("job") == identity:
        step = min(step, marks.get("job_began_at", step))
    has_checkpoints = bool(checkpoints.candidates(folder.checkpoints))
    folder.mark(job=identity, job_began_at=step, saved=has_checkpoints)


def record_first_weights(folder: RunFolder, config: Config) -> None:
    """Records where the run's first weights came from, which a rewind erases from config.yaml."""
    if not checkpoints.candidates(folder.checkpoints) and not _has_ever_saved(folder):
        folder.mark(began_with={key: config.raw.get(key) for key in ("init_from", "ckpt_path")})


def was_saved_by(identity: str, checkpoint: Path, folder: RunFolder) -> bool:
    """Returns whether this job wrote a checkpoint, and so may unpickle the objects in it."""
    marks = folder.marks()
    if marks.get("job") != identity:
        return False
    step = checkpoints.step_of(checkpoint) or 0
    return step > marks["job_began_at"]


def _saved_ckpt_path(folder: RunFolder) -> str | None:
    """Returns the ckpt_path of the last start."""
    saved_config = folder.read_config() or {}
    return secrets.reveal(saved_config.get("ckpt_path"))


def _is_checkpoint_of(path: str | None, folder: RunFolder) -> bool:
    """Returns whether a path lies directly in the run's checkpoints/, however it is spelt."""
    if not path:
        return False
    parent = Path(path).expanduser().parent
    return parent.is_dir() and folder.checkpoints.is_dir() and parent.samefile(folder.checkpoints)


def _was_rewound_by_first_release(folder: RunFolder) -> bool:
    """Returns whether the first release took the run back to before its highest checkpoint.

    That release left the checkpoints that a rewind abandoned in place, so their steps say nothing.
    """
    if "saved" in folder.marks():
        return False
    last = folder.checkpoints / checkpoints.LAST
    newest_first = checkpoints.candidates(folder.checkpoints)
    if last not in newest_first or newest_first[0] == last:
        return False
    highest_step = checkpoints.step_of(newest_first[0]) or 0
    final_step = folder.read("result").get("global_step", highest_step)
    if final_step < highest_step:
        return True
    return _is_checkpoint_of(_saved_ckpt_path(folder), folder)


def _has_ever_saved(folder: RunFolder) -> bool:
    marks = folder.marks()
    if "saved" in marks:
        return bool(marks["saved"])

    # A folder of the first release has no such mark, so its other files have to tell.
    saved_config = folder.read_config() or {}
    if not saved_config.get("trainer", {}).get("enable_checkpointing", True):
        return False
    result = folder.read("result")
    if result.get("status") in ("finished", "stopped") and result.get("global_step", 0) > 0:
        return True  # Both of those end with a save.
    starts = folder.read("plan").get("starts", [])
    return len(starts) > 1  # A resume needs a checkpoint.
