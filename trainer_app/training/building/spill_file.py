"""A temporary file of byte strings, which the ranks of a node share. Equal strings are kept once.

The ranks build the same weights, so the file holds about one model however many they are. A rank
whose weights differ adds its own, and never gets another's.
"""

import ctypes
import fcntl
import hashlib
import mmap
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from trainer_app.distributed.group import Group

_RECORD = struct.Struct("32sqq")  # a string's digest, its length, and +1 or -1 users
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


@dataclass
class Extent:
    """Where one string lies in the file. It begins on a page, and never changes."""

    digest: bytes
    offset: int
    length: int
    users: int = 0


class SpillFile:
    """The strings are in `data`. Who uses which is in `log`, which every rank replays.

    Neither file has a name, so nothing is left behind however the job ends.
    """

    def __init__(self, data: BinaryIO, log: BinaryIO) -> None:
        self._data = data
        self._log = log
        self._replayed = 0  # bytes of the log
        self._end = 0  # of the data. No offset is used twice.
        self._extents: dict[bytes, Extent] = {}

    @classmethod
    def private(cls) -> "SpillFile":
        """Returns a file for this process alone."""
        return cls(tempfile.TemporaryFile(), tempfile.TemporaryFile())

    @classmethod
    def of_node(cls, group: Group, node: int) -> "SpillFile":
        """Returns the file of this node's ranks. Every rank calls it."""
        with ExitStack() as names:
            own = [names.enter_context(tempfile.NamedTemporaryFile()).name for _ in range(2)]
            offers = group.all_gather((node, own))
            paths = next(paths for its_node, paths in offers if its_node == node)
            if not all(map(os.path.exists, paths)):  # each rank has a container of its own
                paths = own
            data, log = (open(path, "r+b") for path in paths)  # noqa: SIM115
            group.barrier("opening the file for the initial weights")
        return cls(data, log)

    def fileno(self) -> int:
        """Returns the descriptor from which an extent can be mapped."""
        return self._data.fileno()

    def add(self, content: memoryview) -> Extent:
        """Returns where these bytes are, and writes them unless some rank has."""
        digest = hashlib.sha256(content).digest()
        with self._locked():
            if digest not in self._extents:
                _write_all(self.fileno(), content, self._end)
            self._record(digest, len(content), +1)
            return self._extents[digest]

    def remove(self, extent: Extent) -> None:
        """Undoes one `add`. The space is freed once no rank uses it."""
        with suppress(OSError), self._locked():  # on a full disk, it stays in use
            self._record(extent.digest, extent.length, -1)
            if not extent.users:
                span = ctypes.c_int64(extent.offset), ctypes.c_int64(_in_pages(extent.length))
                ctypes.CDLL(None).fallocate(self.fileno(), _PUNCH_HOLE, *span)

    def close(self) -> None:
        """Closes the file. What is mapped of it stays readable."""
        self._data.close()
        self._log.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._log, fcntl.LOCK_EX)
        try:
            self._replay()
            yield
        finally:
            fcntl.lockf(self._log, fcntl.LOCK_UN)

    def _record(self, digest: bytes, length: int, change: int) -> None:
        record = _RECORD.pack(digest, length, change)
        _write_all(self._log.fileno(), memoryview(record), self._replayed)
        self._replay()

    def _replay(self) -> None:
        """Applies the records that are new. One that was cut short by a full disk is left out."""
        size = _RECORD.size
        while len(record := os.pread(self._log.fileno(), size, self._replayed)) == size:
            self._replayed += size
            digest, length, change = _RECORD.unpack(record)
            if digest not in self._extents:
                self._extents[digest] = Extent(digest, self._end, length)
                self._end += _in_pages(length)
            self._extents[digest].users += change
            if not self._extents[digest].users:
                del self._extents[digest]


def _in_pages(length: int) -> int:
    """Rounds a number of bytes up to whole pages."""
    return -(-length // mmap.PAGESIZE) * mmap.PAGESIZE


def _write_all(descriptor: int, content: memoryview, offset: int) -> None:
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, content[written:], offset + written)
