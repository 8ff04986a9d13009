"""Takes hold of the job's folder on node 0, and tells the other nodes where it is."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer_app.commands.job import Job
from trainer_app.errors import Failed, Refused
from trainer_app.launch.agent import Agent
from trainer_app.plan.launcher_variables import TORCHRUN
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.runs import lock, manifest, naming, start
from trainer_app.runs.files import display_path, holding
from trainer_app.runs.folder import RunFolder, remove


@dataclass
class Claim:
    """A job's folders. The two are the same where the nodes share a file system."""

    main_folder: RunFolder  # node 0's, which holds the run
    node_folder: RunFolder  # this node's, which holds its logs
    unused: bool = False  # the command sets it if the job never began, so a new folder can go


@contextmanager
def claimed(agent: Agent, job: Job) -> Iterator[Claim]:
    """Holds the job's folder open on every node, and locked on node 0.

    The folder is kept, unless it is new and the job was refused or stopped before it began.
    """
    with ExitStack() as stack:
        holder = _FolderHolder(agent.console, stack)
        try:
            claim = _take(agent, job, holder)
            agent.folders.append(claim.main_folder.path)
            agent.console.note_folder(str(claim.main_folder.path))
            yield claim
        except signals.Interrupted:
            holder.remove_new_folders()
            raise
        except (Failed, Ended) as error:
            if Outcome.of(error).status in ("refused", "stopped"):
                holder.remove_new_folders()
            raise
        if claim.unused:
            holder.remove_new_folders()


def _take(agent: Agent, job: Job, holder: "_FolderHolder") -> Claim:
    main_path = Path(agent.rounds.share("the run folder", lambda: str(holder.lock(job).path)))
    if holder.folder:  # only on the first agent, which has just locked it
        return Claim(holder.folder, holder.folder)
    node_path = Path(job.config.run_dir or main_path).expanduser()
    return Claim(RunFolder(main_path), holder.open_for_logs(node_path))


def make_folder(job: Job) -> tuple[Path, list[Path]]:
    """Makes the job's folder if need be. Returns it, and the folders that were created for it."""
    config = job.config
    path = Path(config.run_dir or naming.OUTPUTS).expanduser()
    try:
        if config.run_dir is None:
            return naming.new_folder(config.name, job.arguments, os.environ, _is_elastic(job))
        RunFolder(path).check()
        return path, naming.make(path)
    except OSError as error:
        raise unwritable(error, path) from None


def _is_elastic(job: Job) -> bool:
    """Returns whether torchrun may have started the job again, on other nodes."""
    return job.config.launcher.min_nodes is not None and TORCHRUN.are_set(os.environ)


def _check_is_shared(job: Job, folder: RunFolder) -> None:
    """Keeps a node that has become node 0 from beginning the run anew in a folder of its own."""
    if (job.lost_nodes or _is_elastic(job)) and folder.is_another_nodes():
        raise Refused(
            f"{socket.gethostname()} is now node 0, but its {folder.path} holds only logs: "
            "the run is on the node that was node 0.\n"
            "Bring that node back or copy its folder. To survive its loss, share the folder."
        )


def unwritable(error: OSError, folder: Path = naming.OUTPUTS) -> Refused:
    """Returns the refusal for a folder that cannot be written to.

    It names `folder` where the error has no path, as that of a write to a full disk has not.
    """
    path = display_path(Path(error.filename or folder))
    return Refused(
        f"cannot write to {path}: {error.strerror}.\nGive a run_dir that you can write to."
    )


def existing_file(key: str, path: str | None) -> str | None:
    """Returns the path that a config key holds, with `~` expanded.

    It refuses one that is neither a file nor the folder of a sharded checkpoint.
    """
    if path is None:
        return None
    file = Path(path).expanduser()
    if manifest.is_part(file):
        raise Refused(
            f"{key}={path} is only a part of a sharded checkpoint.\nGive its folder, {file.parent}."
        )
    if file.is_file() or manifest.is_sharded(file):
        return str(file)
    fix = "Check the path."
    if (file / "checkpoints").is_dir():
        fix += f" That run's checkpoint is {path}/checkpoints/last.ckpt."
    raise Refused(f"{key}={path} is not a file.\n{fix}")


class _FolderHolder:
    """One agent's hold on its folder. `stack` closes what it opens."""

    def __init__(self, console: Console, stack: ExitStack) -> None:
        self.folder: RunFolder | None = None
        self._console = console
        self._stack = stack
        self._created: list[Path] = []

    def lock(self, job: Job) -> RunFolder:
        """Makes the folder and locks it, on node 0."""
        path, created = make_folder(job)
        try:
            folder = self._open(path)
            _check_is_shared(job, folder)
            if held_lock := lock.acquire(folder.root, self._time_to_wait(job, folder)):
                self._stack.enter_context(held_lock)
            else:
                self._console.warn(
                    f"the file system of {path} has no locks, "
                    "so a second job there would go unnoticed."
                )
            # Only now: a folder that another job has locked first is that job's to remove.
            self._created = created
            folder.logs.mkdir(exist_ok=True)
        except OSError as error:
            self._created = created
            raise unwritable(error, path) from None
        return folder

    def open_for_logs(self, path: Path) -> RunFolder:
        """Makes and opens the folder of another node, which needs one for its logs."""
        try:
            self._created = naming.make(path)
            folder = self._open(path)
            folder.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise unwritable(error, path) from None
        return folder

    def remove_new_folders(self) -> None:
        """Removes what was created for the job, unless something else has taken its place."""
        if self.folder is None or self.folder.is_in_place():
            remove(self._created)

    def _time_to_wait(self, job: Job, folder: RunFolder) -> float:
        """Returns how long to wait for the lock, which the job's last node 0 may still hold."""
        is_restart = _is_elastic(job) and start.was_last_used_by_this_job(folder, os.environ)
        if not (job.lost_nodes or is_restart):
            return 0.0
        timeout = job.config.launcher.timeout
        if holder := lock.holder(folder.root):
            self._console.line(f"waiting up to {timeout:g} s for {holder} to leave {folder.path}")
        return timeout

    def _open(self, path: Path) -> RunFolder:
        descriptor = self._stack.enter_context(holding(path))
        self.folder = RunFolder(path, descriptor)
        return self.folder
