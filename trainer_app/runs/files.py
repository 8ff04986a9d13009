"""Writing files so that a crash leaves the old one or the new one, whole."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def beside(path: Path) -> Path:
    """Where a file is staged: on its own file system, under a name that no reader takes for it."""
    return path.with_name(f".{path.name}.partial")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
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
    sync_folder(path.parent)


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
