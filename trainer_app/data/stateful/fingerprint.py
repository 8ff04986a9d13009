"""Computes a checksum of samples that is the same in any process."""

import pickle
import zlib
from typing import Any

import numpy as np
import torch


def fingerprint(value: Any) -> int:
    """Returns a checksum of the value's content. It raises what pickling the value raises.

    Every sample of a run goes through it, so it copies no array and uses a fast checksum.
    """
    checksum = _Checksum()
    _ContentPickler(checksum).dump(value)
    return checksum.value


class _Checksum:
    """A file that keeps only a checksum of what is written to it."""

    value = 0

    def write(self, content: Any) -> None:
        self.value = zlib.crc32(content, self.value)


class _ContentPickler(pickle.Pickler):
    """Writes arrays straight to the checksum, and leaves the rest to pickle."""

    def __init__(self, checksum: _Checksum) -> None:
        super().__init__(checksum, protocol=4)
        self.fast = True  # Without its memo, it does not matter whether equal objects are one.
        self._checksum = checksum

    def reducer_override(self, obj: Any) -> Any:
        """Returns the shape of a tensor or an array in its place, after adding its elements."""
        if isinstance(obj, torch.Tensor):
            array = _as_array(obj)
        elif isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            array = obj
        else:
            return NotImplemented
        self._checksum.write(array.ravel().view(np.uint8))
        return tuple, (array.shape,)


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except TypeError:  # It is sparse, or NumPy lacks its dtype.
        elements = tensor.detach().to_dense().flatten().contiguous()
        return elements.view(torch.uint8).numpy(force=True)
