"""Where submitit and Slurm keep a job's script and logs: `.submitit/` in the run folder.

Both read that path as a pattern, in which `%u`, `%j`, `%%` and backslashes have a meaning. Where
it holds any of those, they get a link to the folder instead.
"""

import re
import uuid
from contextlib import suppress
from pathlib import Path

from trainer_app.errors import Refused

_EXPANDED = re.compile(r"[%\\\n]")


class LogFolder:
    """The folder of one job's logs, and the link that may stand for it."""

    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir.absolute() / ".submitit"
        self._link = _link_for(self._folder)

    @property
    def pattern(self) -> Path:
        """Each job's folder, in submitit's notation."""
        return (self._link or self._folder) / "%j"

    def make(self) -> None:
        """Makes the link, if one is needed. submitit makes a folder that it is given itself."""
        if self._link is None:
            return
        try:
            self._folder.mkdir(exist_ok=True)
            self._link.symlink_to(self._folder)
        except OSError as error:
            raise Refused(
                f"Slurm would expand the % or \\ in {self._folder.parent}, "
                f"and a link to it cannot be made in {self._link.parent}: {error.strerror}.\n"
                "Give a run_dir without those characters."
            ) from None

    def lasting_path(self, path: Path) -> Path:
        """Returns the path that one of submitit's files has once the link is gone."""
        return self._folder / path.relative_to(self._link or self._folder)

    def remove_link(self) -> None:
        """Removes the link, if there is one."""
        if self._link:
            with suppress(OSError):
                self._link.unlink()


def _link_for(folder: Path) -> Path | None:
    """Returns a path for a link in which nothing is expanded, or None if the folder needs none."""
    if not _EXPANDED.search(str(folder)):
        return None
    plain_parent = next(parent for parent in folder.parents if not _EXPANDED.search(str(parent)))
    return plain_parent / f".submitit-{uuid.uuid4().hex[:8]}"  # each job removes its own link
