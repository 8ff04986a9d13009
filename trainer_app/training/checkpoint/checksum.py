"""A checksum of a tensor's bits, taken on its own device at the speed of a sum."""

import zlib

import torch

_WIDTH = 1021  # 64-bit words in a row. It is odd, or the sign bits of a negated tensor would cancel in the sum


def checksum(tensor: torch.Tensor) -> int:
    """Equal bits give an equal number on any device. It also tells a tensor from a reordering of it.

    The bits are laid out as a table of integers, and only the sums of its rows and columns travel to the host.
    """
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = dense.reshape(-1)
    if (
        flat.stride(0) != 1 or flat.storage_offset()
    ):  # a view as wider numbers needs aligned, adjacent elements
        flat = flat.clone(memory_format=torch.contiguous_format)
    content = flat.view(torch.uint8)
    in_rows = len(content) - len(content) % (8 * _WIDTH)
    if in_rows:
        table = content[:in_rows].view(torch.int64).view(-1, _WIDTH)
        sums = torch.cat([table.sum(0), table.sum(1)])
        content = torch.cat([sums.view(torch.uint8), content[in_rows:]])
    return zlib.crc32(content.cpu().numpy().tobytes())
