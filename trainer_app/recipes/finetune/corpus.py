"""Presents all files under `data.path` as one sequence of samples."""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset

from trainer_app.recipes.common.files import FileVersion, locate, version_of, walk
from trainer_app.recipes.common.reading.formats import Format, format_of, is_compressed
from trainer_app.recipes.finetune.chat import ChatEncoder, Example
from trainer_app.recipes.finetune.conversations import has_conversation
from trainer_app.recipes.finetune.passages import Passage, Passages
from trainer_app.recipes.finetune.prepared import PreparedSamples, records_to_sample


class Corpus:
    """The passages and the conversations under a path, in the order of its files.

    Args:
        field: The column that holds a record's text.
        limit: The most bytes in a passage.
        chat: Without it, conversations are refused.
    """

    def __init__(
        self, path: str | os.PathLike[str], field: str, limit: int, chat: ChatEncoder | None = None
    ) -> None:
        self.files = list(walk(locate(path)))
        self.prepared: list[PreparedSamples] = []
        parts: list[Any] = [[]]  # ConcatDataset needs at least one.
        for is_in_place, files in itertools.groupby(self.files, lambda f: _is_in_place(f, field)):
            versions = tuple(map(version_of, files))
            if is_in_place:
                parts.append(_indexed(versions, field, limit))
            else:
                self.prepared.append(PreparedSamples(versions, field, limit, chat))
                parts.append(self.prepared[-1])
        self.samples: ConcatDataset[Passage | Example] = ConcatDataset(parts)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Passage | Example:
        if not 0 <= index < len(self):
            raise IndexError(f"passage {index} of {len(self)}")
        return self.samples[index]

    def has_conversations(self) -> bool:
        """Returns whether any of the files holds conversations."""
        return any(part.files_of_conversations() for part in self.prepared)


def read_passages(path: str | os.PathLike[str], field: str, limit: int) -> Corpus:
    """Returns the passages of the documents under `path`."""
    return Corpus(path, field, limit)


def _is_in_place(file: str, field: str) -> bool:
    """Returns whether a file's passages can be read straight from it, in any order."""
    if is_compressed(file):
        return False
    file_format = format_of(file)
    if file_format is not Format.JSON_LINES:
        return file_format is Format.TEXT
    first = next(records_to_sample(file, field), None)
    return first is None or not has_conversation(first, field)


@functools.lru_cache(maxsize=64)
def _indexed(versions: Sequence[FileVersion], field: str, limit: int) -> Passages:
    """Lets the splits of a data set share one reading of the files."""
    return Passages([version.file for version in versions], field, limit)
