"""Shuffles a range by position, so that a billion samples need no list."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

ROUNDS = 8
_MIN_HALF_BITS = 3
_BLOCK_SIZE = 4096  # positions that are computed at once


class Permutation(Sequence[int]):
    """A permutation of `range(size)` that depends on its keys alone: `ROUNDS` numbers of 64 bits.

    A Feistel network permutes the numbers below the next power of four, and is applied again to
    whatever lands outside the range. Stored runs continue in this order, so it must never change.
    """

    def __init__(self, size: int, keys: Iterable[int]) -> None:
        self.size = size
        bits = (size - 1).bit_length()
        self._half_bits = np.uint64(max(_MIN_HALF_BITS, (bits + 1) // 2))
        self._keys = [np.uint64(key) for key in keys]
        # The part of the order that was computed last, and its first position.
        self._block: list[int] = []
        self._block_start = 0

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, key: int) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> list[int]: ...
    def __getitem__(self, key: Any) -> Any:
        """Returns the index at a position, or the indices in a slice, whose stride is ignored."""
        if not isinstance(key, slice):
            position = range(self.size)[key]  # checks the bounds, and resolves a negative key
            return self[position : position + 1][0]
        start, stop, _ = key.indices(self.size)
        if start < self._block_start or stop > self._block_start + len(self._block):
            block_stop = min(self.size, max(stop, start + _BLOCK_SIZE))
            self._block = self._compute(start, block_stop)
            self._block_start = start
        return self._block[start - self._block_start : stop - self._block_start]

    def _compute(self, start: int, stop: int) -> list[int]:
        """Returns the indices at the positions from `start` to `stop`."""
        indices = self._permute(np.arange(start, stop, dtype=np.uint64))
        while True:
            outside = np.flatnonzero(indices >= self.size)
            if not outside.size:
                return list(indices.tolist())
            indices[outside] = self._permute(indices[outside])

    def _permute(self, numbers: np.ndarray) -> np.ndarray:
        """Applies the Feistel network once to each number."""
        mask = (np.uint64(1) << self._half_bits) - np.uint64(1)
        left = numbers >> self._half_bits
        right = numbers & mask
        for key in self._keys:
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            mixed = (mixed >> np.uint64(32)) & mask
            left, right = right, left ^ mixed
        return np.asarray((left << self._half_bits) | right)
