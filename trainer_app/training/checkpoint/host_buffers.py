"""Allocates the host's memory for a copy of a checkpoint, pinned where the device gains by that.

Torch rounds each pinned allocation up to a power of two, which would waste up to half of it. So
the tensors are packed into a few blocks of just such sizes.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch

from trainer_app.distributed.device import Device

_MOST_OVERHEAD = 1.1  # a block's size over that of the tensors in it
_ALIGNMENT = 64  # bytes, as torch's own allocator has it

Block = tuple[int, dict[int, int]]
"""Its size, and the offset of each tensor in it, by the tensor's number."""


def allocate_like(tensors: Sequence[torch.Tensor], device: Device) -> list[torch.Tensor]:
    """Returns an uninitialized tensor on the host for each of them, with a storage of its own.

    What fills no block well gets pageable memory, and so does all that is left once pinning fails.
    """
    to_pin = {}
    if device.pins_memory:
        to_pin = {n: tensor.nbytes for n, tensor in enumerate(tensors) if not tensor.is_cpu}
    buffers = {}
    for size, offsets in pack(to_pin):
        block = _pinned_block(size, device)
        if block is None:
            break
        for number, offset in offsets.items():
            tensor = tensors[number]
            buffers[number] = _shaped_like(tensor, block[offset : offset + tensor.nbytes])
    for number, tensor in enumerate(tensors):
        if number not in buffers:
            buffers[number] = torch.empty_like(tensor, device="cpu")
    return [buffers[number] for number in range(len(tensors))]


def pack(sizes: dict[int, int]) -> list[Block]:
    """Packs tensors of these sizes into blocks, largest first. Some may be left out."""
    left = sorted((number for number in sizes if sizes[number]), key=lambda n: -sizes[n])
    block_size = 1 << sum(sizes.values()).bit_length()
    blocks = []
    while left and block_size >= _ALIGNMENT:
        offsets = {}
        end = 0
        for number in left:
            if end + sizes[number] <= block_size:
                offsets[number] = end
                end += sizes[number] + -sizes[number] % _ALIGNMENT
        if block_size <= _MOST_OVERHEAD * sum(sizes[number] for number in offsets):
            blocks.append((block_size, offsets))
            left = [number for number in left if number not in offsets]
        else:
            block_size //= 2
    return blocks


def _pinned_block(size: int, device: Device) -> torch.UntypedStorage | None:
    with suppress(RuntimeError):
        return device.host_bytes(size).untyped_storage()
    return None


def _shaped_like(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """Returns a tensor over the storage. A view of a block would be saved with all of the block."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, strides)
