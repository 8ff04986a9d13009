"""Presents text and JSON Lines files as one sequence of short passages, read on demand."""

import bisect
import functools
import os
from typing import NamedTuple, TextIO

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.common.files import locate, walk
from trainer_app.recipes.finetune.json_lines import documents_in, is_json_lines

BLOCK = 2**15
"""The characters for each entry of the index. Fetching one passage reads one block."""


class Passage(NamedTuple):
    """A piece of a document, and whether it is the last one."""

    text: str
    ends_document: bool


class Block(NamedTuple):
    """An entry of the index: where a block of a file begins."""

    file: str
    position: int  # for `seek`
    line: int  # counted from 1
    first_passage: int  # counted over all files


class _FileVersion(NamedTuple):
    """A file, and what changes when it is edited."""

    file: str
    size: int
    modified_ns: int


class Passages:
    """Every passage in some files. A text file is one document, and so is a line of JSON Lines.

    Building it reads all files once, so a malformed line is found before training. Only a sparse
    index is kept in memory.

    Args:
        field: The key under which a line of JSON Lines has its text.
        limit: The most bytes in a passage.
    """

    def __init__(self, files: list[str], field: str, limit: int) -> None:
        self.field = field
        self.limit = limit
        self.blocks: list[Block] = []
        self.length = 0
        for file in files:
            self._add_to_index(file)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Passage:
        if not 0 <= index < self.length:
            raise IndexError(f"passage {index} of {self.length}")
        number = bisect.bisect_right(self.blocks, index, key=lambda block: block.first_passage) - 1
        block = self.blocks[number]
        with _open(block.file) as stream:
            stream.seek(block.position)
            text = _read_block(block.file, stream)
            passages = self._cut_block(block, text, stream)
        index_in_block = index - block.first_passage
        if index_in_block >= len(passages):
            raise Failed(
                f"data.path: {block.file} has changed since the run began.\n"
                "Restore it and start again."
            )
        return passages[index_in_block]

    def _add_to_index(self, file: str) -> None:
        with _open(file) as stream:
            position = stream.tell()
            line = 1
            while text := _read_block(file, stream):
                block = Block(file, position, line, first_passage=self.length)
                position = stream.tell()
                line += text.count("\n")
                self.blocks.append(block)
                self.length += len(self._cut_block(block, text, stream))

    def _cut_block(self, block: Block, text: str, stream: TextIO) -> list[Passage]:
        """Returns the passages in a block's text, which has just been read from the stream."""
        _check_unicode(text, block.file, block.line)
        if is_json_lines(block.file):
            passages = []
            for document in documents_in(text, self.field, block.file, block.line):
                passages += cut(document, self.limit)
            return passages
        if not text.strip():
            return []
        return cut(text, self.limit, ends_document=_is_at_end(stream))


def read_passages(path: str | os.PathLike[str], field: str, limit: int) -> Passages:
    """Returns the passages under `path`. The splits of a data set share one reading of it."""
    versions = []
    for file in walk(locate(path)):
        status = os.stat(file)
        versions.append(_FileVersion(file, status.st_size, status.st_mtime_ns))
    return _cached_passages(tuple(versions), field, limit)


def cut(text: str, limit: int, ends_document: bool = True) -> list[Passage]:
    """Cuts text into passages of at most `limit` bytes of UTF-8, which add up to the text.

    A passage ends with a line or a word, where such an end is in its second half.
    """
    passages = []
    start = 0
    while start < len(text):
        # Decoding drops a character that the limit has cut in two.
        piece = text[start : start + limit].encode()[:limit].decode(errors="ignore")
        if start + len(piece) < len(text):
            piece = _up_to_last_break(piece)
        start += len(piece)
        passages.append(Passage(piece, ends_document and start == len(text)))
    return passages


def _up_to_last_break(piece: str) -> str:
    middle = len(piece) // 2
    newline = piece.rfind("\n", middle)
    if newline >= 0:
        return piece[: newline + 1]  # A line's end stays with its line.
    space = piece.rfind(" ", middle)
    if space > 0:
        return piece[:space]  # A space goes with the next word, as tokenizers have it.
    return piece


@functools.lru_cache(maxsize=1)
def _cached_passages(versions: tuple[_FileVersion, ...], field: str, limit: int) -> Passages:
    return Passages([version.file for version in versions], field, limit)


def _open(file: str) -> TextIO:
    try:
        # Bad bytes are let through to _check_unicode, which knows their line.
        return open(file, encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise Failed(f"data.path: cannot read {file}: {error.strerror}.") from error


def _read_block(file: str, stream: TextIO) -> str:
    """Reads a block and the rest of its last line."""
    text = stream.read(BLOCK)
    if is_json_lines(file):
        return text + stream.readline()
    return text + stream.readline(BLOCK)  # In plain text, a line may be endless.


def _is_at_end(stream: TextIO) -> bool:
    position = stream.tell()
    next_character = stream.read(1)
    stream.seek(position)
    return not next_character


def _check_unicode(text: str, file: str, first_line: int) -> None:
    """Refuses text that was decoded from bytes which are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise Refused(
            f"data.path: {file}, line {line}, is not UTF-8 text.\n"
            "Save the file as UTF-8, or move it out of data.path."
        ) from error
