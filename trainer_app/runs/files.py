"""Writes files so that a crash leaves the old one or the new one, whole."""

import functools
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_OPEN_FILES = Path("/proc/self/fd")

# The folders that this process holds open, by descriptor. A spawned child gets them too.
held_folders: dict[int, Path] = {}


@contextmanager
def holding(folder: Path) -> Iterator[int]:
    """Keeps a folder open during the block, and yields its descriptor for `held_path`."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    held_folders[descriptor] = folder.absolute()
    try:
        yield descriptor
    finally:
        del held_folders[descriptor]
        os.close(descriptor)


@functools.cache
def has_proc() -> bool:
    """Returns whether Linux's /proc is there."""
    return sys.platform == "linux" and _OPEN_FILES.is_dir()


def held_path(descriptor: int) -> Path:
    """Returns a path to an open folder that stays valid when the folder is renamed.

    It works in this process and in its children. Without /proc, it is the folder's first path.
    """
    if not has_proc():
        return held_folders[descriptor]
    return _OPEN_FILES / str(descriptor)


def display_path(path: Path) -> str:
    """Returns a path as the user knows it, where it may go through `held_path`."""
    if not path.is_relative_to(_OPEN_FILES):
        return str(path)
    descriptor, *inner_parts = path.relative_to(_OPEN_FILES).parts
    real_path = (_OPEN_FILES / descriptor).readlink().joinpath(*inner_parts)
    # Unlike getcwd, this also answers in a folder that has been deleted.
    working_folder = Path("/proc/self/cwd").readlink()
    if real_path.is_relative_to(working_folder):
        return str(real_path.relative_to(working_folder))
    return str(real_path)


def unused_name(folder: Path, pattern: str) -> Path:
    """Returns the first path that does not exist, with 1, 2, 3... for the `{}` in `pattern`."""
    number = 1
    while (folder / pattern.format(number)).exists():
        number += 1
    return folder / pattern.format(number)


def staging_path(path: Path) -> Path:
    """Returns where a file is written before it is renamed to `path`.

    That is on the same file system, under a name that no reader takes for the file.
    """
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    """Writes a file, or a folder's list of names, through to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Opens `staging_path(path)`, and writes it through to the disk, or removes it on an error."""
    temporary = staging_path(path)
    temporary.unlink(missing_ok=True)  # A leftover may be a hard link to a good file.
    try:
        with open(temporary, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


@contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Opens a file that atomically replaces `path` when the block ends without an error."""
    with staged(path, mode, **options) as file:
        yield file
    staging_path(path).replace(path)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    """Atomically replaces a file with this text, in UTF-8."""
    with replacing(path, "w", encoding="utf-8") as file:
        file.write(text)


def write_json(path: Path, content: Any) -> None:
    """Atomically replaces a file with JSON. NaN and infinity, which JSON lacks, become null."""
    write_text(path, json.dumps(_null_if_not_finite(content), indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the mapping in a JSON file, or an empty one if the file is absent or damaged.

    That loses nothing, because the next start writes again all that these files hold.
    """
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(content, dict):
        return {}
    return content


def _null_if_not_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
