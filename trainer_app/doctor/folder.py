"""Checks that the run folder could be written, and whether the nodes share it.

No folder is created for that. Each node writes a small marker file, and looks for node 0's.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer_app.doctor.child_process import call_in_child
from trainer_app.launch.agent import Agent
from trainer_app.runs.naming import OUTPUTS

_HUNG_SECONDS = 20.0  # a file system that takes longer over a small file has hung
_MIN_SECONDS = 0.3  # an operation gets this long even when the time is up
_REMOVAL_SECONDS = 2.0


@dataclass(frozen=True)
class FolderStatus:
    """What one agent found out about the run folder."""

    path: str
    write_error: str | None  # empty if it is writable, and None if there was no time
    shared: bool | None  # with node 0; None if that is unknown


def check(agent: Agent, leads_node: bool, deadline: float) -> FolderStatus:
    """Returns the run folder's status. Every agent must call it, but only one a node writes."""
    folder = Path(agent.config.run_dir or OUTPUTS).expanduser()
    token = agent.rounds.share("the marker", lambda: os.urandom(6).hex())
    marker = _Marker(folder, token, agent.topology.index)
    first_marker = _Marker(folder, token, agent_index=0)
    write_error: str | None = None
    shared = None
    try:
        if leads_node:
            write_error = _write(marker, deadline)
        else:
            write_error = ""
        first_wrote = agent.rounds.share(
            "whether node 0 wrote the marker", lambda: write_error == ""
        )
        if first_wrote and leads_node and write_error is not None:
            shared = call_in_child(first_marker.is_visible, _operation_deadline(deadline))
        agent.rounds.collect("everyone has looked", None)  # node 0's marker must stay until then
    finally:
        if leads_node:
            _remove(marker, write_failed=bool(write_error))
    return FolderStatus(str(folder), write_error, shared)


@dataclass(frozen=True)
class _Marker:
    """One agent's file in the run folder, or in the nearest folder above it that exists.

    It holds the way from there to the run folder, so that nodes which only share a parent are
    told apart. Any method may hang with the file system, so call it in a child.
    """

    folder: Path
    token: str  # random, and the same on all agents of the job
    agent_index: int

    def write(self) -> str:
        """Writes the file. Returns the error, or an empty string."""
        path, content = self._path_and_content()
        try:
            with open(path, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            return f"{path.parent}: {error.strerror}"
        return ""

    def is_visible(self) -> bool:
        """Returns whether this node sees the file, and it stands for the same run folder."""
        path, content = self._path_and_content()
        try:
            return path.read_bytes() == content
        except OSError:
            return False

    def remove(self) -> None:
        """Removes the file, if it is there."""
        with suppress(OSError):
            path, _ = self._path_and_content()
            path.unlink()

    def _path_and_content(self) -> tuple[Path, bytes]:
        folder = self.folder.absolute()
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        path = existing / f".doctor-{self.token}-{self.agent_index}"
        return path, os.fsencode(folder.relative_to(existing))


def _write(marker: _Marker, deadline: float) -> str | None:
    """Writes the marker, and returns the value for `FolderStatus.write_error`."""
    started = time.monotonic()
    error = call_in_child(marker.write, _operation_deadline(deadline))
    if error is None and time.monotonic() - started >= _HUNG_SECONDS:
        return f"its file system does not answer within {_HUNG_SECONDS:g} s"
    return error


def _remove(marker: _Marker, write_failed: bool) -> None:
    seconds = _MIN_SECONDS if write_failed else _REMOVAL_SECONDS
    call_in_child(marker.remove, time.monotonic() + seconds)


def _operation_deadline(deadline: float) -> float:
    """Returns when to give up on a file operation that starts now."""
    now = time.monotonic()
    return now + min(_HUNG_SECONDS, max(_MIN_SECONDS, deadline - now))
