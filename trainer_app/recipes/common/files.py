"""Finds the files under `data.path`, in an order that is the same on every machine."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainer_app.errors import Refused

SHARD_SUFFIXES = (".bin", ".npy")


class FileVersion(NamedTuple):
    """A file, and what changes when it is edited or replaced."""

    file: str
    size: int
    modified_ns: int
    changed_ns: int  # which, unlike the other time, a copy cannot carry over


def version_of(file: str) -> FileVersion:
    """Returns the version that a file has now."""
    status = os.stat(file)
    return FileVersion(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def locate(path: str | os.PathLike[str], key: str = "data.path", has_default: bool = True) -> str:
    """Returns `path` as an absolute path, and refuses it unless it is a file or a folder.

    `key` holds the path in the config. `has_default` says that there is built-in data without it.
    """
    if isinstance(path, Mapping):
        raise Refused(
            f"{key} is a mixture of sources, which only data=tokens takes.\n"
            "Add data=tokens, or give one file or folder."
        )
    expanded = os.path.expanduser(str(path))
    if not os.path.exists(expanded):
        where = ""
        if not os.path.isabs(expanded):
            where = f" in {os.getcwd()}"
        fix = "Correct it."
        if has_default:
            fix = "Correct it, or leave it out for the built-in data."
        raise Refused(f"{key}={path} does not exist{where}.\n{fix}")
    if not (os.path.isfile(expanded) or os.path.isdir(expanded)):
        raise Refused(
            f"{key}={path} is a pipe or a device, but samples are read in any order.\n"
            "Save it to a file."
        )
    return os.path.abspath(expanded)


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """Returns a folder's entries by name, without hidden ones and what macOS adds to archives."""
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not _is_hidden(entry.name)]
    except OSError as error:
        raise Refused(f"data.path: cannot list {folder}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)


def walk(path: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields the file `path`, or every visible file below the folder `path`.

    Links are followed, but not in circles: `above` holds the real paths of the enclosing folders.
    """
    if not os.path.isdir(path):
        _check_readable(path)
        yield path
        return
    real_path = os.path.realpath(path)
    if real_path in above:
        return
    for entry in visible_entries(path):
        if entry.is_dir():
            yield from walk(entry.path, above | {real_path})
        elif entry.is_file() or _is_broken_link(entry.path):
            _check_readable(entry.path)
            yield entry.path


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_broken_link(entry_path: str) -> bool:
    return not os.path.exists(entry_path)


def _check_readable(file: str) -> None:
    if not os.access(file, os.R_OK):
        raise Refused(
            f"data.path: cannot read {file}.\n"
            "Check its permissions and, if it is a link, its target."
        )
