"""Gives a checkpoint another name, moves it or deletes it, whether it is a file or a folder.

A name holds a whole checkpoint at every moment, the old one or the new. The exception is a file
that replaces a folder, or the reverse: then the name is absent between two renames.
"""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from trainer_app.runs import manifest
from trainer_app.runs.files import replacing, staging_path, sync


def is_atomic(source: Path, target: Path) -> bool:
    """Returns whether `source` can take the place of `target` at one stroke."""
    return not os.path.lexists(target) or source.is_dir() == _is_real_folder(target)


def link_or_copy(source: Path, target: Path) -> None:
    """Makes `target` the same checkpoint as `source`: by hard links, or else by copies."""
    if source.is_dir() and _is_real_folder(target):
        _link_files(source, target)
        return
    staged = staging_path(target)
    discard(staged)
    if source.is_dir():
        staged.mkdir()
        _link_files(source, staged)
        move(staged, target)
    elif _is_real_folder(target):
        _link_or_copy_file(source, staged)
        move(staged, target)
    else:
        _link_or_copy_file(source, target)


def move(source: Path, target: Path) -> None:
    """Renames a checkpoint, in place of any that has the name."""
    if source.is_dir() and _is_real_folder(target):
        _link_files(source, target)
        discard(source)
    elif is_atomic(source, target):
        source.replace(target)
    else:
        old = _hide(target)
        source.rename(target)
        discard(old)


def delete(path: Path) -> None:
    """Deletes a checkpoint. A kill leaves no half of a folder under its name."""
    if _is_real_folder(path):
        discard(_hide(path))
    else:
        path.unlink()


def discard(path: Path) -> None:
    """Deletes a temporary file or folder, if it exists."""
    if _is_real_folder(path):
        with suppress(OSError):  # A read-only folder would keep its files.
            path.chmod(stat.S_IRWXU)
        # NFS keeps the folder while a reader has one of its files open. A later save tries again.
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def are_linked(first: Path, second: Path) -> bool:
    """Returns whether `second` is the very checkpoint that `first` is, and not a copy of it."""
    if not first.is_dir() or not second.is_dir():
        return first.samefile(second)
    try:
        names = [manifest.NAME, *_listed_files(first)]
        return all((first / name).samefile(second / name) for name in names)
    except (manifest.Damaged, FileNotFoundError):
        return False


def _listed_files(folder: Path) -> set[str]:
    return {file.name for file in manifest.Manifest.read(folder).files.values()}


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _hide(path: Path) -> Path:
    """Renames a checkpoint to a name that marks it as a leftover, and returns that."""
    hidden = staging_path(path.with_name(f"{path.name}.{os.urandom(4).hex()}"))
    path.rename(hidden)
    return hidden


def _link_files(source: Path, target: Path) -> None:
    """Turns the folder `target` into the checkpoint `source`. Its manifest changes last."""
    names = _listed_files(source)
    for name in names:
        _link_or_copy_file(source / name, target / name)
    sync(target)
    _link_or_copy_file(source / manifest.NAME, target / manifest.NAME)
    sync(target)
    for old in [*manifest.data_files(target), *target.glob(".*.partial")]:
        if old.name not in names:
            old.unlink()


def _link_or_copy_file(source: Path, target: Path) -> None:
    link = staging_path(target)
    link.unlink(missing_ok=True)
    try:
        os.link(source, link)
    except OSError:  # The file system has no hard links.
        with open(source, "rb") as source_file, replacing(target) as target_file:
            shutil.copyfileobj(source_file, target_file)
    else:
        link.replace(target)
