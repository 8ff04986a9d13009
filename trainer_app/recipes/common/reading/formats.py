"""Tells a file's format from its name, and opens it as text."""

import enum
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import pyarrow as pa

from trainer_app.errors import Failed, Refused

JSON_LINES = (".jsonl", ".ndjson", ".json", ".jsonlines")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class Format(enum.Enum):
    """A kind of file. The value is its name in the plan."""

    TEXT = "text"
    JSON_LINES = "JSON Lines"
    JSON_ARRAY = "JSON array"
    CSV = "CSV"
    TSV = "TSV"
    PARQUET = "Parquet"


_BY_SUFFIX = {".csv": Format.CSV, ".tsv": Format.TSV, ".parquet": Format.PARQUET}
_BY_SUFFIX |= dict.fromkeys(JSON_LINES, Format.JSON_LINES)


def format_of(file: str) -> Format:
    """Returns a file's format. A JSON file holds an array if it begins like one."""
    name = file.lower()
    if is_compressed(file):
        name = os.path.splitext(name)[0]
    suffix = os.path.splitext(name)[1]
    if suffix in JSON_LINES and _first_character(file) == "[":
        return Format.JSON_ARRAY
    return _BY_SUFFIX.get(suffix, Format.TEXT)


def is_compressed(file: str) -> bool:
    """Returns whether a file's name says that it is compressed."""
    return _codec_of(file) is not None


@contextmanager
def open_text(file: str) -> Iterator[TextIO]:
    """Opens a file as UTF-8, with any line ends. Give what is read to `check_unicode`."""
    codec = _codec_of(file)
    try:
        with open(file, "rb") as raw:
            content = pa.input_stream(raw, compression=codec) if codec else raw
            # Bad bytes are let through to check_unicode, which knows their line.
            with io.TextIOWrapper(content, "utf-8-sig", errors="surrogateescape") as stream:
                yield stream
    except OSError as error:
        if codec and error.errno is None:
            raise Refused(
                f"data.path: {file} does not unpack as {codec}: {error}.\n"
                "Copy it again or, if it is not compressed, correct its name."
            ) from error
        raise Failed(f"data.path: cannot read {file}: {error.strerror}.") from error


def numbered_lines(file: str) -> Iterator[tuple[int, str]]:
    """Yields each line of a text file, with its number."""
    with open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            check_unicode(line, file, number)
            yield number, line


def text_blocks(file: str, size: int) -> Iterator[tuple[str, bool]]:
    """Yields a text file in blocks of about `size` characters, each with whether it is the last."""
    with open_text(file) as stream:
        line = 1
        block = read_text_block(stream, size)
        while block:
            check_unicode(block, file, line)
            line += block.count("\n")
            following = read_text_block(stream, size)
            yield block, not following
            block = following


def read_text_block(stream: TextIO, size: int) -> str:
    """Reads so many characters and the rest of their last line, unless that is endless."""
    return stream.read(size) + stream.readline(size)


def check_unicode(text: str, file: str, first_line: int) -> None:
    """Refuses text that was decoded from bytes which are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise Refused(
            f"data.path: {file}, line {line}, is not UTF-8 text.\n"
            "Save the file as UTF-8, or move it out of data.path."
        ) from error


def _codec_of(file: str) -> str | None:
    return _CODECS.get(os.path.splitext(file)[1].lower())


def _first_character(file: str) -> str:
    with open_text(file) as stream:
        return stream.read(4096).lstrip()[:1]
