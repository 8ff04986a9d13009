"""Reads a saved tensor a piece at a time, so that it is never in memory whole.

The tensor is a `StoredTensor` or a view of a mapped file. A page of such a file counts as the
process's memory from when it is first read, so each piece's pages are handed back.
"""

import ctypes
import math
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from trainer_app.distributed import shards
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor

PIECE_BYTES = 4 * 2**20
MAPPED_AROUND = 2 * 2**20  # Linux also maps pages up to this far from the one that is read
_PAGE_MAP = Path("/proc/self/pagemap")  # has 64 bits for each page of this process
_IS_OF_A_FILE = 1 << 61


def flat_pieces(tensor: torch.Tensor, part: shards.Part = ...) -> Iterator[torch.Tensor]:
    """Yields the elements of `tensor[part]` in their order. A piece is valid until the next."""
    length = PIECE_BYTES // tensor.element_size()
    if isinstance(tensor, StoredTensor):
        start, stop = 0, tensor.numel()
        if isinstance(part, slice):
            row = math.prod(tensor.shape[1:])
            start, stop = part.start * row, part.stop * row
        for first in range(start, stop, length):
            yield tensor.read_flat(first, min(first + length, stop))
        return
    for block in _blocks(tensor.detach()[part], length):
        yield block.resolve_conj().resolve_neg().contiguous().view(-1)
        if block.is_cpu:
            _release_around(block)


def bytes_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Does the same for the whole tensor's bytes."""
    for piece in flat_pieces(tensor):
        if piece.stride(0) != 1:  # as a single element's may be
            piece = piece.clone(memory_format=torch.contiguous_format)
        yield piece.cpu().view(torch.uint8).numpy().data


def _blocks(tensor: torch.Tensor, length: int) -> Iterator[torch.Tensor]:
    """Cuts a tensor of any strides into views that have at most so many elements."""
    if tensor.numel() <= length:
        if tensor.numel():
            yield tensor
    elif tensor[0].numel() > length:
        for row in tensor:
            yield from _blocks(row, length)
    else:
        yield from tensor.split(length // tensor[0].numel())


def _release_around(block: torch.Tensor) -> None:
    """Also hands back the pages of the neighbouring tensors, which would add up over a file."""
    if not is_of_a_file(block.data_ptr()):
        return
    last = sum((size - 1) * step for size, step in zip(block.shape, block.stride(), strict=True))
    end = block.data_ptr() + (last + 1) * block.element_size()
    release_pages_read(block.data_ptr() - MAPPED_AROUND, end + MAPPED_AROUND)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Does `target.copy_(source)` for equal shapes. For a spread target, it reads only its rows."""
    own = shards.local(target)
    filled = own
    if not own.is_contiguous():
        filled = torch.empty_like(own, memory_format=torch.contiguous_format)
    done = 0
    for piece in flat_pieces(source, shards.own_part(target)):
        filled.view(-1)[done : done + len(piece)].copy_(piece)
        done += len(piece)
    if filled is not own:
        own.copy_(filled)
    return target


class LoadingInPieces(TorchFunctionMode):
    """A context in which `load_state_dict` takes stored tensors, and fills spread ones."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and not torch.is_grad_enabled():
            target, source = args
            if _can_copy_in_pieces(target, source):
                return copy_into(target, source)
        return func(*args, **kwargs or {})


def _can_copy_in_pieces(target: Any, source: Any) -> bool:
    if isinstance(source, StoredTensor):
        is_supported = shards.is_spread(target) or is_ordinary(target)
    else:
        is_supported = shards.is_spread(target) and is_ordinary(source)
    return is_supported and target.shape == source.shape


def is_ordinary(value: Any) -> bool:
    """Returns whether a value is a dense tensor or parameter, of torch's own class."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and not value.is_nested


def is_of_a_file(address: int) -> bool:
    """Returns whether the byte at this address, which must be in use, is a mapped file's."""
    if not os.access(_PAGE_MAP, os.R_OK):
        return False
    ctypes.string_at(address, 1)  # The map shows only pages that have been brought in.
    with open(_PAGE_MAP, "rb", buffering=0) as page_map:
        page_map.seek(8 * (address // mmap.PAGESIZE))
        return bool(np.frombuffer(page_map.read(8), np.uint64)[0] & np.uint64(_IS_OF_A_FILE))


def release_pages_read(start: int, end: int) -> None:
    """Unmaps the pages of files between two addresses. Reading one again brings it back.

    A page that a load hook has written to has become the process's own, and stays. Only those that
    the page map shows to be a file's are unmapped, so none is where a sandbox fills it with zeros.
    """
    if start >= end or not os.access(_PAGE_MAP, os.R_OK):
        return
    first_page = start // mmap.PAGESIZE
    count = (end - 1) // mmap.PAGESIZE + 1 - first_page
    with open(_PAGE_MAP, "rb", buffering=0) as page_map:
        page_map.seek(8 * first_page)
        flags = np.frombuffer(page_map.read(8 * count) or b"", np.uint64)
    is_unchanged = flags & np.uint64(_IS_OF_A_FILE) > 0
    # Each run of unchanged pages begins and ends where this differs from its neighbour.
    edges = np.flatnonzero(np.diff(is_unchanged, prepend=False, append=False))
    for begin, stop in edges.reshape(-1, 2).tolist():
        address = ctypes.c_void_p((first_page + begin) * mmap.PAGESIZE)
        length = ctypes.c_size_t((stop - begin) * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)
