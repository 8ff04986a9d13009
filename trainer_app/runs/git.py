"""Asks git for the state of the repository that holds the current directory."""

import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_TIMEOUT = 30  # seconds for one call
# Whatever the user's settings, `git apply` must be able to read the patch.
_DIFF = (
    *("diff", "--binary", "--unified=3", "--src-prefix=a/", "--dst-prefix=b/"),
    *("--no-color", "--no-ext-diff", "--no-textconv"),
)
_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class GitState:
    """A repository's commit, and how its working tree differs from that."""

    commit: str | None  # None before the first commit
    dirty: bool
    patch: str
    too_large: list[str]  # changed files that the patch leaves out


def read_state(used_files: Iterable[Path]) -> GitState | None:
    """Returns the state, or None outside a repository and where git is missing or too slow.

    A file that git does not track counts as a change only if it is among `used_files`. Others
    may be data, or the output of runs.
    """
    try:
        return _read_state(used_files)
    except (OSError, subprocess.TimeoutExpired):
        return None


def _read_state(used_files: Iterable[Path]) -> GitState | None:
    top = _git(Path(), "rev-parse", "--show-toplevel").removesuffix("\n")
    if not top:
        return None
    root = Path(top)
    commit = _git(root, "rev-parse", "--verify", "--quiet", "HEAD").strip()
    if not commit:
        return GitState(None, dirty=True, patch="", too_large=[])

    changed = _names(_git(root, "diff", "--name-only", "--no-renames", "-z", "HEAD", "--"))
    large_before = _large_in_commit(root) if changed else set()
    too_large = [name for name in changed if name in large_before or _is_too_large(root / name)]
    exclusions = [f":(exclude,literal){name}" for name in too_large]
    patch = ""
    if changed:
        patch = _git(root, *_DIFF, "HEAD", "--", ".", *exclusions)

    untracked = []
    inside = [f":(literal){file}" for file in used_files if file.is_relative_to(root)]
    if inside:
        listing = _git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *inside)
        untracked = _names(listing)
    for name in untracked:
        patch += _git(root, *_DIFF, "--no-index", "--", "/dev/null", name)
    return GitState(commit, bool(changed or untracked), patch, too_large)


def _git(folder: Path, *arguments: str) -> str:
    """Returns what a git command prints, which is nothing if it fails."""
    done = subprocess.run(
        ["git", "--no-optional-locks", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_TIMEOUT,
        check=False,
    )
    return done.stdout.decode(errors="surrogateescape")


def _names(listing: str) -> list[str]:
    return [name for name in listing.split("\0") if name]


def _large_in_commit(root: Path) -> set[str]:
    """Returns the files that a patch would hold whole once they are deleted or emptied."""
    large = set()
    for entry in _names(_git(root, "ls-tree", "-r", "--long", "-z", "HEAD")):
        details, _, name = entry.partition("\t")
        size = details.split()[-1]  # "-" for a submodule
        if size.isdecimal() and int(size) > _MAX_FILE_BYTES:
            large.add(name)
    return large


def _is_too_large(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > _MAX_FILE_BYTES
