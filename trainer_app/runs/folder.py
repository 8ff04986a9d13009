"""A run's folder, and the files that describe the run."""

import os
import re
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainer_app.config import late, references, secrets
from trainer_app.errors import Refused
from trainer_app.plan.plan import FORMAT_VERSION
from trainer_app.runs import lock
from trainer_app.runs.files import display_path, held_path, read_json, write_json, write_text
from trainer_app.runs.manifest import SHARDED_FORMAT

__all__ = ["FORMAT_VERSION", "RunFolder", "check_version", "remove"]

_MARKS_FILE = ".run.json"
# What a folder may hold before it is a run. For example, other nodes may have made logs/.
_ALLOWED_BEFORE_A_RUN = ("logs", "predictions", "lost+found")
# All that a start makes before it has passed its checks, besides hidden files and Slurm's log.
_DISPOSABLE = ("logs", "wandb", "tensorboard")


class _ConfigDumper(yaml.SafeDumper):
    """Also quotes a text such as 1e-4, which OmegaConf would read as a number."""


class _ConfigLoader(yaml.SafeLoader):
    """Reads 1e-4 as a number, as a user who has edited the file means it."""


_EXPONENT_FORM = re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$")
for _cls in _ConfigDumper, _ConfigLoader:
    _cls.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+0123456789"))


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of one run.

    Attributes:
        path: The folder's name as the user knows it.
        descriptor: The open folder, which a job gives once it has locked it. The job's files then
            follow that folder if it is renamed, and never land in another that has taken its name.
    """

    path: Path
    descriptor: int | None = None

    @property
    def root(self) -> Path:
        """The path under which files are read and written."""
        if self.descriptor is None:
            return self.path
        return held_path(self.descriptor)

    @property
    def checkpoints(self) -> Path:
        """The folder of the checkpoints."""
        return self.root / "checkpoints"

    @property
    def logs(self) -> Path:
        """The folder of the ranks' logs."""
        return self.root / "logs"

    @property
    def metrics(self) -> Path:
        """The CSV file of the logged metrics."""
        return self.root / "metrics.csv"

    @property
    def predictions(self) -> Path:
        """The folder that command=predict writes to."""
        return self.root / "predictions"

    def is_in_place(self) -> bool:
        """Returns whether `path` still leads to the folder that was locked."""
        if self.descriptor is None:
            return True
        try:
            return os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        except OSError:
            return False

    def location(self) -> Path:
        """Returns where the folder is now."""
        if self.is_in_place():
            return self.path
        return Path(display_path(self.root))

    def displacement(self) -> str | None:
        """Returns the message for a folder that was renamed or deleted under its job, or None."""
        if self.is_in_place():
            return None
        if not self.location().exists():
            return (
                f"{self.path} was deleted while its job was running.\n"
                "Start the run again, or restore a copy."
            )
        return (
            f"{self.path} was moved to {self.location()} while its job was running.\n"
            "Its files went with it: give that folder as run_dir to continue."
        )

    def check(self) -> None:
        """Refuses the folder unless it is absent, empty, or a run that this release can read.

        It changes nothing on the disk.
        """
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise Refused(
                f"run_dir={self.path} is a file.\nGive a folder; a checkpoint goes in ckpt_path."
            )

        is_a_run = False
        for name in (_MARKS_FILE, "plan.json", "result.json"):
            if version := read_json(self.path / name).get("format_version"):
                check_version(version, self.path)
                is_a_run = True

        foreign_names = sorted(entry.name for entry in self.path.iterdir() if _is_foreign(entry))
        if foreign_names and not is_a_run and not (self.path / lock.NAME).exists():
            examples = ", ".join(foreign_names[:3])
            raise Refused(
                f"run_dir={self.path} holds other files ({examples}) and is not a run.\n"
                "Give a new or empty folder, or that of the run to continue."
            )

    def is_another_nodes(self) -> bool:
        """Returns whether the folder has ranks' logs, of a run that node 0 keeps elsewhere."""
        has_run = (self.root / lock.NAME).exists() or (self.root / "plan.json").exists()
        return not has_run and any(self.logs.glob("rank-*.log"))

    def identity(self) -> str:
        """Returns an id for the run that lasts across restarts and moves.

        The first call makes the id, and so marks the folder as a run.
        """
        if "id" not in self.marks():
            self.mark(format_version=FORMAT_VERSION, id=uuid.uuid4().hex[:16])
        return str(self.marks()["id"])

    def marks(self) -> dict[str, Any]:
        """Returns the entries of .run.json: the id, the format, references, and `runs.start`'s."""
        return read_json(self.root / _MARKS_FILE)

    def mark(self, **entries: Any) -> None:
        """Sets entries of .run.json. The file is written only if that changes it."""
        old_marks = self.marks()
        new_marks = old_marks | entries
        if new_marks != old_marks:
            write_json(self.root / _MARKS_FILE, new_marks)

    def read_config(self) -> dict[str, Any] | None:
        """Returns the saved config, or None if there is none. It refuses a damaged file."""
        saved = self._read_config_file()
        if saved is None:
            return None
        to_folder = references.still_valid(self.marks().get("folder_references", {}), saved)
        return references.put_back(saved, to_folder)

    def read_references(self) -> dict[str, Any]:
        """Returns the saved config's values that followed from other keys, as they were written."""
        saved = self._read_config_file() or {}
        return references.still_valid(self.marks().get("references", {}), saved)

    def _read_config_file(self) -> dict[str, Any] | None:
        file = self.root / "config.yaml"
        if not file.exists():
            return None
        # Earlier releases, which recorded no references, left such a text unquoted.
        loader = _ConfigLoader if "references" in self.marks() else yaml.SafeLoader
        try:
            config = yaml.load(file.read_bytes(), loader)
        except yaml.YAMLError:
            config = None
        if not isinstance(config, dict):
            raise Refused(
                f"{display_path(file)} is damaged.\n"
                "Restore it, or give its checkpoint as ckpt_path with a new run_dir."
            )
        return config

    def write_config(self, raw: dict[str, Any], to_keys: dict[str, Any] | None = None) -> None:
        """Saves a resolved config, whose secrets are masked, as config.yaml.

        `to_keys` are its references to other keys. They and those to this folder go in the marks.
        """
        saved = late.with_folder(raw, secrets.mask(str(self.path)))
        self.mark(
            references=references.record(to_keys or {}, saved),
            folder_references=references.record(references.to_folder(raw), saved),
        )
        text = yaml.dump(saved, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)
        write_text(self.root / "config.yaml", text)

    def read(self, name: str) -> dict[str, Any]:
        """Returns the entries of NAME.json, or none if it is absent or damaged."""
        return read_json(self.root / f"{name}.json")

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Writes NAME.json, with this release's format version."""
        write_json(self.root / f"{name}.json", {"format_version": FORMAT_VERSION, **content})

    def forget(self, name: str) -> None:
        """Deletes NAME.json, if it exists."""
        (self.root / f"{name}.json").unlink(missing_ok=True)


def check_version(version: Any, path: Path | str) -> None:
    """Refuses a file or a folder whose format version this release cannot read."""
    if not isinstance(version, int) or version > SHARDED_FORMAT:
        raise Refused(
            f"{path} has format {version}, which is newer than this release's {SHARDED_FORMAT}.\n"
            "Upgrade trainer_app."
        )


def remove(created: list[Path]) -> None:
    """Removes the folders that were created for a job that never began, given innermost first.

    Nothing else removes a run's folder. The folder stays if it holds more than a start's logs: a
    plan, metrics, a checkpoint, or any unknown file. The outer ones go only if they are empty.
    """
    if not created:
        return
    run_folder, *parents = created
    with suppress(OSError):
        if all(_is_disposable(entry) for entry in run_folder.iterdir()):
            shutil.rmtree(run_folder)
        for parent in parents:
            parent.rmdir()


def _is_hidden_or_slurm_log(entry: Path) -> bool:
    """Slurm writes its log into the folder before the job starts."""
    return entry.name.startswith(".") or entry.match("slurm-*.out")


def _is_foreign(entry: Path) -> bool:
    return not (_is_hidden_or_slurm_log(entry) or entry.name in _ALLOWED_BEFORE_A_RUN)


def _is_disposable(entry: Path) -> bool:
    if _is_hidden_or_slurm_log(entry) or entry.name in _DISPOSABLE:
        return True
    return entry.is_dir() and not any(entry.iterdir())
