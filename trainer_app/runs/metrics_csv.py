"""The format of metrics.csv: how its lines are written, and how a damaged file is read."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import IO

Row = dict[str, str]


def format_line(cells: Iterable[str]) -> bytes:
    """Returns one line of CSV, which ends in a newline."""
    text = io.StringIO()
    # The writer quotes only the line breaks that its terminator holds, so it is given both.
    csv.writer(text, lineterminator="\r\n").writerow(cells)
    line = text.getvalue().removesuffix("\r\n")
    return line.encode(errors="backslashreplace") + b"\n"


def column_name(metric: str) -> str:
    """Returns the heading of a metric's column."""
    name = metric.replace("\0", r"\0").strip() or repr(metric)
    if name.startswith(("=", "+", "-", "@")):
        return "'" + name  # A spreadsheet would run a cell that starts like a formula.
    return name


class RowReader:
    """Iterates over the rows that can be read, in rising steps, and skips all other lines.

    Attributes:
        columns: The headings in the first line.
        fault: Describes the first line so far that could not be read, if there was one.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.fault: str | None = None
        self._file = file
        self._lines = self._split_lines()
        headings = next(self._lines, ["step"])
        self.columns = [heading.strip() for heading in headings]
        if "step" not in self.columns:
            self.fault = "its first line has no column step between commas"
            self.columns = ["step"]
            self._lines = iter(())

    def __iter__(self) -> Iterator[Row]:
        newest_step = -1
        for cells in self._lines:
            row = dict(zip(self.columns, cells, strict=False))
            step = row.get("step", "")
            has_cell_without_heading = len(cells) > len(self.columns) or row.get("")
            if step.isdecimal() and int(step) > newest_step and not has_cell_without_heading:
                newest_step = int(step)
                yield row
            else:
                self._note_fault(f"the line {','.join(cells)[:40]!r} is not the next step's row")

    def _split_lines(self) -> Iterator[list[str]]:
        """Yields the cells of each line that is not blank."""
        try:
            for cells in csv.reader(self._decode_lines(), strict=True, skipinitialspace=True):
                if "".join(cells).strip():
                    yield cells
        except (csv.Error, UnicodeDecodeError) as error:
            self._note_fault(str(error))

    def _decode_lines(self) -> Iterator[str]:
        for line in self._file:
            if b"\0" in line:
                self._note_fault("it holds NUL bytes")
            else:
                yield line.decode("utf-8-sig")

    def _note_fault(self, fault: str) -> None:
        if not self.fault:
            self.fault = fault
