"""Reuses the flat tensors of the collectives on the CPU, as a GPU's allocator does by itself.

A rank of a sharded job hands large tensors back to the kernel when they are freed, or else the
holes in its heap would outweigh its shards. New ones then cost a page fault for every 4 kB.
"""

import mmap
import weakref

import torch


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
