"""metrics.csv: one row per logged step, across restarts."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer_app.runs.files import replacing


def _line(cells: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


def _heading(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + name if name.startswith(("=", "+", "-", "@")) else name


class MetricsFile:
    """Rows only ever move forward: values for the newest row's step, or an earlier one, join that row."""

    def __init__(self, path: Path, through: int | None) -> None:
        """Keeps the rows up to step `through`. A run that resumes will log the later ones again."""
        self.path = path
        self.columns = ["step"]
        self.row: dict[str, str] = {}
        self.offset = 0  # where the newest row starts
        self._rewrite(through if through is not None else -1)

    def _rows(self) -> Iterator[dict[str, str]]:
        if self.path.exists():
            with open(self.path, encoding="utf-8-sig", errors="replace", newline="") as file:
                yield from csv.DictReader(line for line in file if line.endswith("\n"))

    def _cells(self) -> list[str]:
        return [self.row.get(column) or "" for column in self.columns]

    def _rewrite(self, through: int) -> None:
        rows = (row for row in self._rows() if (row.get("step") or "").isdecimal() and int(row["step"]) <= through)
        self.row = {}
        with replacing(self.path) as file:
            for row in rows:
                if not self.row:
                    self.columns = list(dict.fromkeys([*filter(None, row), *self.columns]))
                    file.write(_line(self.columns))
                self.row, self.offset = row, file.tell()
                file.write(_line(self._cells()))
            if not self.row:
                file.write(_line(self.columns))
            self.end = file.tell()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        cells = {_heading(name): repr(value) for name, value in values.items() if name != "step"}
        newest = int(self.row.get("step", -1))
        if new := [name for name in cells if name not in self.columns]:
            self.columns += new
            self._rewrite(newest)
        if step > newest:
            self.row, self.offset = {"step": str(step)}, self.end
        self.row.update(cells)
        with open(self.path, "r+b") as file:
            file.seek(self.offset)
            file.write(_line(self._cells()))
            self.end = file.truncate()
