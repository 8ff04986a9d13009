"""Cuts text into fixed windows of bytes, for next-byte prediction."""

import os

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.common.builtin_text import python_manual
from trainer_app.recipes.common.checks import check_count
from trainer_app.recipes.common.files import locate, walk
from trainer_app.recipes.common.split import Split


class ByteWindows(Dataset[tuple[Tensor, Tensor]]):
    """Samples of `context` bytes, and as their targets the byte that follows each of them.

    No target is in two samples. Without a `path`, the text is Python's manual.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        split: str = "train",
        context: int = 64,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        max_held_out: int | None = 2048,
    ) -> None:
        check_count("data.context", context)
        self.context = context
        self.text: bytes | FileBytes
        if path is None:
            self.text = python_manual().encode()
            origin = "The built-in text"
        else:
            self.text = FileBytes(path)
            origin = f"data.path={path}"
        if not self.text:
            raise Refused(
                f"data.path={path} is empty.\n"
                "Point it at a text file, or a folder of them (not hidden)."
            )
        window_count = (len(self.text) - 1) // context
        summary = f"{origin} has {len(self.text):,} bytes for a context of {context}"
        self.windows = Split(
            split, window_count, val_fraction, test_fraction, max_held_out, summary
        )

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.windows[index] * self.context
        window = np.frombuffer(self.text[start : start + self.context + 1], dtype=np.uint8)
        tokens = torch.from_numpy(window.astype(np.int64))
        return tokens[:-1], tokens[1:]


class FileBytes:
    """The files under a path, end to end, which can be sliced like `bytes`.

    It keeps neither their content nor an open file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        root = locate(path)
        self.root = os.fsencode(root)
        # These are arrays, because a forked loader worker would come to copy a list of objects.
        names = [os.fsencode(file.removeprefix(root)) for file in walk(root)]
        self.names = np.array(names, dtype=bytes)
        sizes = [os.path.getsize(self.root + name) for name in names]
        self.starts = np.cumsum([0, *sizes])  # where each file starts, and then the total

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, span: slice) -> bytes:
        position, stop, _ = span.indices(len(self))
        pieces = []
        while position < stop:
            number = int(self.starts.searchsorted(position, side="right")) - 1
            file_start = int(self.starts[number])
            file_stop = int(self.starts[number + 1])
            size = min(stop, file_stop) - position
            pieces.append(_read(self.root + self.names[number], position - file_start, size))
            position += size
        return b"".join(pieces)


def _read(file: bytes, offset: int, size: int) -> bytes:
    """Returns exactly `size` bytes of a file, or fails with a message that names it."""
    try:
        with open(file, "rb", buffering=0) as stream:
            piece = os.pread(stream.fileno(), size, offset)
    except OSError as error:
        raise Failed(f"data.path: cannot read {os.fsdecode(file)}: {error.strerror}.") from error
    if len(piece) < size:
        raise Failed(
            f"data.path: {os.fsdecode(file)} has shrunk since the run began.\n"
            "Restore it and start again."
        )
    return piece
