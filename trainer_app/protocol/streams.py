"""Standard streams that cannot fail.

With them, a closed pipe or a full disk never changes the exit status.
"""

import io
import os
import select
import sys
from typing import Any, TextIO


def protect() -> None:
    """Replaces Python's own stdout and stderr with streams that drop what they cannot write.

    A closed standard descriptor gets /dev/null, because the next file to be opened would take it.
    """
    for descriptor in 0, 1, 2:
        try:
            os.fstat(descriptor)
        except OSError:
            null = os.open(os.devnull, os.O_RDWR)  # gets the lowest free number, which is this one
            os.set_inheritable(null, True)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _lossy_stream(sys.stdout, 1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _lossy_stream(sys.stderr, 2)


class _LossyFile(io.FileIO):
    """Drops what cannot be written.

    Left in a buffer, the data would fail again at each fork and at the exit.
    """

    def write(self, data: Any) -> int:
        try:
            written = super().write(data)
            while written is None:  # the pipe is full, and someone has made it non-blocking
                select.select([], [self], [])
                written = super().write(data)
        except OSError:
            return len(data)
        return written


def _lossy_stream(original: TextIO | None, descriptor: int) -> TextIO:
    """Returns a stream with the original's settings. That is None if the descriptor was closed."""
    buffer = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
    if original is None:
        return io.TextIOWrapper(buffer, "utf-8", "replace")
    by_line = bool(original.line_buffering or getattr(original, "write_through", False))
    return io.TextIOWrapper(buffer, original.encoding, original.errors, line_buffering=by_line)
