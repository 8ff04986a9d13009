"""Takes hold of the job's folder on node 0, and tells the other nodes where it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer_app.commands.job import Job
from trainer_app.errors import Refused
from trainer_app.launch.agent import Agent
from trainer_app.runs import lock, naming
from trainer_app.runs.folder import RunFolder, remove


@dataclass
class Claim:
    first: RunFolder  # node 0's
    own: RunFolder  # this node's, which is the same where they share a file system
    keep: bool = False  # set once the folder holds something of worth


def make_folder(job: Job) -> tuple[Path, list[Path]]:
    """The folder, and those made for it."""
    config = job.config
    try:
        if config.run_dir is None:
            return naming.new_folder(config.name, job.arguments, os.environ)
        path = Path(config.run_dir).expanduser()
        RunFolder(path).check()
        return path, naming.make(path)
    except OSError as error:
        raise unwritable(error) from None


def unwritable(error: OSError) -> Refused:
    return Refused(f"cannot write to {error.filename}: {error.strerror}.\nGive a run_dir that you can write to.")


def existing_file(key: str, path: str | None) -> str | None:
    if path is not None and not (file := Path(path).expanduser()).is_file():
        inside = f" That run's checkpoint is {path}/checkpoints/last.ckpt." if (file / "checkpoints").is_dir() else ""
        raise Refused(f"{key}={path} is not a file.\nCheck the path.{inside}")
    return path and str(Path(path).expanduser())


@contextmanager
def claimed(agent: Agent, job: Job) -> Iterator[Claim]:
    """A new folder is taken back on the way out, unless `keep` was set."""
    made: list[Path] = []
    held = claim = None

    def take() -> str:
        nonlocal made, held
        path, made = make_folder(job)
        if (held := lock.acquire(path)) is None:
            agent.console.warn(f"the file system of {path} has no locks, so a second job there would go unnoticed.")
        return str(path)

    try:
        try:
            first = Path(agent.share(take))
            own = Path(job.config.run_dir).expanduser() if job.config.run_dir else first
            made = made if agent.first else naming.make(own)
            claim = Claim(RunFolder(first), RunFolder(own))
            claim.own.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise unwritable(error) from None
        yield claim
    finally:
        if not (claim and claim.keep) and (held or not agent.first):
            remove(made)
        if held:
            held.close()
