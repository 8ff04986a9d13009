"""Reads the records of a file in any format that has them."""

from collections.abc import Iterable, Iterator

from trainer_app.recipes.common.reading import json_files, tables
from trainer_app.recipes.common.reading.formats import Format, format_of, numbered_lines
from trainer_app.recipes.common.reading.record import Record, normal_name


def records_in(file: str, columns: Iterable[str]) -> Iterator[Record]:
    """Returns the records of a file that is not plain text. They may lack all but `columns`."""
    wanted = {normal_name(name) for name in columns}
    match format_of(file):
        case Format.JSON_ARRAY:
            return json_files.records_in_array(file)
        case Format.CSV:
            return tables.records_in_csv(file, ",;\t", wanted)
        case Format.TSV:
            return tables.records_in_csv(file, "\t,;", wanted)
        case Format.PARQUET:
            return tables.records_in_parquet(file, wanted)
    return json_files.records_in_lines(numbered_lines(file), file)


def documents_in(records: Iterable[Record], field: str) -> Iterator[str]:
    """Yields the text in that column of each record, unless it is blank."""
    for record in records:
        document = record.document(field)
        if document.strip():
            yield document
