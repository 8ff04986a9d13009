"""Moves tensors' memory to the spill file, while their addresses and values stay as they are.

A paged storage is a private mapping of the file. Any code can read or write it at any time, also
through NumPy or a raw pointer: Linux brings the pages in. Paging it out again writes the new
content to the file, and maps that at the same address.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainer_app.training.building.spill_file import Extent, SpillFile

LEAST_BYTES = 64 * 2**10  # a smaller storage is not worth a mapping
_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


@dataclass
class _Mapping:
    extent: Extent | None = None  # None while the pages are anonymous memory
    forks: int = 0  # how often this process had forked when it mapped the extent


class Pager:
    """Owns the mappings. `on_error` hears once that the file cannot be written."""

    def __init__(self, file: SpillFile, on_error: Callable[[OSError], None], is_on: bool) -> None:
        self._file = file
        self._on_error = on_error
        self._is_on = is_on
        self._pid = os.getpid()
        self._mappings: dict[int, _Mapping] = {}  # by address
        self._unmapped: list[_Mapping] = []

    @property
    def is_in_own_process(self) -> bool:
        """False in a forked child, which must leave the file alone."""
        return os.getpid() == self._pid

    @property
    def has_room(self) -> bool:
        """Whether more storages may be paged."""
        return self._is_on and self.is_in_own_process and len(self._mappings) < _MOST_MAPPINGS

    def owns(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether the storage came from `allocate`."""
        return storage.data_ptr() in self._mappings

    def allocate(self, size: int) -> torch.UntypedStorage:
        """Returns a storage of zeros, which takes no memory until it is written to."""
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        self._mappings[storage.data_ptr()] = _Mapping()
        weakref.finalize(pages, self._note_unmapped, storage.data_ptr()).atexit = False
        return storage

    def paged_copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
        """Returns a copy that takes no memory, or None if the file has no room for it."""
        copy = self.allocate(storage.nbytes())
        if self._map_content(storage, copy.data_ptr()):
            return copy
        return None

    def page_out(self, storage: torch.UntypedStorage) -> None:
        """Frees the memory of a storage of ours that has been written to."""
        self._map_content(storage, storage.data_ptr())

    def free_unused_extents(self) -> None:
        """Gives the file back the space of the storages that are gone."""
        while self._unmapped:
            self._give_back(self._unmapped.pop())

    def close(self) -> None:
        """Ends the paging. Storages that are still in use keep their values."""
        self.free_unused_extents()
        self._file.close()
        trim_heap()

    def _map_content(self, source: torch.UntypedStorage, address: int) -> bool:
        if not self._is_on or not self.is_in_own_process:
            return False
        content = (ctypes.c_char * source.nbytes()).from_address(source.data_ptr())
        try:
            extent = self._file.add(memoryview(content).cast("B"))
            _map_at(address, self._file.fileno(), extent)
        except OSError as error:
            self._is_on = False
            self._on_error(error)
            return False
        mapping = self._mappings[address]
        self._give_back(mapping)
        mapping.extent = extent
        mapping.forks = _forks
        return True

    def _give_back(self, mapping: _Mapping) -> None:
        may_be_mapped_twice = mapping.forks != _forks  # also in a loader's worker, for example
        if mapping.extent and not may_be_mapped_twice:
            self._file.remove(mapping.extent)

    def _note_unmapped(self, address: int) -> None:
        """Only takes a note, since the garbage collector may call it while the file is locked."""
        self._unmapped.append(self._mappings.pop(address))


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc would keep that of tensors under 32 MB."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _map_at(address: int, descriptor: int, extent: Extent) -> None:
    """Replaces the pages at the address by the extent's. Python's mmap takes no address."""
    mapped_at = _libc.mmap(
        ctypes.c_void_p(address),
        ctypes.c_size_t(extent.length),
        mmap.PROT_READ | mmap.PROT_WRITE,
        mmap.MAP_PRIVATE | _MAP_FIXED,
        descriptor,
        ctypes.c_int64(extent.offset),
    )
    if mapped_at != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
