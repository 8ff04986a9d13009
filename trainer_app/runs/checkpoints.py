"""The files in checkpoints/: step-N.ckpt for the newest few, and last.ckpt and best.ckpt as further names for them."""

import itertools
import os
import pickletools
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainer_app.errors import Refused
from trainer_app.runs.files import beside, replacing, shown, staged, sync, unused_name
from trainer_app.runs.naming import digest

LAST, BEST = "last.ckpt", "best.ckpt"
SET_ASIDE = "set-aside-"  # begins the name of a folder of checkpoints that the run has left behind
_UNREADABLE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError)
_NUMBERED = re.compile(r"step-(\d+)\.ckpt")


def numbered_name(step: int) -> str:
    return f"step-{step:08d}.ckpt"


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    """The step-N files with their steps, newest first."""
    names = ((_NUMBERED.fullmatch(path.name), path) for path in folder.glob("step-*.ckpt"))
    return sorted(((int(match[1]), path) for match, path in names if match), reverse=True)


def step_of(path: Path) -> int | None:
    """A checkpoint's step, from its name or the start of its pickle, which is not run. None if neither tells."""
    if match := _NUMBERED.fullmatch(path.name):
        return int(match[1])
    with suppress(*_UNREADABLE, StopIteration), zipfile.ZipFile(path) as archive:
        with archive.open(
            next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        ) as pickled:
            values = (
                value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name
            )
            step = next(value for key, value in itertools.pairwise(values) if key == "global_step")
        if isinstance(step, int):
            return step
    return None


def candidates(folder: Path) -> list[Path]:
    """The checkpoints, newest first. Among those of one step, last.ckpt comes first."""
    paths = [folder / LAST, *(path for _, path in _numbered(folder)), folder / BEST]

    def newness(path: Path) -> float:
        step = step_of(path)
        if step is not None:
            return step
        return float("inf") if path.name == LAST else -1

    return sorted(filter(Path.exists, paths), key=newness, reverse=True)


def is_whole(path: Path) -> bool:
    """Checks every record's checksum, which torch.load does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except _UNREADABLE:
        return False


def fingerprint(path: Path) -> str | None:
    """Tells one checkpoint from another by its checksums, without reading the weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            return digest(repr([(record.file_size, record.CRC) for record in archive.infolist()]))
    except (zipfile.BadZipFile, OSError):
        return None


def newest_whole(folder: Path, warn: Callable[[str], None]) -> Path | None:
    """The checkpoint to go on from, or None if there is none. Refuses a folder in which all are damaged."""
    damaged: list[str] = []
    for path in candidates(folder):
        if is_whole(path):
            if damaged:
                warn(
                    f"{' and '.join(damaged)} in {shown(folder)}: damaged. Falling back to {path.name}."
                )
            elif path.name != LAST and (folder / LAST).exists():
                warn(f"{LAST} in {shown(folder)} is older than {path.name}, which is used instead.")
            return path
        damaged.append(path.name)
    if damaged:
        raise Refused(
            f"every checkpoint in {shown(folder)} is damaged ({', '.join(damaged)}).\n"
            "Restore one from a copy, or start again with a new run_dir."
        )
    return None


def _name_too(source: Path, name: Path) -> None:
    """Makes `name` another name for the file, or a copy of it."""
    beside(name).unlink(missing_ok=True)
    try:
        os.link(source, beside(name))
    except OSError:  # a file system without hard links
        with open(source, "rb") as old, replacing(name) as new:
            shutil.copyfileobj(old, new)
    else:
        beside(name).replace(name)


def commit(
    folder: Path, step: int, write: Callable[[IO[bytes]], None], *, best: bool, keep: int
) -> None:
    """Publishes a checkpoint. last.ckpt is at every moment whole, and at least as new as any numbered file."""
    folder.mkdir(exist_ok=True)
    target = folder / numbered_name(step)
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    with staged(target) as file:
        write(file)
    if best:
        _name_too(beside(target), folder / BEST)
    _name_too(beside(target), folder / LAST)
    beside(target).replace(target)
    sync(folder)
    for path in [path for number, path in _numbered(folder) if number <= step][keep:]:
        path.unlink()


def go_on_from(start: Path, step: int, best_step: int | None) -> Path | None:
    """Makes `start` its folder's newest checkpoint, by moving aside all that a later save would overwrite or prune.

    Those are the ones after `step`, whether abandoned by a rewind or damaged, and a best.ckpt that is not the one of
    `best_step`. Returns the folder that they went to, if there were any. If it is cut short, call it again.
    """
    folder = start.parent
    last, best, numbered = folder / LAST, folder / BEST, folder / numbered_name(step)
    if not numbered.exists():
        _name_too(start, numbered)
    left = [path for number, path in _numbered(folder) if number > step]
    if last.exists() and not last.samefile(start):
        left.append(last)
    if best.exists() and (best_step is None or step_of(best) != best_step):
        left.append(best)
    aside = unused_name(folder, SET_ASIDE + "{}")
    for path in left:
        aside.mkdir(exist_ok=True)
        path.rename(aside / path.name)
    if not last.exists():
        _name_too(start if start.exists() else numbered, last)
    if best_step is not None and not best.exists() and (folder / numbered_name(best_step)).exists():
        _name_too(folder / numbered_name(best_step), best)
    sync(folder)
    return aside if left else None
