"""Reads any part of many files as if they were one."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from trainer_app.errors import Failed


class JoinedFiles:
    """Files end to end. It keeps neither their content nor an open file.

    Args:
        root: What each file's path begins with.
        lengths: How many items each file has, such as bytes or tokens.
    """

    def __init__(self, root: str, files: Sequence[str], lengths: Sequence[int]) -> None:
        self.root = os.fsencode(root)
        # These are arrays, because a forked loader worker would come to copy a list of objects.
        self.names = np.array([os.fsencode(file.removeprefix(root)) for file in files], dtype=bytes)
        self.starts = np.cumsum([0, *lengths])  # where each file starts, and then the total

    def __len__(self) -> int:
        return int(self.starts[-1])

    def file(self, number: int) -> str:
        """Returns a file's path."""
        return os.fsdecode(self.root + self.names[number])

    def pieces(self, span: slice) -> Iterator[tuple[int, int, int]]:
        """Yields each file that a span touches: its number, the first item in it, and how many."""
        position, stop, _ = span.indices(len(self))
        while position < stop:
            number = int(self.starts.searchsorted(position, side="right")) - 1
            count = min(stop, int(self.starts[number + 1])) - position
            yield number, position - int(self.starts[number]), count
            position += count

    def read(self, number: int, offset: int, size: int) -> bytes:
        """Returns exactly `size` bytes of a file, or fails with a message that names it."""
        file = self.file(number)
        try:
            with open(file, "rb", buffering=0) as stream:
                piece = os.pread(stream.fileno(), size, offset)
        except OSError as error:
            raise Failed(f"data.path: cannot read {file}: {error.strerror}.") from error
        if len(piece) < size:
            raise Failed(
                f"data.path: {file} has shrunk since the run began.\nRestore it and start again."
            )
        return piece
