"""Reads `metrics.csv` into one series per metric."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray


@dataclass(frozen=True)
class Series:
    """The steps at which a metric was logged, and its values, which may be NaN or infinite."""

    steps: NDArray[np.uint32]
    values: NDArray[np.float64]


def read_history(path: Path) -> dict[str, Series]:
    """Returns the series of each metric that has a value.

    A last line without its newline is still being written, and is left out.
    """
    content = path.read_bytes()
    content = content[: content.rfind(b"\n") + 1]
    if not content:
        return {}
    headings = _read_headings(content)
    if headings[:1] != ["step"]:
        raise ValueError("the first column is not step")
    steps, *columns = _read_table(content, headings).columns
    if steps.null_count:
        raise ValueError("a row has no step")

    history = {}
    for heading, column in zip(headings[1:], columns, strict=True):
        if column.null_count == len(column):
            continue
        logged_steps = steps.filter(column.is_valid()).to_numpy()
        history[_metric_name(heading)] = Series(logged_steps, column.drop_null().to_numpy())
    return history


def _read_headings(content: bytes) -> list[str]:
    text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")
    return next(csv.reader(text))


def _read_table(content: bytes, headings: list[str]) -> pa.Table:
    column_types = dict.fromkeys(headings, pa.float64())
    column_types["step"] = pa.uint32()
    # Only an empty cell is null: a logged nan says that the run diverged.
    convert_options = arrow_csv.ConvertOptions(column_types=column_types, null_values=[""])
    read_options = arrow_csv.ReadOptions(use_threads=False)
    return arrow_csv.read_csv(
        pa.BufferReader(content), read_options, convert_options=convert_options
    )


def _metric_name(heading: str) -> str:
    """Removes the quote that keeps a spreadsheet from running a heading as a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", heading)
