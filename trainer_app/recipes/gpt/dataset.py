"""Cuts text into fixed windows of bytes, for next-byte prediction."""

import os

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainer_app.errors import Refused
from trainer_app.recipes.common.builtin_text import python_manual
from trainer_app.recipes.common.checks import check_count
from trainer_app.recipes.common.files import SHARD_SUFFIXES, locate, walk
from trainer_app.recipes.common.joined_files import JoinedFiles
from trainer_app.recipes.common.split import Split

_LOOKED_AT = 2**16  # bytes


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

    def trainer_app_notes(self, samples: int | None) -> list[tuple[str, str]]:
        """Returns a warning for the plan, if the files seem to hold token ids and not text."""
        if not isinstance(self.text, FileBytes) or not (file := self.text.first_like_tokens()):
            return []
        warning = (
            f"data.path: {file} does not look like text, but data=text trains on its bytes.\n"
            "If it holds token ids, use data=tokens, with model.vocab_size."
        )
        return [("warning", warning)]


class FileBytes(JoinedFiles):
    """The files under a path, end to end, which can be sliced like `bytes`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        root = locate(path)
        files = list(walk(root))
        super().__init__(root, files, [os.path.getsize(file) for file in files])

    def __getitem__(self, span: slice) -> bytes:
        return b"".join(self.read(*piece) for piece in self.pieces(span))

    def first_like_tokens(self) -> str | None:
        """Returns a file that is named like a shard, or has a zero byte where the data begins."""
        for number in range(len(self.names)):
            if self.file(number).lower().endswith(SHARD_SUFFIXES):
                return self.file(number)
        for piece in self.pieces(slice(_LOOKED_AT)):
            if 0 in self.read(*piece):
                return self.file(piece[0])
        return None
