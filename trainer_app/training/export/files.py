"""Writes a checkpoint as model.ckpt, and its state dict as model.safetensors."""

import functools
from pathlib import Path
from typing import Any

import safetensors.torch
import torch


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> bool:
    """Writes the file, and returns whether it holds Python objects."""
    torch.save(checkpoint, path)
    return bool(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def write_weights(state_dict: dict[str, Any], path: Path) -> list[str]:
    """Writes the file, and returns the names of the entries that its format cannot hold.

    Tied weights are written under each of their names, so that `load_state_dict` misses none.
    """
    tensors = {}
    storages = set()
    for name, value in state_dict.items():
        if not _is_supported(value):
            continue
        tensor = value.detach().resolve_conj().resolve_neg().contiguous()
        storage = tensor.untyped_storage()
        if storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        storages.add(storage.data_ptr())
        tensors[name] = tensor

    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library ignores the umask.
    return [name for name in state_dict if name not in tensors]


def _is_supported(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and _has_type(value.dtype)


@functools.cache
def _has_type(dtype: torch.dtype) -> bool:
    """Returns whether the installed safetensors has a type. It has no public list of them."""
    try:
        safetensors.torch.save({"probe": torch.empty(1, dtype=dtype)})
    except (KeyError, ValueError, safetensors.SafetensorError):
        return False
    return True
