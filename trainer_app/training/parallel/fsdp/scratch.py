"""Manages the memory of whole weights on the CPU. A GPU's allocator needs no such help.

If freed whole weights stayed in the heap, its holes would outweigh the shards. So they go back to
the kernel, and only the collectives' flat tensors are reused.
"""

import bisect
import itertools
import mmap
import weakref
from collections.abc import Iterable

import torch

from trainer_app.protocol import heap


def hand_back_whole_weights(parameters: Iterable[torch.Tensor]) -> None:
    """Has the heap hand back the tensors of the sizes that make up nine tenths of the model."""
    sizes = sorted(parameter.numel() * parameter.element_size() for parameter in parameters)
    totals = list(itertools.accumulate(sizes))
    if sizes:
        heap.keep_freed_below(sizes[bisect.bisect(totals, totals[-1] / 10)])


def make_room(gathered: torch.Tensor, size: int) -> None:
    """Gives a freed weight so many bytes again, in large pages, just before FSDP2 would."""
    storage = gathered.untyped_storage().resize_(size)
    heap.ask_for_huge_pages(storage.data_ptr(), size)


class Scratch:
    """Blocks of one size, of which only the part that was ever used takes memory."""

    def __init__(self) -> None:
        self.block_bytes = 0
        self._free: list[mmap.mmap] = []

    def empty(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Returns a flat tensor. Its block is used again once nothing refers to its memory."""
        if device.type != "cpu" or size * dtype.itemsize > self.block_bytes:
            return torch.empty(size, dtype=dtype, device=device)
        if self._free:
            block = self._free.pop()
        else:
            block = mmap.mmap(-1, self.block_bytes, mmap.MAP_PRIVATE)
        view = memoryview(block)
        weakref.finalize(view, self._free.append, block)
        return torch.frombuffer(view, dtype=dtype, count=size)
