"""Reads the rows of CSV, TSV and Parquet files."""

import csv
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer_app.errors import Refused
from trainer_app.recipes.common.reading.formats import numbered_lines
from trainer_app.recipes.common.reading.record import Record, normal_name

_LONGEST_VALUE = 2**28  # characters
_ROWS_AT_ONCE = 256
_HOW_TO_QUOTE = (
    "Put a value that holds the separator or a quote in double quotes, and double the quotes in "
    "it, as a spreadsheet does."
)


def records_in_csv(file: str, separators: str, wanted: Collection[str]) -> Iterator[Record]:
    """Yields the rows below the header, without the empty ones.

    Args:
        separators: The characters that may separate the columns. The header shows which one does.
        wanted: The columns that will be read, by their normal names.
    """
    header = _first_filled_line(file, separators)
    separator = max(separators, key=header.count)
    has_spaces = 0 < header.count(separator) == header.count(f"{separator} ")
    rows = _rows(file, separator, has_spaces)
    header_line, names = next(rows, (0, []))
    for name in names:
        if normal_name(name) in wanted and names.count(name) > 1:
            raise Refused(
                f"data.path: {file}, line {header_line}, has two columns {name!r}.\nRename one."
            )
    for line, values in rows:
        where = f"data.path: {file}, line {line}"
        if len(values) < len(names) or any(values[len(names) :]):
            raise Refused(
                f"{where}, has {len(values)} values separated by {separator!r}, but the header in "
                f"line {header_line} has {len(names)}.\nThe first line must name the columns. "
                f"{_HOW_TO_QUOTE}"
            )
        if separator == "\t" and _are_several_rows(values):
            raise Refused(
                f"{where}, has a quote that makes one value of several lines, each of which looks "
                f"like a row.\n{_HOW_TO_QUOTE} If it is one value, save the file as CSV."
            )
        yield Record(dict(zip(names, values, strict=False)), where, is_all_text=True)


def records_in_parquet(file: str, wanted: Collection[str]) -> Iterator[Record]:
    """Yields the rows that have a value in any of the `wanted` columns. It reads no others."""
    number = 0
    try:
        with open(file, "rb") as raw:
            table = pq.ParquetFile(raw)
            names = table.schema_arrow.names
            # With none of them, the first row is refused, with a list of the columns that it has.
            columns = [name for name in names if normal_name(name) in wanted] or names
            for batch in table.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False):
                for values in batch.to_pylist():
                    number += 1
                    if any(value is not None for value in values.values()):
                        values = {name: _without_nulls(each) for name, each in values.items()}
                        yield Record(values, f"data.path: {file}, row {number}")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Refused(
            f"data.path: {file} does not open as Parquet: {str(error).strip()}\n"
            "Copy it again or, if it has another format, correct its name."
        ) from error


def _without_nulls(value: Any) -> Any:
    """Drops the keys that are null, since Parquet gives each object the keys of all the others."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _are_several_rows(values: list[str]) -> bool:
    """Returns whether a TSV's row seems to be several, as where nothing was meant to be quoted."""
    lines = "\t".join(values).split("\n")
    if len(lines) == 1 or len(values) == 1:
        return False
    return all(line.count("\t") == len(values) - 1 for line in lines if line)


def _first_filled_line(file: str, separators: str) -> str:
    filled = (line for _, line in numbered_lines(file) if line.strip(f'{separators}" \n'))
    return next(filled, "")


def _rows(file: str, separator: str, has_spaces: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not empty, with the line in which it begins.

    With `has_spaces`, the spaces after a separator are no part of the value.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_VALUE))
    lines = (line for _, line in numbered_lines(file))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=has_spaces, strict=True)
    first_line = 1
    try:
        for values in reader:
            if any(value.strip() for value in values):
                yield first_line, values
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise Refused(
            f"data.path: {file}, line {first_line}, is not a valid row: {error}.\n{_HOW_TO_QUOTE}"
        ) from error
