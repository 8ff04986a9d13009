"""Text as fixed windows of bytes, for next-byte prediction."""

import os
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.checks import check_count
from trainer_app.recipes.files import locate, walk
from trainer_app.recipes.split import Split


def python_manual() -> str:
    """The text behind Python's help(), without tables. Topics quote each other, so a paragraph is kept only once."""
    paragraphs = (
        paragraph for _, text in sorted(topics.items()) for paragraph in text.strip().split("\n\n")
    )
    return "\n\n".join(
        dict.fromkeys(paragraph for paragraph in paragraphs if "+---" not in paragraph)
    )


class FileBytes:
    """Files end to end, sliced like `bytes`. It keeps neither their content nor a descriptor."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        root = locate(path)
        self.root = os.fsencode(root)
        # Arrays, because a forked loader worker would come to copy a list of objects.
        self.names = np.array([os.fsencode(file[len(root) :]) for file in walk(root)], dtype=bytes)
        self.starts = np.cumsum([0, *(os.path.getsize(self.root + name) for name in self.names)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, span: slice) -> bytes:
        position, stop, _ = span.indices(len(self))
        pieces = []
        while position < stop:
            number = int(self.starts.searchsorted(position, side="right")) - 1
            size = min(stop, int(self.starts[number + 1])) - position
            pieces.append(
                _read(self.root + self.names[number], position - int(self.starts[number]), size)
            )
            position += size
        return b"".join(pieces)


def _read(file: bytes, offset: int, size: int) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:
            piece = os.pread(stream.fileno(), size, offset)
    except OSError as error:
        raise Failed(f"data.path: cannot read {os.fsdecode(file)}: {error.strerror}.") from error
    if len(piece) < size:
        raise Failed(
            f"data.path: {os.fsdecode(file)} has shrunk since the run began.\nRestore it and start again."
        )
    return piece


class ByteWindows(Dataset[tuple[Tensor, Tensor]]):
    """Samples of `context` bytes, each with the byte that follows every one of them. No target is in two samples."""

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
        self.text = python_manual().encode() if path is None else FileBytes(path)
        if not self.text:
            raise Refused(
                f"data.path={path} is empty.\nPoint it at a text file, or a folder of them (not hidden)."
            )
        source = "The built-in text" if path is None else f"data.path={path}"
        found = f"{source} has {len(self.text):,} bytes for a context of {context}"
        self.windows = Split(
            split, (len(self.text) - 1) // context, val_fraction, test_fraction, max_held_out, found
        )

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.windows[index] * self.context
        window = np.frombuffer(self.text[start : start + self.context + 1], dtype=np.uint8)
        tokens = torch.from_numpy(window.astype(np.int64))
        return tokens[:-1], tokens[1:]
