"""Presents text and JSON Lines files as one sequence of short passages, read on demand."""

import bisect
from typing import NamedTuple, TextIO

from trainer_app.errors import Failed
from trainer_app.recipes.common.reading.formats import (
    JSON_LINES,
    check_unicode,
    open_text,
    read_text_block,
)
from trainer_app.recipes.common.reading.json_files import records_in_lines
from trainer_app.recipes.common.reading.records import documents_in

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
        with open_text(block.file) as stream:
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
        with open_text(file) as stream:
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
        check_unicode(text, block.file, block.line)
        if _is_json_lines(block.file):
            records = records_in_lines(enumerate(text.split("\n"), block.line), block.file)
            passages = []
            for document in documents_in(records, self.field):
                passages += cut(document, self.limit)
            return passages
        if not text.strip():
            return []
        return cut(text, self.limit, ends_document=_is_at_end(stream))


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


def _is_json_lines(file: str) -> bool:
    return file.lower().endswith(JSON_LINES)


def _read_block(file: str, stream: TextIO) -> str:
    """Reads a block and the rest of its last line."""
    if _is_json_lines(file):
        return stream.read(BLOCK) + stream.readline()
    return read_text_block(stream, BLOCK)


def _is_at_end(stream: TextIO) -> bool:
    position = stream.tell()
    next_character = stream.read(1)
    stream.seek(position)
    return not next_character
