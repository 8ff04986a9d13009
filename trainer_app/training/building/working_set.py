"""Decides when weights leave memory: once the work has moved on to other tensors."""

import weakref
from collections.abc import Sequence

import torch

from trainer_app.compat.building import has_storage_to_itself
from trainer_app.training.building.origins import Origins, Storage, is_plain
from trainer_app.training.building.pager import LEAST_BYTES, Pager, trim_heap
from trainer_app.training.checkpoint.pieces import MAPPED_AROUND, release_pages_read

_BUDGET = 8 * 2**20  # bytes that are worked on between two clearings


def tensor_on(storage: Storage, like: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """Returns a tensor in that storage, with the other's dtype, shape and strides."""
    tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    return tensor.set_(storage, offset, like.shape, like.stride())


class WorkingSet:
    """The mapped memory that has been used since the last clearing."""

    def __init__(self, pager: Pager, origins: Origins) -> None:
        self._pager = pager
        self._origins = origins
        self._bytes = 0
        self._written: dict[int, weakref.ref[Storage]] = {}  # by address
        self._read: dict[tuple[int, int], weakref.ref[Storage]] = {}  # by span of addresses

    def use(self, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> None:
        """Makes room for an operation on the tensors, which changes those in `written`."""
        storages = [tensor.untyped_storage() for tensor in tensors]
        for tensor, storage in zip(tensors, storages, strict=True):
            self._bytes += min(tensor.nbytes, storage.nbytes())
        if self._bytes > _BUDGET:
            self.clear(keep=storages)
        for tensor, storage in zip(tensors, storages, strict=True):
            may_be_mapped = not storage.resizable()
            if may_be_mapped and storage.nbytes() >= LEAST_BYTES:
                self._read[_span(tensor)] = weakref.ref(storage)
        for tensor in written:
            self.note_written(tensor.untyped_storage())

    def note_written(self, storage: Storage) -> None:
        """Has the storage paged out at the next clearing, if it is the pager's."""
        if self._pager.owns(storage):
            self._written[storage.data_ptr()] = weakref.ref(storage)

    def clear(self, keep: Sequence[Storage] = ()) -> None:
        """Frees the memory of all weights but those in `keep`."""
        self._bytes = 0
        self._pager.free_unused_extents()
        kept = {storage.data_ptr() for storage in keep}
        for address in self._written.keys() - kept:
            storage = self._written.pop(address)()
            if storage is not None and self._pager.owns(storage):
                self._pager.page_out(storage)
        for span, reference in list(self._read.items()):
            storage = reference()
            if storage is not None and storage.data_ptr() in kept:
                continue
            del self._read[span]
            if storage is not None:
                start = max(span[0] - MAPPED_AROUND, storage.data_ptr())
                end = min(span[1] + MAPPED_AROUND, storage.data_ptr() + storage.nbytes())
                release_pages_read(start, end)
        for parameter in self._origins.parameters():
            if self.can_move(parameter) and parameter.untyped_storage().data_ptr() not in kept:
                self._page(parameter)
        trim_heap()

    def can_move(self, parameter: torch.Tensor) -> bool:
        """Returns whether the parameter is worth paging, and nothing else points to its memory."""
        if not self._pager.has_room or not is_plain(parameter):
            return False
        storage = parameter.untyped_storage()
        is_torchs_alone = storage.resizable()  # and neither NumPy's, a file's nor the pager's
        if not is_torchs_alone or storage.nbytes() < LEAST_BYTES or storage.is_shared():
            return False
        return has_storage_to_itself(parameter)

    def move(self, parameter: torch.Tensor, storage: Storage) -> None:
        """Gives the parameter another storage, of the same size."""
        self._origins.note_copy(parameter.untyped_storage(), storage)
        parameter.data = tensor_on(storage, parameter, int(parameter.storage_offset()))
        self._origins.note(parameter)

    def _page(self, parameter: torch.Tensor) -> None:
        copy = self._pager.paged_copy(parameter.untyped_storage())
        if copy is not None:
            self.move(parameter, copy)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the first address of the tensor's elements, and that after the last."""
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in sizes_and_strides)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
