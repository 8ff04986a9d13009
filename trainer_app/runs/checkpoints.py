"""The files in checkpoints/: step-N.ckpt for the newest few, and last.ckpt and best.ckpt as further names for them."""

import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from trainer_app.errors import Refused
from trainer_app.runs.files import beside, replacing, staged, sync_folder
from trainer_app.runs.naming import digest


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    names = ((re.fullmatch(r"step-(\d+)\.ckpt", path.name), path) for path in folder.glob("step-*.ckpt"))
    return sorted(((int(match[1]), path) for match, path in names if match), reverse=True)


def candidates(folder: Path) -> list[Path]:
    paths = [folder / "last.ckpt", *(path for _, path in _numbered(folder)), folder / "best.ckpt"]
    return [path for path in paths if path.exists()]


def is_whole(path: Path) -> bool:
    """Checks every record's checksum, which torch.load does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        return False


def fingerprint(path: Path) -> str | None:
    """Tells one checkpoint from another by its checksums, without reading the weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            return digest(repr([(record.file_size, record.CRC) for record in archive.infolist()]))
    except (zipfile.BadZipFile, OSError):
        return None


def newest_whole(folder: Path, warn: Callable[[str], None]) -> Path | None:
    damaged: list[str] = []
    for path in candidates(folder):
        if is_whole(path):
            if damaged:
                warn(f"{' and '.join(damaged)} in {folder}: damaged. Falling back to {path.name}.")
            return path
        damaged.append(path.name)
    if damaged:
        raise Refused(
            f"every checkpoint in {folder} is damaged ({', '.join(damaged)}).\n"
            "Restore one from a copy, or start again with a new run_dir."
        )
    return None


def _name_too(source: Path, name: Path) -> None:
    beside(name).unlink(missing_ok=True)
    try:
        os.link(source, beside(name))
    except OSError:  # a file system without hard links
        with open(source, "rb") as old, replacing(name) as new:
            shutil.copyfileobj(old, new)
    else:
        beside(name).replace(name)


def commit(folder: Path, step: int, write: Callable[[IO[bytes]], None], *, best: bool, keep: int) -> None:
    """Publishes a checkpoint. last.ckpt is at every moment whole, and at least as new as any numbered file."""
    folder.mkdir(exist_ok=True)
    target = folder / f"step-{step:08d}.ckpt"
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    with staged(target) as file:
        write(file)
    for name in ["best.ckpt"] * best + ["last.ckpt"]:
        _name_too(beside(target), folder / name)
    beside(target).replace(target)
    sync_folder(folder)
    for path in [path for number, path in _numbered(folder) if number <= step][keep:]:
        path.unlink()
