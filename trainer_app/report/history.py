"""Reading `metrics.csv` into one series per metric."""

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
    """The steps at which a metric was logged, and its values there, which may be NaN or infinite."""

    steps: NDArray[np.uint32]
    values: NDArray[np.float64]


def read_history(path: Path) -> dict[str, Series]:
    """The metrics that have a value. A last line without its newline is still being written, and is left out."""
    data = path.read_bytes()
    data = data[: data.rfind(b"\n") + 1]
    if not data:
        return {}
    names = next(csv.reader(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="")))
    if names[:1] != ["step"]:
        raise ValueError("the first column is not step")
    # Only an empty cell is null: a logged nan says that the run diverged.
    cells = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.float64()) | {"step": pa.uint32()}, null_values=[""]
    )
    table = arrow_csv.read_csv(
        pa.BufferReader(data), arrow_csv.ReadOptions(use_threads=False), convert_options=cells
    )
    steps, *columns = table.columns
    if steps.null_count:
        raise ValueError("a row has no step")
    return {
        _metric(name): Series(
            steps.filter(column.is_valid()).to_numpy(), column.drop_null().to_numpy()
        )
        for name, column in zip(names[1:], columns, strict=True)
        if column.null_count < len(column)
    }


def _metric(heading: str) -> str:
    """Undoes the quote that keeps a spreadsheet from running a heading as a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", heading)
