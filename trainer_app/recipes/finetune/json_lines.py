"""Reads the documents in JSON Lines, and refuses a malformed line by its number."""

import json
from collections.abc import Iterator

from trainer_app.errors import Refused

JSON_LINES = (".jsonl", ".ndjson", ".json")


def is_json_lines(file: str) -> bool:
    """Returns whether a file's name says that it holds JSON Lines."""
    return file.lower().endswith(JSON_LINES)


def documents_in(text: str, field: str, file: str, first_line: int) -> Iterator[str]:
    """Yields the string under `field` in each line, without blank lines and blank strings.

    `text` is whole lines of `file`, from the line number `first_line` on.
    """
    for number, line in enumerate(text.split("\n"), first_line):
        if not line.strip():
            continue
        document = _parse_line(line, field, where=f"data.path: {file}, line {number}")
        if document.strip():
            yield document


def _parse_line(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise Refused(
            f"{where}, column {error.colno}, is not JSON: {error.msg}.\n"
            f'Each line must be one object, as in {{"{field}": "..."}}.'
        ) from error
    if not isinstance(record, dict):
        raise Refused(
            f'{where}, is not an object.\nWrite one per line, as in {{"{field}": "..."}}.'
        )
    if field not in record:
        raise Refused(
            f"{where}, has no {field!r}, only {list(record)}.\n"
            "Add it, or choose another data.text_field."
        )
    document = record[field]
    if not isinstance(document, str):
        raise Refused(f"{where}: {field!r} is {json.dumps(document)[:40]}.\nIt must be a string.")
    try:
        document.encode()
    except UnicodeEncodeError as error:
        raise Refused(
            f"{where}, has half of a \\u surrogate pair.\nComplete it or remove it."
        ) from error
    return document
