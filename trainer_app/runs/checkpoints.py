"""The files in checkpoints/, and the choice of the one that a run goes on from.

The newest few checkpoints are called step-N.ckpt. last.ckpt and best.ckpt are hard links to such
files, or copies where the file system has no hard links. A sharded checkpoint has the same name,
but is a folder, whose files are linked one by one.
"""

import itertools
import math
import pickletools
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from trainer_app.errors import Refused
from trainer_app.runs import links, manifest
from trainer_app.runs.files import display_path, staged, staging_path, sync, unused_name
from trainer_app.runs.naming import digest

LAST = "last.ckpt"
BEST = "best.ckpt"
SET_ASIDE = "set-aside-"  # Begins the name of a folder of checkpoints that the run has left behind.
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError)
_NUMBERED_NAME = re.compile(r"step-(\d+)\.ckpt")


def numbered_name(step: int) -> str:
    """Returns the file name of a step's checkpoint."""
    return f"step-{step:08d}.ckpt"


def step_of(path: Path) -> int | None:
    """Returns a checkpoint's step, from its name or else its content. None if neither tells."""
    if match := _NUMBERED_NAME.fullmatch(path.name):
        return int(match[1])
    try:
        step = _read_global_step(path)
    except (*_READ_ERRORS, manifest.Damaged):
        return None
    if isinstance(step, int):
        return step
    return None


def is_whole(path: Path) -> bool:
    """Returns whether every record has the right checksum, which torch.load does not check."""
    if path.is_dir():
        return manifest.find_damage(path) is None
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except _READ_ERRORS:
        return False


def fingerprint(path: Path) -> str | None:
    """Returns a hash that tells one checkpoint from another, without reading the weights."""
    try:
        if path.is_dir():
            return manifest.Manifest.read(path).fingerprint()
        with zipfile.ZipFile(path) as archive:
            checksums = [(record.file_size, record.CRC) for record in archive.infolist()]
    except (zipfile.BadZipFile, OSError, manifest.Damaged):
        return None
    return digest(repr(checksums))


def candidates(folder: Path) -> list[Path]:
    """Returns the checkpoints, newest first. Among those of one step, last.ckpt comes first."""
    numbered = [path for _, path in _numbered_files(folder)]
    paths = [path for path in (folder / LAST, *numbered, folder / BEST) if path.exists()]
    return sorted(paths, key=_step_for_sorting, reverse=True)


def newest_whole(folder: Path, warn: Callable[[str], None]) -> Path | None:
    """Returns the checkpoint to go on from, or None if the folder has none.

    It refuses a folder in which all are damaged.
    """
    damaged: list[str] = []
    for path in candidates(folder):
        if not is_whole(path):
            damaged.append(path.name)
            continue
        if damaged:
            names = " and ".join(damaged)
            warn(f"{names} in {display_path(folder)}: damaged. Falling back to {path.name}.")
        elif path.name != LAST and (folder / LAST).exists():
            where = display_path(folder)
            warn(f"{LAST} in {where} is older than {path.name}, which is used instead.")
        return path
    if damaged:
        raise Refused(
            f"every checkpoint in {display_path(folder)} is damaged ({', '.join(damaged)}).\n"
            "Restore one from a copy, or start again with a new run_dir."
        )
    return None


def commit(
    folder: Path, step: int, write: Callable[[IO[bytes]], None], *, best: bool, keep: int
) -> None:
    """Writes a step's checkpoint as one file, with `write`, and publishes it."""
    folder.mkdir(exist_ok=True)
    remove_leftovers(folder)
    target = folder / numbered_name(step)
    with staged(target) as file:
        write(file)
    publish(staging_path(target), step, best=best, keep=keep)


def remove_leftovers(folder: Path) -> None:
    """Deletes what saves have left behind that were cut short."""
    for leftover in folder.glob(".*.partial"):
        links.discard(leftover)


def publish(new: Path, step: int, *, best: bool, keep: int) -> None:
    """Gives a whole checkpoint its names, and keeps only the newest `keep`.

    `new` is its temporary name in checkpoints/. At every moment last.ckpt is whole, and at least as
    new as any numbered checkpoint, except in the first save after a change of format.
    """
    folder = new.parent
    target = folder / numbered_name(step)
    other_names = [folder / LAST]
    if best:
        other_names.insert(0, folder / BEST)

    if all(links.is_atomic(new, name) for name in [*other_names, target]):
        for name in other_names:
            links.link_or_copy(new, name)
        links.move(new, target)
    else:  # A name will be absent for a moment. After a kill, `resume_from` makes it from `target`.
        links.move(new, target)
        sync(folder)
        for name in other_names:
            links.link_or_copy(target, name)
    sync(folder)

    up_to_this_step = [path for file_step, path in _numbered_files(folder) if file_step <= step]
    for path in up_to_this_step[keep:]:
        links.delete(path)


def resume_from(start: Path, step: int, best_step: int | None) -> Path | None:
    """Makes `start`, the checkpoint of `step`, the newest one in its folder.

    It moves aside all that a later save would overwrite or prune. Those are the checkpoints after
    `step`, whether abandoned by a rewind or damaged, and a best.ckpt that is not the one of
    `best_step`. A sharded checkpoint that has lost a file under one name gets it back from
    another. If it is cut short, call it again.

    Returns:
        The folder that they went to, or None if there were none.
    """
    folder = start.parent
    numbered = folder / numbered_name(step)
    if _needs_making(numbered):
        links.link_or_copy(start, numbered)

    set_aside_folder = _set_aside(folder, _abandoned_files(start, step, best_step))

    if not start.exists():  # It was a best.ckpt that has just been set aside.
        start = numbered
    if not (folder / LAST).exists():
        links.link_or_copy(start, folder / LAST)
    if best_step is not None and _needs_making(folder / BEST):
        numbered_best = folder / numbered_name(best_step)
        if numbered_best.is_file() or is_whole(numbered_best):
            links.link_or_copy(numbered_best, folder / BEST)
    sync(folder)
    return set_aside_folder


def _needs_making(path: Path) -> bool:
    return not path.exists() or manifest.is_incomplete(path)


def _abandoned_files(start: Path, step: int, best_step: int | None) -> list[Path]:
    """Returns the checkpoints that do not belong to a run that goes on from `start`."""
    folder = start.parent
    abandoned = [path for file_step, path in _numbered_files(folder) if file_step > step]
    last = folder / LAST
    if last.exists() and not links.are_linked(start, last):
        abandoned.append(last)
    best = folder / BEST
    if best.exists() and (best_step is None or step_of(best) != best_step):
        abandoned.append(best)
    return abandoned


def _set_aside(folder: Path, paths: list[Path]) -> Path | None:
    """Moves files to a new subfolder, and returns it. With no files it makes none."""
    if not paths:
        return None
    subfolder = unused_name(folder, SET_ASIDE + "{}")
    subfolder.mkdir(exist_ok=True)
    for path in paths:
        path.rename(subfolder / path.name)
    return subfolder


def _numbered_files(folder: Path) -> list[tuple[int, Path]]:
    """Returns the step and the path of each step-N.ckpt, newest first."""
    files = []
    for path in folder.glob("step-*.ckpt"):
        if match := _NUMBERED_NAME.fullmatch(path.name):
            files.append((int(match[1]), path))
    return sorted(files, reverse=True)


def _step_for_sorting(path: Path) -> float:
    """Returns the step. An unreadable last.ckpt sorts first, so that its damage is reported."""
    step = step_of(path)
    if step is not None:
        return step
    if path.name == LAST:
        return math.inf
    return -1


def _read_global_step(path: Path) -> Any:
    """Returns the manifest's step, or what follows "global_step" in a pickle that is not run."""
    if path.is_dir():
        return manifest.Manifest.read(path).global_step
    with zipfile.ZipFile(path) as archive:
        pickle_names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not pickle_names:
            return None
        with archive.open(pickle_names[0]) as pickled:
            # The PUT opcodes only number the objects, and stand between a key and its value.
            operations = pickletools.genops(pickled)
            values = (value for opcode, value, _ in operations if "PUT" not in opcode.name)
            for key, value in itertools.pairwise(values):
                if key == "global_step":
                    return value
    return None
