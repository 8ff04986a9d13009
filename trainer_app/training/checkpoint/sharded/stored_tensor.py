"""A tensor of a sharded checkpoint, which stays on the disk until its values are needed."""

import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer_app.compat.empty_tensor import without_memory
from trainer_app.distributed.shards import Part
from trainer_app.training.checkpoint.sharded.shard_file import ShardFile

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_WITHOUT_VALUES = {
    *("__len__", "size", "dim", "ndimension", "numel", "nelement", "element_size"),
    *("stride", "storage_offset", "is_contiguous", "is_floating_point", "is_complex"),
}


@dataclass(frozen=True)
class Source:
    """Where a tensor's values are, and how it was held when it was saved."""

    name: str  # in the files
    files: Sequence[ShardFile]  # by rank
    ranks: int  # its rows are cut among so many of them, as `torch.chunk` cuts them
    was_spread: bool
    stride: Sequence[int] | None = None  # if it was not contiguous. In the files it always is.


class StoredTensor(torch.Tensor):
    """Has a shape and a dtype, but no memory. `read` returns some of its rows, or all.

    Any other operation reads it whole, and gives ordinary tensors. A change in place lasts, as a
    load hook expects, and only then does the tensor keep its values in memory.
    """

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, source: Source) -> "StoredTensor":
        return without_memory(cls, shape, dtype)

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, source: Source) -> None:
        self.was_spread = source.was_spread  # whether it was a DTensor
        self._source = source
        self._changed: np.ndarray | None = None
        self._in_use: Callable[[], np.ndarray | None] = lambda: None

    def read(self, part: Part = ...) -> torch.Tensor:
        """Returns `whole[part]` as a new tensor on the CPU. `part` is `...` or a slice of rows."""
        shape = list(self.shape)
        start = 0
        if isinstance(part, slice):
            rows = range(len(self))[part]
            if rows.step != 1:
                raise ValueError(f"{part} leaves out rows")
            shape[0] = len(rows)
            start = rows.start * math.prod(shape[1:])
        values = self.read_flat(start, start + math.prod(shape)).view(shape)
        if part is ... and self._source.stride:  # such as channels_last
            layout = torch.empty_strided(shape, self._source.stride, dtype=self.dtype, device="cpu")
            return layout.copy_(values)
        return values

    def read_flat(self, start: int, stop: int) -> torch.Tensor:
        """Returns `whole.flatten()[start:stop]` as a new tensor on the CPU."""
        length = len(range(self.numel())[start:stop])
        values = torch.empty(length, dtype=self.dtype, device="cpu")
        if length:
            self._fill(values.view(torch.uint8).numpy(), start * self.element_size())
        return values

    def _fill(self, target: np.ndarray, start: int) -> None:
        """Fills an array with the tensor's bytes from `start` on."""
        stop = start + len(target)
        in_memory = self._in_memory()
        if in_memory is not None:
            target[:] = in_memory[start:stop]
            return
        source = self._source
        bytes_per_file = self.nbytes
        if source.ranks > 1:
            bytes_per_file = self.nbytes // len(self) * -(-len(self) // source.ranks)
        position = start
        while position < stop:
            number, offset = divmod(position, bytes_per_file)
            end = min(stop, (number + 1) * bytes_per_file)
            piece = target[position - start : end - start]
            source.files[number].read_into(piece.data, source.name, offset)
            position = end

    def _in_memory(self) -> np.ndarray | None:
        in_use = self._in_use()
        if in_use is None:
            return self._changed
        return in_use

    def _whole(self) -> torch.Tensor:
        """Returns the values, in memory that is freed with its last view unless it has changed."""
        if not self.numel():
            return self.read()
        content = self._in_memory()
        if content is None:
            memory = np.empty(self.nbytes, np.uint8)
            self._fill(memory, 0)
            content = memory[:]  # Tensors keep this second array alive, and so tell when they go.
            self._in_use = weakref.ref(content)
            weakref.finalize(content, self._keep_if_changed, memory, zlib.crc32(memory.data))
        return torch.from_numpy(content).view(self.dtype).view(self.shape)

    def _keep_if_changed(self, memory: np.ndarray, checksum: int) -> None:
        if zlib.crc32(memory.data) != checksum:
            self._changed = memory

    def detach(self) -> "StoredTensor":
        """Returns the tensor itself, which has no graph."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _needs_values(func):
            return super().__torch_function__(func, types, args, kwargs)
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise TypeError("replace the checkpoint's entry, and not the .data of its tensor")
        args, kwargs = cls._with_values((args, kwargs))
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = cls._with_values((args, kwargs))
        return func(*args, **kwargs or {})

    @classmethod
    def _with_values(cls, value: Any) -> Any:
        """Returns the arguments of a call, with ordinary tensors in place of the stored ones."""
        if isinstance(value, cls):
            return cls._whole(value)
        if isinstance(value, dict):
            return {key: cls._with_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cls._with_values(item) for item in value]
        if isinstance(value, tuple) and not isinstance(value, torch.Size):
            return tuple(cls._with_values(item) for item in value)
        return value


def _needs_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in _PROPERTIES_WITH_VALUES
    return name not in _METHODS_WITHOUT_VALUES
