"""Takes a checkpoint's tensors out of its mapped file, without ever holding all of the file.

A page of a mapped file counts as the process's memory from when it is first read. So tensors are
copied a piece at a time, and each piece's pages are then handed back. Nothing that lasts may stay
a view of the file, which the run will delete once it has newer checkpoints.
"""

import copy
import gc
import weakref
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainer_app.training.checkpoint import pieces, snapshot
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor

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
        if not pieces.is_ordinary(value) or not value.is_cpu:
            return False
        try:
            return value.data_ptr() in self._addresses
        except RuntimeError:  # It has no memory, like the tensors inside torch.func.
            return False

    def deepcopy(self, value: Any, but: Sequence[Any] = ()) -> Any:
        """Returns a copy of any value. Only its parts in `but` may still hold views of the file."""
        copied = copy.deepcopy(value, {id(part): part for part in but})
        self.release_pages()
        return copied

    def copy_out(self, value: Any, device: torch.device = _HOST) -> Any:
        """Does the same for a large state dict. Tensors with a dimension go to `device`."""
        copies: dict[int, torch.Tensor] = {}

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if pieces.is_ordinary(tensor) and not self.holds(tensor):
                return tensor
            is_stored = isinstance(tensor, StoredTensor)
            if not is_stored and (type(tensor) is not torch.Tensor or not self.holds(tensor)):
                return copy.deepcopy(tensor)
            if id(tensor) not in copies:
                copies[id(tensor)] = self._copy(tensor, device if tensor.dim() else _HOST)
            return copies[id(tensor)]

        copied = snapshot.map_tensors(value, copy_tensor)
        self.release_pages()
        return copied

    def _copy(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if isinstance(tensor, StoredTensor):
            return tensor.read().to(device)
        return self.copy_into(torch.empty_like(tensor, device=device), tensor.detach())

    def copy_into(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Does `target.copy_(source)` for a tensor of the file, and hands back its pages."""
        pairs = [(target, source)]
        if target.shape == source.shape and target.is_contiguous() and source.is_contiguous():
            length = pieces.PIECE_BYTES // source.element_size()
            targets = target.view(-1).split(length)
            pairs = list(zip(targets, source.view(-1).split(length), strict=True))
        for target_piece, source_piece in pairs:
            target_piece.copy_(source_piece)
            start = source_piece.data_ptr()
            end = start + source_piece.nbytes
            self._release(start - pieces.MAPPED_AROUND, end + pieces.MAPPED_AROUND)
        return target

    def copying_in_pieces(self) -> TorchFunctionMode:
        """Returns a context in which `load_state_dict` and its like copy a piece at a time."""
        return _CopyingInPieces(self)

    def release_pages(self) -> None:
        """Hands back all pages that have been read. Reading one again brings it back."""
        self._release(self._addresses.start, self._addresses.stop)

    def _release(self, start: int, end: int) -> None:
        start = max(start, self._addresses.start)
        pieces.release_pages_read(start, min(end, self._addresses.stop))


class _CopyingInPieces(pieces.LoadingInPieces):
    def __init__(self, file: MappedFile) -> None:
        super().__init__()
        self._file = file

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and not torch.is_grad_enabled():
            target, source = args
            if pieces.is_ordinary(target) and self._file.holds(source):
                return self._file.copy_into(target, source)
        return super().__torch_function__(func, types, args, kwargs)
