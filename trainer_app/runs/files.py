"""Writing files so that a crash leaves the old one or the new one, whole."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_OPEN_FILES = Path("/proc/self/fd")


def held_path(descriptor: int) -> Path:
    """A path that leads to an open folder, in this process and its forks, whatever the folder is called by then."""
    return _OPEN_FILES / str(descriptor)


def shown(path: Path) -> str:
    """A path as the user knows it, where it may go through `held_path`."""
    if not path.is_relative_to(_OPEN_FILES):
        return str(path)
    descriptor, *inside = path.relative_to(_OPEN_FILES).parts
    real = (_OPEN_FILES / descriptor).readlink().joinpath(*inside)
    here = Path("/proc/self/cwd").readlink()  # unlike getcwd, it also answers in a deleted folder
    return str(real.relative_to(here) if real.is_relative_to(here) else real)


def unused_name(folder: Path, pattern: str) -> Path:
    """The first path in the folder that does not exist, with 1, 2, 3... for the `{}` in `pattern`."""
    paths = (folder / pattern.format(number) for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def beside(path: Path) -> Path:
    """Where a file is staged: on its own file system, under a name that no reader takes for it."""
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
    """Writes `beside(path)` through to the disk, and removes it if that fails."""
    beside(path).unlink(missing_ok=True)  # a leftover may be a link to a good file
    try:
        with open(beside(path), mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        beside(path).unlink(missing_ok=True)
        raise


@contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    with staged(path, mode, **options) as file:
        yield file
    beside(path).replace(path)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path, "w", encoding="utf-8") as file:
        file.write(text)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(_strict(content), indent=2) + "\n")


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> dict[str, Any]:
    """Empty where the file is absent or damaged: all that these files hold is written again by the next start."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
