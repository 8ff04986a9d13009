"""A run's folder, and the files that describe the run."""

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
from trainer_app.runs.files import read_json, write_json, write_text

__all__ = ["FORMAT_VERSION", "RunFolder", "remove"]
_MARK = ".run.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    def check(self) -> None:
        """Refuses, and touches nothing, unless the folder is absent, empty, or a run that this release can read."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise Refused(f"run_dir={self.path} is a file.\nGive a folder; a checkpoint goes in ckpt_path.")
        versions = [read_json(self.path / name).get("format_version") for name in (_MARK, "plan.json", "result.json")]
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
        mark = read_json(self.path / _MARK)
        if "id" not in mark:
            mark = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:16]}
            write_json(self.path / _MARK, mark)
        return str(mark["id"])

    def read_config(self) -> dict[str, Any] | None:
        file = self.path / "config.yaml"
        if not file.exists():
            return None
        with suppress(yaml.YAMLError):
            if isinstance(config := yaml.safe_load(file.read_bytes()), dict):
                return config
        raise Refused(f"{file} is damaged.\nRestore it, or give its checkpoint as ckpt_path with a new run_dir.")

    def write_config(self, raw: dict[str, Any]) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(raw, sort_keys=False, allow_unicode=True))

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.path / f"{name}.json")

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / f"{name}.json", {"format_version": FORMAT_VERSION, **content})

    def forget(self, name: str) -> None:
        (self.path / f"{name}.json").unlink(missing_ok=True)


def check_version(version: Any, path: Path | str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise Refused(
            f"{path} has format {version}, which is newer than this release's {FORMAT_VERSION}.\nUpgrade trainer_app."
        )


def remove(made: list[Path]) -> None:
    """Takes back the folders made for a run that was refused. The outer ones go only if they are empty."""
    if made:
        shutil.rmtree(made[0], ignore_errors=True)
    for parent in made[1:]:
        with suppress(OSError):
            parent.rmdir()
