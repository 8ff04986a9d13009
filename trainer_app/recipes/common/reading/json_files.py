"""Reads the records in JSON Lines and in a JSON array."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from trainer_app.errors import Refused
from trainer_app.recipes.common.reading.formats import check_unicode, open_text
from trainer_app.recipes.common.reading.record import Record

LONGEST_ARRAY = 2**30  # characters


def records_in_lines(lines: Iterable[tuple[int, str]], file: str) -> Iterator[Record]:
    """Yields the object in each of these numbered lines of a file, without the blank lines."""
    for number, line in lines:
        if not line.strip():
            continue
        where = f"data.path: {file}, line {number}"
        fix = 'Each line must be one object, as in {"text": "..."}.'
        yield _as_record(_parse(line.rstrip("\n"), file, number, fix), where)


def records_in_array(file: str) -> Iterator[Record]:
    """Yields the objects in a file that holds one array. It has all of them in memory."""
    with open_text(file) as stream:
        text = stream.read(LONGEST_ARRAY + 1)
    if len(text) > LONGEST_ARRAY:
        raise Refused(
            f"data.path: {file} is a JSON array of more than {LONGEST_ARRAY:,} characters.\n"
            "Save it as JSON Lines or Parquet, which may have any size."
        )
    check_unicode(text, file, first_line=1)
    fix = "The file must be one array of objects, or have one object in each line."
    for number, item in enumerate(_parse(text, file, 1, fix), 1):
        yield _as_record(item, f"data.path: {file}, item {number}")


def _parse(text: str, file: str, first_line: int, fix: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise Refused(f"data.path: {file}, {place}, is not JSON: {error.msg}.\n{fix}") from error
    except (RecursionError, ValueError) as error:  # It is nested too deeply, or has a huge number.
        raise Refused(f"data.path: {file}, line {first_line}: {error}.\n{fix}") from error


def _as_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise Refused(f'{where}, is not an object.\nWrite it as {{"text": "..."}}.')
    return Record(value, where)
