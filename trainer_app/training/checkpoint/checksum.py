"""Computes a checksum of a tensor's bits, on its own device and at the speed of a sum."""

import zlib

import torch

from trainer_app.distributed import shards

# The number is odd, or else the sign bits of a negated tensor would cancel in a row's sum.
_WORDS_PER_ROW = 1021
_BYTES_PER_ROW = 8 * _WORDS_PER_ROW


def checksum(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for equal bits on any device, and differs for a reordering.

    The bits are laid out as a table of 64-bit integers. Only the sums of its rows and columns
    travel to the CPU, together with the bytes that do not fill a row. Of a spread tensor, it
    covers this rank's rows.
    """
    content = _as_bytes(shards.local(tensor))
    table_size = len(content) - len(content) % _BYTES_PER_ROW
    if table_size:
        table = content[:table_size].view(torch.int64).view(-1, _WORDS_PER_ROW)
        sums = torch.cat([table.sum(0), table.sum(1)])
        content = torch.cat([sums.view(torch.uint8), content[table_size:]])
    return zlib.crc32(content.cpu().numpy().tobytes())


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the bytes of the tensor's elements in their order, without a copy where possible."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    # A view as wider numbers needs elements that are adjacent and aligned.
    if flat.stride(0) != 1 or flat.storage_offset():
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
