"""Standard streams that cannot fail, so that a closed pipe or a full disk never changes the exit status."""

import io
import os
import select
import sys
from typing import Any, TextIO


class _Lossy(io.FileIO):
    """Drops what cannot be written. Left in a buffer, it would fail again at each fork and at the exit."""

    def write(self, data: Any) -> int:
        try:
            while (
                written := super().write(data)
            ) is None:  # a full pipe that someone made non-blocking
                select.select([], [self], [])
        except OSError:
            return len(data)
        return written


def _lossy(stream: TextIO | None, fd: int) -> TextIO:
    buffer = io.BufferedWriter(_Lossy(fd, "w", closefd=False))
    if stream is None:
        return io.TextIOWrapper(buffer, "utf-8", "replace")
    by_line = bool(stream.line_buffering or getattr(stream, "write_through", False))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=by_line)


def protect() -> None:
    """Replaces Python's own stdout and stderr. A closed descriptor gets /dev/null, or the next file would take it."""
    for fd in 0, 1, 2:
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # gets the lowest free number
    if sys.stdout is sys.__stdout__:
        sys.stdout = _lossy(sys.stdout, 1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _lossy(sys.stderr, 2)
