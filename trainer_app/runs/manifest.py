"""The manifest of a sharded checkpoint, which lists its files with their sizes and checksums.

The names of those files are new at each save. So a folder turns from one checkpoint into another
at one stroke, when its manifest is replaced. docs/sharded-checkpoints.md has the format.
"""

import json
import os
import re
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainer_app.runs.files import write_text
from trainer_app.runs.naming import digest

NAME = "manifest.json"
SHARDED_FORMAT = 2
TREE = "tree"
OBJECTS = "objects"

_DATA_FILE = re.compile(r"(shard-\d+|tree|objects)\.[0-9a-f]+\.(safetensors|json|pt)")
_BLOCK_BYTES = 2**20
_CHECKING_THREADS = 8


class Damaged(Exception):
    """A sharded checkpoint is not whole. The text says how, such as "manifest.json is missing"."""


@dataclass(frozen=True)
class FileRecord:
    """What the manifest says of one file."""

    name: str
    size: int
    crc32: int


def shard_role(rank: int) -> str:
    """Returns the key of a rank's file in the manifest."""
    return f"shard-{rank:05d}"


def file_name(role: str, save_id: str) -> str:
    """Returns the name of a file. `save_id` is hexadecimal, and tells one save from another."""
    suffix = {TREE: "json", OBJECTS: "pt"}.get(role, "safetensors")
    return f"{role}.{save_id}.{suffix}"


def data_files(folder: Path) -> list[Path]:
    """Returns the files that have such a name, whether or not the manifest lists them."""
    return sorted(path for path in folder.iterdir() if _DATA_FILE.fullmatch(path.name))


def is_part(path: Path) -> bool:
    """Returns whether the path is one of the files in the folder of such a checkpoint."""
    has_such_a_name = path.name == NAME or _DATA_FILE.fullmatch(path.name)
    return bool(has_such_a_name) and is_sharded(path.parent)


def is_sharded(path: Path) -> bool:
    """Returns whether the path is the folder of such a checkpoint, whole or not."""
    if not path.is_dir():
        return False
    return (path / NAME).exists() or bool(data_files(path))


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json. `files` is by role: TREE, OBJECTS or a `shard_role`."""

    global_step: int | None
    files: dict[str, FileRecord]
    format_version: int = SHARDED_FORMAT

    def write(self, folder: Path) -> None:
        """Writes the file, through to the disk."""
        content = asdict(self)
        content["crc32"] = _checksum(content)
        write_text(folder / NAME, json.dumps(content, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Returns the folder's manifest, or raises `Damaged`.

        The checksum covers the values, since Git or an editor may have changed the line ends.
        """
        try:
            text = (folder / NAME).read_bytes()
        except OSError as error:
            raise _cannot_open(NAME, error) from None
        try:
            content = json.loads(text)
            if content.pop("crc32") != _checksum(content):
                raise Damaged(f"{NAME} has the wrong checksum")
            files = {role: _record(entry) for role, entry in content["files"].items()}
            return cls(content["global_step"], files, content["format_version"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{NAME} cannot be parsed") from None

    def fingerprint(self) -> str:
        """Returns a hash that tells one checkpoint's content from another's."""
        return digest(repr([(file.size, file.crc32) for file in self.files.values()]))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _record(entry: dict[str, Any]) -> FileRecord:
    name = entry["name"]
    if Path(name).name != name or name in ("", ".."):
        raise Damaged(f"{NAME} lists {name}, which is not a file of its folder")
    return FileRecord(name, entry["size"], entry["crc32"])


def _cannot_open(name: str, error: OSError) -> Damaged:
    if isinstance(error, FileNotFoundError):
        return Damaged(f"{name} is missing")
    return Damaged(f"{name} cannot be read: {error.strerror}")


class OpenFile:
    """A file of a checkpoint. It stays readable when the run replaces or deletes the checkpoint."""

    def __init__(self, folder: Path, record: FileRecord) -> None:
        self.path = folder / record.name
        self.record = record
        try:
            self.descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise _cannot_open(record.name, error) from None
        weakref.finalize(self, os.close, self.descriptor)
        size = os.fstat(self.descriptor).st_size
        if size != record.size:
            raise Damaged(f"{record.name} has {size:,} bytes, and not {record.size:,}")

    def damage(self) -> str | None:
        """Reads the whole file, and returns what is wrong with it, if anything."""
        checksum = 0
        offset = 0
        try:
            while block := os.pread(self.descriptor, _BLOCK_BYTES, offset):
                checksum = zlib.crc32(block, checksum)
                offset += len(block)
        except OSError as error:
            return str(_cannot_open(self.record.name, error))
        if checksum != self.record.crc32:
            return f"{self.record.name} has the wrong checksum"
        return None


def open_files(folder: Path) -> tuple[Manifest, dict[str, OpenFile]]:
    """Returns the manifest and its files by role, or raises `Damaged`. Only sizes are checked."""
    manifest = Manifest.read(folder)
    _allow_open_files(len(manifest.files))
    try:
        return manifest, {role: OpenFile(folder, file) for role, file in manifest.files.items()}
    except Damaged:
        if Manifest.read(folder) == manifest:
            raise
    return open_files(folder)  # A job has saved meanwhile.


def _allow_open_files(count: int) -> None:
    """Raises the limit on open files, which is often 1,024, for a checkpoint of many ranks."""
    import resource  # Windows lacks it, and is refused only after this module is imported.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or 2 * count < soft:
        return
    wanted = soft + 2 * count
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_incomplete(path: Path) -> bool:
    """Returns whether the path is a folder in which a file is missing or has another size."""
    if not path.is_dir():
        return False
    try:
        open_files(path)
    except Damaged:
        return True
    return False


def find_damage(folder: Path) -> str | None:
    """Reads all files, several at a time, and returns what is wrong, if anything."""
    try:
        _, files = open_files(folder)
    except Damaged as damage:
        return str(damage)
    with ThreadPoolExecutor(_CHECKING_THREADS) as threads:
        return next(filter(None, threads.map(OpenFile.damage, files.values())), None)
