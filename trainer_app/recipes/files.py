"""Finding the files under `data.path`, in an order that is the same on every machine."""

import os
from collections.abc import Iterator

from trainer_app.errors import Refused


def locate(path: str | os.PathLike[str]) -> str:
    """The absolute form of `data.path`, which exists."""
    expanded = os.path.expanduser(str(path))
    if not os.path.exists(expanded):
        where = "" if os.path.isabs(expanded) else f" in {os.getcwd()}"
        raise Refused(
            f"data.path={path} does not exist{where}.\nCorrect it, or leave it out for the built-in data."
        )
    if not (os.path.isfile(expanded) or os.path.isdir(expanded)):
        raise Refused(
            f"data.path={path} is a pipe or a device, but samples are read in any order.\nSave it to a file."
        )
    return os.path.abspath(expanded)


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without the hidden ones and what macOS adds to archives."""
    try:
        with os.scandir(folder) as entries:
            visible = [
                entry
                for entry in entries
                if not entry.name.startswith(".") and entry.name != "__MACOSX"
            ]
    except OSError as error:
        raise Refused(f"data.path: cannot list {folder}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)


def walk(path: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The file `path`, or every visible file below the folder `path`. Links are followed, but not in circles."""
    if not os.path.isdir(path):
        yield _readable(path)
        return
    real = os.path.realpath(path)
    if real in above:
        return
    for entry in visible_entries(path):
        if entry.is_dir():
            yield from walk(entry.path, above | {real})
        elif entry.is_file() or not os.path.exists(entry.path):
            yield _readable(entry.path)


def _readable(file: str) -> str:
    if not os.access(file, os.R_OK):
        raise Refused(
            f"data.path: cannot read {file}.\nCheck its permissions and, if it is a link, its target."
        )
    return file
