"""Takes a checkpoint's tensors out of its mapped file, without ever holding all of the file.

A page of a mapped file counts as the process's memory from when it is first read. So tensors are
copied a piece at a time, and each piece's pages are then handed back. Nothing that lasts may stay
a view of the file, which the run will delete once it has newer checkpoints.
"""

import copy
import ctypes
import gc
import mmap
import os
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from trainer_app.training.checkpoint import snapshot

_PIECE_BYTES = 4 * 2**20
_MAPPED_AROUND = 2 * 2**20  # Linux also maps pages up to this far from the one that is read
_PAGE_MAP = Path("/proc/self/pagemap")  # has 64 bits for each page of this process
_IS_OF_A_FILE = 1 << 61
_HOST = torch.device("cpu")


def can_be_mapped(path: Path) -> bool:
    """Returns whether it is a file of `torch.save` whose tensors lie in it as they are."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
    return all(entry.compress_type == zipfile.ZIP_STORED for entry in tensors)


class MappedFile:
    """Maps one file with `load`. Until then, its other methods find nothing that is mapped."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []  # they keep the addresses ours
        self._addresses = range(0)

    def load(self, path: Path, weights_only: bool) -> Any:
        """Returns the file's content, whose tensors are views of it."""

        def keep_on_host(storage: Any, _device: str) -> Any:
            if storage.nbytes():
                self._storages.append(storage)
            return storage

        content = torch.load(path, keep_on_host, weights_only=weights_only, mmap=True)
        start = min((each.data_ptr() for each in self._storages), default=0)
        end = max((each.data_ptr() + each.nbytes() for each in self._storages), default=0)
        self._addresses = range(start, end)
        return content

    def close(self) -> None:
        """Unmaps the file. Tensors of it that the user's code has kept get memory of their own."""
        self.release_pages()
        storages = [weakref.ref(storage) for storage in self._storages]
        self._storages = []
        if any(storage() is not None for storage in storages):
            gc.collect()
            # One storage is enough to keep the whole file mapped.
            self._storages = [kept for storage in storages if (kept := storage()) is not None]
        if self._storages:
            self._move_kept_tensors()
        self._storages = []
        self._addresses = range(0)

    def _move_kept_tensors(self) -> None:
        copies = {}  # Views of one storage stay so.
        for tensor in filter(self.holds, gc.get_objects()):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                copies[storage.data_ptr()] = storage.clone()
                self._release(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(copies[storage.data_ptr()], *layout)

    def holds(self, value: Any) -> bool:
        """Returns whether the value is an ordinary tensor whose memory is the file."""
        if not _is_ordinary(value) or not value.is_cpu:
            return False
        try:
            return value.data_ptr() in self._addresses
        except RuntimeError:  # It has no memory, like the tensors inside torch.func.
            return False

    def deepcopy(self, value: Any) -> Any:
        """Returns a copy of any value, in which no view of the file is left."""
        copied = copy.deepcopy(value)
        self.release_pages()
        return copied

    def copy_out(self, value: Any, device: torch.device = _HOST) -> Any:
        """Does the same for a large state dict. Tensors with a dimension go to `device`."""
        copies: dict[int, torch.Tensor] = {}

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if _is_ordinary(tensor) and not self.holds(tensor):
                return tensor
            if type(tensor) is not torch.Tensor or not self.holds(tensor):
                return copy.deepcopy(tensor)
            if id(tensor) not in copies:
                target = torch.empty_like(tensor, device=device if tensor.dim() else _HOST)
                copies[id(tensor)] = self.copy_into(target, tensor.detach())
            return copies[id(tensor)]

        copied = snapshot.map_tensors(value, copy_tensor)
        self.release_pages()
        return copied

    def copy_into(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Does `target.copy_(source)` for a tensor of the file, and hands back its pages."""
        pieces = [(target, source)]
        if target.shape == source.shape and target.is_contiguous() and source.is_contiguous():
            length = _PIECE_BYTES // source.element_size()
            targets = target.view(-1).split(length)
            pieces = list(zip(targets, source.view(-1).split(length), strict=True))
        for target_piece, source_piece in pieces:
            target_piece.copy_(source_piece)
            start = source_piece.data_ptr()
            self._release(start - _MAPPED_AROUND, start + source_piece.nbytes + _MAPPED_AROUND)
        return target

    def copying_in_pieces(self) -> TorchFunctionMode:
        """Returns a context in which `load_state_dict` and its like go through `copy_into`."""
        return _CopyingInPieces(self)

    def release_pages(self) -> None:
        """Hands back all pages that have been read. Reading one again brings it back."""
        self._release(self._addresses.start, self._addresses.stop)

    def _release(self, start: int, end: int) -> None:
        release_pages_read(max(start, self._addresses.start), min(end, self._addresses.stop))


class _CopyingInPieces(TorchFunctionMode):
    def __init__(self, file: MappedFile) -> None:
        super().__init__()
        self._file = file

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and not torch.is_grad_enabled():
            target, source = args
            if _is_ordinary(target) and self._file.holds(source):
                return self._file.copy_into(target, source)
        return func(*args, **kwargs or {})


def _is_ordinary(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and not value.is_nested


def release_pages_read(start: int, end: int) -> None:
    """Hands back what reading these addresses has brought in from any file. No value changes."""
    if start < end and os.access(_PAGE_MAP, os.R_OK):
        _release_unchanged(start // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE + 1)


def is_of_a_file(address: int) -> bool:
    """Returns whether the byte at this address, which must be in use, is a mapped file's."""
    if not os.access(_PAGE_MAP, os.R_OK):
        return False
    ctypes.string_at(address, 1)  # The map shows only pages that have been brought in.
    with open(_PAGE_MAP, "rb", buffering=0) as page_map:
        page_map.seek(8 * (address // mmap.PAGESIZE))
        return bool(np.frombuffer(page_map.read(8), np.uint64)[0] & np.uint64(_IS_OF_A_FILE))


def _release_unchanged(first_page: int, end_page: int) -> None:
    """Unmaps those pages, but for any that a load hook has written to, whose change would be lost.

    Such a page has become the process's own. Only those that the page map shows to be the file's
    are unmapped, so none is where a sandbox fills that map with zeros.
    """
    count = end_page - first_page
    with open(_PAGE_MAP, "rb", buffering=0) as page_map:
        page_map.seek(8 * first_page)
        flags = np.frombuffer(page_map.read(8 * count) or b"", np.uint64)
    is_unchanged = flags & np.uint64(_IS_OF_A_FILE) > 0
    # Each run of unchanged pages begins and ends where this differs from its neighbour.
    edges = np.flatnonzero(np.diff(is_unchanged, prepend=False, append=False))
    for begin, end in edges.reshape(-1, 2).tolist():
        address = ctypes.c_void_p((first_page + begin) * mmap.PAGESIZE)
        length = ctypes.c_size_t((end - begin) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)
