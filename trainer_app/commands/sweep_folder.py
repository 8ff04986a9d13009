"""The folder of a sweep, which holds one run folder for each job."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainer_app.commands.claim import unwritable
from trainer_app.commands.job import Job
from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.runs import naming
from trainer_app.runs.folder import RunFolder, remove


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's folder.

    Attributes:
        path: The folder. It is None for a command that leaves no run, and on the other nodes of
            a sweep that states no folder: those learn each job's folder from node 0.
        created: The folders that were created for the sweep, innermost first.
    """

    path: Path | None = None
    created: list[Path] = field(default_factory=list)

    @classmethod
    def prepare(cls, config: Config, hydra_sweep_dir: str, is_first_node: bool) -> "SweepFolder":
        """Chooses the folder from the first job's config, and creates it on the first node."""
        stated = config.run_dir
        if not stated and hydra_sweep_dir != ".":
            stated = hydra_sweep_dir
        try:
            if stated:
                return cls._prepare_stated(stated, config, is_first_node)
            return cls._prepare_new(config, is_first_node)
        except OSError as error:
            raise unwritable(error) from None

    @classmethod
    def _prepare_stated(cls, stated: str, config: Config, is_first_node: bool) -> "SweepFolder":
        path = Path(stated).expanduser()
        if config.command == "plan":
            return cls(path)
        if RunFolder(path).read("plan"):
            raise Refused(
                f"run_dir={stated} is one run's folder.\nWith -m, give the folder above the jobs'."
            )
        if not is_first_node:
            return cls(path)
        return cls(path, created=naming.make(path))

    @classmethod
    def _prepare_new(cls, config: Config, is_first_node: bool) -> "SweepFolder":
        if config.command == "plan":
            return cls(naming.OUTPUTS / naming.safe(config.name) / "DATE")
        if not is_first_node or config.command in ("verify", "doctor"):
            return cls()
        path, created = naming.new_folder(config.name, sys.argv[1:], os.environ)
        return cls(path, created)

    def place(self, job: Job, name: str) -> Job:
        """Returns a job with its run_dir inside this folder, and with the sweep's name."""
        if self.path is None:
            return replace(job, sweep="sweep")
        job = job.with_config(run_dir=str(self.path / name))
        absolute_path = self.path.absolute()
        return replace(job, sweep=f"{absolute_path.parent.name}/{absolute_path.name}")

    def is_unused(self) -> bool:
        """Returns whether the folder was created for this sweep, and holds no job's folder."""
        if not self.created:
            return False
        return not any(entry.is_dir() for entry in self.created[0].iterdir())

    def remove(self) -> None:
        """Removes the folders that were created for the sweep."""
        remove(self.created)

    def keep_sweeper_files(self, source: Path) -> None:
        """Copies the YAML files that Hydra's sweeper wrote to `source`, with secrets masked."""
        if self.path is None:
            return
        for file in source.glob("*.yaml"):
            text = secrets.mask(file.read_text(encoding="utf-8"))
            (self.path / file.name).write_text(text, encoding="utf-8")
