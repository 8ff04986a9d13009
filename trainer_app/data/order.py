"""The order of an epoch's samples."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from trainer_app.data.seeds import derive

_ROUNDS = 8
_BLOCK = 4096


class Shuffled(Sequence[int]):
    """A permutation of range(size) that is computed by position, so that a billion samples need no list.

    It is a Feistel network on the next power of four, applied again to whatever lands outside the range. Stored runs
    continue in this order: it must never change.
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self.size = size
        self._half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
        self._keys = [np.uint64(derive(seed, "order", epoch, number)) for number in range(_ROUNDS)]
        self._start = 0
        self._block: list[int] = []

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice) -> list[int]: ...
    def __getitem__(self, where: Any) -> Any:
        """Slices have no stride."""
        if not isinstance(where, slice):
            position = range(self.size)[where]
            return self[position : position + 1][0]
        start, stop, _ = where.indices(self.size)
        if start < self._start or stop > self._start + len(self._block):
            self._start, self._block = (
                start,
                self._compute(start, min(self.size, max(stop, start + _BLOCK))),
            )
        return self._block[start - self._start : stop - self._start]

    def _compute(self, start: int, stop: int) -> list[int]:
        values = self._scramble(np.arange(start, stop, dtype=np.uint64))
        while (outside := np.flatnonzero(values >= self.size)).size:
            values[outside] = self._scramble(values[outside])
        return list(values.tolist())

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = values >> self._half, values & mask
        for key in self._keys:
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        return np.asarray((left << self._half) | right)
