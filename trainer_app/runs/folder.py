"""A run's folder, and the files that describe the run."""

import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from trainer_app.errors import Refused
from trainer_app.plan.plan import FORMAT_VERSION
from trainer_app.runs import lock
from trainer_app.runs.files import held_path, read_json, shown, write_json, write_text

__all__ = ["FORMAT_VERSION", "RunFolder", "remove"]
_MARK = ".run.json"
# All that a start makes before it has passed its checks, besides hidden files and a scheduler's log.
_DISPOSABLE = ("logs", "wandb", "tensorboard")


@dataclass(frozen=True)
class RunFolder:
    """`path` is the name that the user knows. Files are read and written under `root`.

    A job gives the `descriptor` of the folder that it has locked. Its files then follow that folder if it is renamed,
    and never land in another that has taken the name.
    """

    path: Path
    descriptor: int | None = None

    @property
    def root(self) -> Path:
        return self.path if self.descriptor is None else held_path(self.descriptor)

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.csv"

    @property
    def predictions(self) -> Path:
        return self.root / "predictions"

    def is_in_place(self) -> bool:
        """Whether `path` still leads to the folder that was locked."""
        try:
            return self.descriptor is None or os.path.samestat(
                os.fstat(self.descriptor), self.path.stat()
            )
        except OSError:
            return False

    def location(self) -> Path:
        """Where the folder is now."""
        return self.path if self.is_in_place() else Path(shown(self.root))

    def displacement(self) -> str | None:
        """The message for a folder that was renamed or deleted under its job. None while it is in place."""
        if self.is_in_place():
            return None
        if not self.location().exists():
            return f"{self.path} was deleted while its job was running.\nStart the run again, or restore a copy."
        return (
            f"{self.path} was moved to {self.location()} while its job was running.\n"
            "Its files went with it: give that folder as run_dir to continue."
        )

    def check(self) -> None:
        """Refuses, and touches nothing, unless the folder is absent, empty, or a run that this release can read."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise Refused(
                f"run_dir={self.path} is a file.\nGive a folder; a checkpoint goes in ckpt_path."
            )
        versions = [
            read_json(self.path / name).get("format_version")
            for name in (_MARK, "plan.json", "result.json")
        ]
        for version in filter(None, versions):
            check_version(version, self.path)
        # Schedulers write their own logs here before we start, and other nodes may have made logs/.
        ours = ("logs", "predictions", "lost+found")
        foreign = sorted(
            entry.name
            for entry in self.path.iterdir()
            if not (entry.name.startswith(".") or entry.name in ours or entry.match("slurm-*.out"))
        )
        if foreign and not any(versions) and not (self.path / lock.NAME).exists():
            raise Refused(
                f"run_dir={self.path} holds other files ({', '.join(foreign[:3])}) and is not a run.\n"
                "Give a new or empty folder, or that of the run to continue."
            )

    def identity(self) -> str:
        """A name for the run that lasts across restarts and moves. The first call marks the folder as a run."""
        if "id" not in self.marks():
            self.mark(format_version=FORMAT_VERSION, id=uuid.uuid4().hex[:16])
        return str(self.marks()["id"])

    def marks(self) -> dict[str, Any]:
        """What the folder remembers of itself: see `runs.start` for the entries beyond its id and format."""
        return read_json(self.root / _MARK)

    def mark(self, **entries: Any) -> None:
        old = self.marks()
        if old | entries != old:
            write_json(self.root / _MARK, old | entries)

    def read_config(self) -> dict[str, Any] | None:
        file = self.root / "config.yaml"
        if not file.exists():
            return None
        with suppress(yaml.YAMLError):
            if isinstance(config := yaml.safe_load(file.read_bytes()), dict):
                return config
        raise Refused(
            f"{shown(file)} is damaged.\nRestore it, or give its checkpoint as ckpt_path with a new run_dir."
        )

    def write_config(self, raw: dict[str, Any]) -> None:
        write_text(
            self.root / "config.yaml", yaml.safe_dump(raw, sort_keys=False, allow_unicode=True)
        )

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.root / f"{name}.json")

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.root / f"{name}.json", {"format_version": FORMAT_VERSION, **content})

    def forget(self, name: str) -> None:
        (self.root / f"{name}.json").unlink(missing_ok=True)


def check_version(version: Any, path: Path | str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise Refused(
            f"{path} has format {version}, which is newer than this release's {FORMAT_VERSION}.\nUpgrade trainer_app."
        )


def remove(made: list[Path]) -> None:
    """Takes back the folders that were made for a job that never began, innermost first.

    Nothing else removes a run's folder. It leaves one alone that holds more than a start's logs: a plan, history, a
    checkpoint, or any file that it does not know. The outer ones go only if they are empty.
    """
    with suppress(OSError):
        if made and all(map(_is_disposable, made[0].iterdir())):
            shutil.rmtree(made[0])
        for parent in made[1:]:
            parent.rmdir()


def _is_disposable(entry: Path) -> bool:
    if entry.name.startswith(".") or entry.name in _DISPOSABLE or entry.match("slurm-*.out"):
        return True
    return entry.is_dir() and not any(entry.iterdir())
