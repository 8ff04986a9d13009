"""Where submitit and Slurm keep a job's script and logs: `.submitit/` in the run folder.

Both read that path as a pattern, in which `%u`, `%j`, `%%` and backslashes have a meaning. Where it holds any, they get
a link to the folder instead.
"""

import re
import uuid
from contextlib import suppress
from pathlib import Path

from trainer_app.errors import Refused

_EXPANDED = re.compile(r"[%\\\n]")


class LogFolder:
    def __init__(self, run_dir: Path) -> None:
        self.real = run_dir.absolute() / ".submitit"
        self.given = self.real  # the path that submitit gets
        if _EXPANDED.search(str(self.real)):
            plain = next(
                parent for parent in self.real.parents if not _EXPANDED.search(str(parent))
            )
            self.given = (
                plain / f".submitit-{uuid.uuid4().hex[:8]}"
            )  # its own, as each job removes its link

    @property
    def pattern(self) -> Path:
        """Each job's folder, in submitit's notation."""
        return self.given / "%j"

    def make(self) -> None:
        if self.given == self.real:
            return
        try:
            self.real.mkdir(exist_ok=True)
            self.given.symlink_to(self.real)
        except OSError as error:
            raise Refused(
                f"Slurm would expand the % or \\ in {self.real.parent}, and a link to it cannot be made in "
                f"{self.given.parent}: {error.strerror}.\nGive a run_dir without those characters."
            ) from None

    def lasting(self, path: Path) -> Path:
        """A file's path once the link is gone."""
        return self.real / path.relative_to(self.given)

    def remove_link(self) -> None:
        if self.given != self.real:
            with suppress(OSError):
                self.given.unlink()
