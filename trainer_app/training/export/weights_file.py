"""Writes a state dict as a safetensors file, a piece at a time, and maps it back.

The library's own writer takes only tensors that are in memory.
"""

import functools
import json
import mmap
import struct
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainer_app.training.checkpoint import pieces
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor

_HEADER_LENGTH = struct.Struct("<Q")
# Without it, Linux refuses to map a file that is larger than the machine's memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def write(
    state_dict: dict[str, Any], path: Path | str, metadata: dict[str, str] | None = None
) -> dict[str, int]:
    """Writes the entries that the format can hold, and returns where in the file each begins.

    Tied weights are written under each of their names, so that `load_state_dict` misses none.
    """
    tensors = {name: value for name, value in state_dict.items() if _is_supported(value)}
    # With the widest types first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + tensors[name].numel() * tensors[name].element_size()
        header[name] = _describe(tensors[name]) | {"data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    offsets = {}
    with open(path, "wb") as file:
        file.write(_HEADER_LENGTH.pack(len(text)) + text)
        for name in names:
            offsets[name] = file.tell()
            file.writelines(pieces.bytes_of(tensors[name]))
    return offsets


def mapped_back(
    state_dict: dict[str, Any], path: Path, offsets: dict[str, int]
) -> dict[int, torch.Tensor]:
    """Returns an ordinary tensor for each stored one, by its id: a view of the written file."""
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    views = {}
    for name, tensor in state_dict.items():
        if not isinstance(tensor, StoredTensor) or id(tensor) in views:
            continue
        if name in offsets and tensor.numel():
            flat = torch.frombuffer(
                content, dtype=tensor.dtype, count=tensor.numel(), offset=offsets[name]
            )
            views[id(tensor)] = flat.view(tensor.shape)
        else:
            views[id(tensor)] = tensor.read()
    return views


def _is_supported(value: Any) -> bool:
    if not isinstance(value, StoredTensor) and not pieces.is_ordinary(value):
        return False
    return _description_of_one(value.dtype) is not None


def _describe(tensor: torch.Tensor) -> dict[str, Any]:
    one = _description_of_one(tensor.dtype)
    assert one is not None
    shape = list(tensor.shape)
    if shape:
        shape[-1] *= one["shape"][0]  # A packed type has several numbers in each element.
    return {"dtype": one["dtype"], "shape": shape}


@functools.cache
def _description_of_one(dtype: torch.dtype) -> dict[str, Any] | None:
    """Returns how the installed safetensors describes one element, or None if it lacks the type.

    It has no public list of its types.
    """
    try:
        content = safetensors.torch.save({"probe": torch.empty(1, dtype=dtype)})
    except (KeyError, ValueError, safetensors.SafetensorError):
        return None
    (length,) = _HEADER_LENGTH.unpack_from(content)
    return dict(json.loads(content[_HEADER_LENGTH.size :][:length])["probe"])
