"""Takes hold of the job's folder on node 0, and tells the other nodes where it is."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer_app.commands.job import Job
from trainer_app.errors import Failed, Refused
from trainer_app.launch.agent import Agent
from trainer_app.protocol import signals
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.runs import lock, naming
from trainer_app.runs.files import shown
from trainer_app.runs.folder import RunFolder, remove


@dataclass
class Claim:
    first: RunFolder  # node 0's
    own: RunFolder  # this node's, which is the same where they share a file system
    unused: bool = (
        False  # set when the job has ended without beginning, so that a new folder can go
    )


def make_folder(job: Job) -> tuple[Path, list[Path]]:
    """The folder, and those made for it."""
    config = job.config
    path = Path(config.run_dir or naming.OUTPUTS).expanduser()
    try:
        if config.run_dir is None:
            return naming.new_folder(config.name, job.arguments, os.environ)
        RunFolder(path).check()
        return path, naming.make(path)
    except OSError as error:
        raise unwritable(error, path) from None


def unwritable(error: OSError, folder: Path = naming.OUTPUTS) -> Refused:
    """`folder` is named where the error has no path, as that of a write to a full disk has not."""
    path = shown(Path(error.filename or folder))
    return Refused(
        f"cannot write to {path}: {error.strerror}.\nGive a run_dir that you can write to."
    )


def existing_file(key: str, path: str | None) -> str | None:
    if path is not None and not (file := Path(path).expanduser()).is_file():
        inside = (
            f" That run's checkpoint is {path}/checkpoints/last.ckpt."
            if (file / "checkpoints").is_dir()
            else ""
        )
        raise Refused(f"{key}={path} is not a file.\nCheck the path.{inside}")
    return path and str(Path(path).expanduser())


@contextmanager
def claimed(agent: Agent, job: Job) -> Iterator[Claim]:
    """Holds the job's folder open on every node, and locked on node 0.

    The folder is kept, unless it is new and the job was refused or stopped before it began.
    """
    with ExitStack() as stack:
        holder = _Holder(agent, stack)
        try:
            first = Path(agent.share(lambda: holder.lock(job)))
            if agent.first:
                claim = Claim(holder.folder, holder.folder)
            else:
                holder.join(Path(job.config.run_dir or first).expanduser())
                claim = Claim(RunFolder(first), holder.folder)
            yield claim
        except (Failed, Ended, signals.Interrupted) as error:
            if isinstance(error, signals.Interrupted) or Outcome.of(error).status in (
                "refused",
                "stopped",
            ):
                holder.give_back()
            raise
        if claim.unused:
            holder.give_back()


class _Holder:
    """One agent's hold on its folder. `stack` closes what it opens."""

    folder: RunFolder

    def __init__(self, agent: Agent, stack: ExitStack) -> None:
        self._console, self._stack = agent.console, stack
        self._made: list[Path] = []

    def lock(self, job: Job) -> str:
        """On node 0: makes the folder and locks it. Returns its path."""
        path, made = make_folder(job)
        try:
            self._open(path)
            if held := lock.acquire(self.folder.root):
                self._stack.enter_context(held)
            else:
                self._console.warn(
                    f"the file system of {path} has no locks, so a second job there would go unnoticed."
                )
            self._made = (
                made  # not before: a folder that another job has locked first is that job's
            )
            self.folder.logs.mkdir(exist_ok=True)
        except OSError as error:
            self._made = made
            raise unwritable(error, path) from None
        return str(path)

    def join(self, path: Path) -> None:
        """On another node, which needs a folder for its logs."""
        try:
            self._made = naming.make(path)
            self._open(path)
            self.folder.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise unwritable(error, path) from None

    def _open(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._stack.callback(os.close, descriptor)
        self.folder = RunFolder(path, descriptor)

    def give_back(self) -> None:
        if not hasattr(self, "folder") or self.folder.is_in_place():
            remove(self._made)
