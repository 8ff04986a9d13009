"""Text and JSON Lines files as one sequence of short passages, read from disk on demand."""

import bisect
import functools
import json
import os
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.files import locate, walk

JSON_LINES = (".jsonl", ".ndjson", ".json")
BLOCK = 1 << 15
"""Characters per entry of the index. Fetching one passage reads one block."""


class Passage(NamedTuple):
    text: str
    ends_document: bool


class Block(NamedTuple):
    file: str
    position: int
    line: int
    first_passage: int


def cut(text: str, limit: int, ends_document: bool = True) -> list[Passage]:
    """Pieces of at most `limit` bytes of UTF-8 that add up to `text`, ending at a line or word where one is near."""
    pieces, start = [], 0
    while start < len(text):
        piece = text[start : start + limit].encode()[:limit].decode(errors="ignore")
        if start + len(piece) < len(text):
            half = len(piece) // 2
            # A line's end stays with it. A space goes with the next word, as tokenizers have it.
            piece = piece[: piece.rfind("\n", half) + 1 or max(piece.rfind(" ", half), 0) or None]
        start += len(piece)
        pieces.append(Passage(piece, ends_document and start == len(text)))
    return pieces


class Passages:
    """Every passage under a path. A text file is one document, and so is each line of JSON Lines.

    Building it reads all files once, so a malformed line is found before training. Only a sparse index is kept.
    """

    def __init__(self, files: list[str], field: str, limit: int) -> None:
        self.field, self.limit = field, limit
        self.blocks: list[Block] = []
        self.length = 0
        for file in files:
            with _open(file) as stream:
                position, line = stream.tell(), 1
                while text := _read_block(file, stream):
                    block = Block(file, position, line, self.length)
                    position, line = stream.tell(), line + text.count("\n")
                    self.blocks.append(block)
                    self.length += len(self._parse(block, text, stream))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Passage:
        if not 0 <= index < self.length:
            raise IndexError(f"passage {index} of {self.length}")
        block = self.blocks[
            bisect.bisect_right(self.blocks, index, key=lambda block: block.first_passage) - 1
        ]
        with _open(block.file) as stream:
            stream.seek(block.position)
            passages = self._parse(block, _read_block(block.file, stream), stream)
        if index - block.first_passage >= len(passages):
            raise Failed(
                f"data.path: {block.file} has changed since the run began.\nRestore it and start again."
            )
        return passages[index - block.first_passage]

    def _parse(self, block: Block, text: str, stream: TextIO) -> list[Passage]:
        _check_unicode(text, block.file, block.line)
        if _is_json_lines(block.file):
            return [
                passage
                for record in self._records(block, text)
                for passage in cut(record, self.limit)
            ]
        position = stream.tell()
        is_last = not stream.read(1)
        stream.seek(position)
        return cut(text, self.limit, is_last) if text.strip() else []

    def _records(self, block: Block, text: str) -> Iterator[str]:
        for number, line in enumerate(text.split("\n"), block.line):
            if not line.strip():
                continue
            where = f"data.path: {block.file}, line {number}"
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise Refused(
                    f"{where}, column {error.colno}, is not JSON: {error.msg}.\n"
                    f'Each line must be one object, as in {{"{self.field}": "..."}}.'
                ) from error
            if not isinstance(record, dict):
                raise Refused(
                    f'{where}, is not an object.\nWrite one per line, as in {{"{self.field}": "..."}}.'
                )
            if self.field not in record:
                raise Refused(
                    f"{where}, has no {self.field!r}, only {list(record)}.\nAdd it, or choose another data.text_field."
                )
            document = record[self.field]
            if not isinstance(document, str):
                raise Refused(
                    f"{where}: {self.field!r} is {json.dumps(document)[:40]}.\nIt must be a string."
                )
            try:
                document.encode()
            except UnicodeEncodeError as error:
                raise Refused(
                    f"{where}, has half of a \\u surrogate pair.\nComplete it or remove it."
                ) from error
            if document.strip():
                yield document


def read_passages(path: str | os.PathLike[str], field: str, limit: int) -> Passages:
    """The passages under `path`. The splits of a data set share one reading of the files."""
    stamps = ((file, os.stat(file)) for file in walk(locate(path)))
    return _indexed(
        tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in stamps), field, limit
    )


@functools.lru_cache(maxsize=1)
def _indexed(stamps: tuple[tuple[str, int, int], ...], field: str, limit: int) -> Passages:
    return Passages([file for file, _, _ in stamps], field, limit)


def _is_json_lines(file: str) -> bool:
    return file.lower().endswith(JSON_LINES)


def _open(file: str) -> TextIO:
    try:
        # Bad bytes are let through to _check_unicode, which knows their line.
        return open(file, encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise Failed(f"data.path: cannot read {file}: {error.strerror}.") from error


def _read_block(file: str, stream: TextIO) -> str:
    """A block and the rest of its last line, which in plain text may be endless."""
    return stream.read(BLOCK) + stream.readline(-1 if _is_json_lines(file) else BLOCK)


def _check_unicode(text: str, file: str, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise Refused(
            f"data.path: {file}, line {line}, is not UTF-8 text.\nSave the file as UTF-8, or move it out of data.path."
        ) from error
