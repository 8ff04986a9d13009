"""Pickles samples so that the bytes can be compared between processes."""

import hashlib
import io
import pickle
from typing import Any

import numpy as np
import torch


def pack(samples: Any) -> bytes:
    """Returns a pickle of the samples, in which equal tensors give equal bytes."""
    buffer = io.BytesIO()
    _TensorPickler(buffer).dump(samples)
    return buffer.getvalue()


def digest(samples: Any) -> bytes:
    """Returns a short value that is the same for equal samples, in any process."""
    return hashlib.blake2b(pack(samples), digest_size=16).digest()


class _TensorPickler(pickle.Pickler):
    """Writes only a tensor's own elements.

    Torch would write all of a view's storage, and under a name that varies.
    """

    def reducer_override(self, obj: Any) -> Any:
        """Returns how to rebuild an ordinary tensor, and leaves anything else to pickle."""
        if type(obj) is not torch.Tensor or obj.layout != torch.strided:
            return NotImplemented
        elements = obj.detach().flatten().clone(memory_format=torch.contiguous_format)
        content = elements.view(torch.uint8).numpy()
        return _rebuild_tensor, (content, obj.dtype, tuple(obj.shape))


def _rebuild_tensor(
    content: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(content).view(dtype).reshape(shape)
