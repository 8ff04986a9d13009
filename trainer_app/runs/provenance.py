"""Records in provenance.json which command, code and packages each start of a run had."""

import hashlib
import importlib.metadata
import os
import platform
import re
import site
import sys
import sysconfig
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from trainer_app.config import secrets
from trainer_app.phrases import listed
from trainer_app.runs import git
from trainer_app.runs.files import replacing
from trainer_app.runs.folder import RunFolder

Start = dict[str, Any]

_MAX_LISTED = 5
_NAME_AND_VERSION = re.compile(r"Metadata-Version: \S+\nName: (\S+)\nVersion: (\S+)\n")


def record(folder: RunFolder, command: str, hosts: list[str], step: int) -> str | None:
    """Adds this process's start. Returns a notice if it goes on with other code than the last."""
    files = _users_files()
    state = git.read_state(files.values())
    start: Start = {
        "step": step,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": command,
        "directory": os.getcwd(),
        "hosts": hosts,
        "git": None,
        "patch": None,
        "code": _hashes(files),
        "packages": _packages(),
    }
    if state:
        start["git"] = {"commit": state.commit, "dirty": state.dirty}
        start["patch"] = _write_patch(folder, state)
    start = secrets.mask(start)

    earlier = folder.read("provenance").get("starts", [])
    folder.write("provenance", {"starts": [*earlier, start]})
    # After a rewind, the starts that came later have had no part in the weights.
    before = [each for each in earlier if each.get("step", 0) < step]
    if before and (changes := _changes(before[-1], start)):
        return (
            f"the run goes on with other code than at its last start: {'; '.join(changes)}.\n"
            f"{folder.path / 'provenance.json'} has both."
        )
    return None


def _users_files() -> dict[str, Path]:
    """Returns the source files of the imported modules that are no installed package, by module."""
    installed = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parent.parent),
    ]
    prefixes = tuple(os.path.join(folder, "") for folder in installed)
    files = {}
    for name, module in list(sys.modules.items()):
        # Not getattr, which would make a lazy module import itself.
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_source = file.endswith(".py") and os.path.isabs(file)
        if is_source and not file.startswith(prefixes) and "site-packages" not in file:
            files[name] = Path(file).resolve()
    return files


def _hashes(files: dict[str, Path]) -> dict[str, str]:
    hashes = {}
    for name, file in sorted(files.items()):
        with suppress(OSError):
            hashes[name] = hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return hashes


def _packages() -> dict[str, str]:
    """Returns the version of Python and of each installed package. The first on the path counts."""
    versions = {"python": platform.python_version()}
    for distribution in importlib.metadata.distributions():
        name, version = _name_and_version(distribution)
        if name:
            versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


def _name_and_version(distribution: importlib.metadata.Distribution) -> tuple[str, str]:
    """Returns them from a package's metadata, which nearly always begins with them.

    Parsing all of it, with each package's README, takes six times as long.
    """
    if match := _NAME_AND_VERSION.match(distribution.read_text("METADATA") or ""):
        return match[1], match[2]
    metadata: Any = distribution.metadata or {}
    return metadata.get("Name"), metadata.get("Version")


def _write_patch(folder: RunFolder, state: git.GitState) -> str | None:
    """Writes the uncommitted changes, and returns the file's name. Equal changes share a file."""
    text = "".join(f"Changed, but too large to include: {name}\n" for name in state.too_large)
    content = secrets.mask(text + state.patch).encode(errors="surrogateescape")
    if not content:
        return None
    name = f"provenance-{hashlib.sha256(content).hexdigest()[:8]}.patch"
    with replacing(folder.root / name) as file:
        file.write(content)
    return name


def _changes(old: Start, new: Start) -> list[str]:
    """Returns the ways in which two starts differ in their code and their packages."""
    changes = []
    modules = _changed_names(old.get("code", {}), new["code"])
    if modules:
        changes.append(f"changed: {listed(modules, _MAX_LISTED)}")

    old_commit = (old.get("git") or {}).get("commit")
    new_commit = (new["git"] or {}).get("commit")
    if old_commit and new_commit:
        if old_commit != new_commit:
            changes.append(f"the commit was {old_commit[:10]} and is now {new_commit[:10]}")
        elif old.get("patch") != new["patch"] and not modules:
            changes.append("the uncommitted changes differ")

    old_versions = old.get("packages", {})
    packages = _changed_names(old_versions, new["packages"])
    packages.sort(key=lambda name: "torch" not in name)
    versions = [f"{name} {old_versions[name]} is now {new['packages'][name]}" for name in packages]
    if versions:
        changes.append(listed(versions, _MAX_LISTED))
    return changes


def _changed_names(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [name for name, value in new.items() if old.get(name, value) != value]
