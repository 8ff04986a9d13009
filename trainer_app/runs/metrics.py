"""metrics.csv: one row per logged step, across restarts. Whatever is taken out of it goes to set-aside/."""

import csv
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from trainer_app.runs.files import replacing, shown, unused_name

SET_ASIDE = "set-aside"
Row = dict[str, str]
_IN_MEMORY = 8 * 2**20  # bytes of the private copy, beyond which it moves to a file without a name
_EDITOR_PAUSE = 1.0  # seconds for which a file may be missing while an editor saves it


def _line(cells: Iterable[str]) -> bytes:
    """One line of CSV. The writer quotes only the line breaks that its own terminator holds, so it is given both."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode(errors="backslashreplace") + b"\n"


def _heading(name: str) -> str:
    """A metric's name as a column's. A spreadsheet would run a cell that starts like a formula."""
    name = name.replace("\0", r"\0").strip() or repr(name)
    return "'" + name if name.startswith(("=", "+", "-", "@")) else name


class _Reader:
    """Reads the rows that can be read, in rising steps. `fault` describes the first line that cannot."""

    def __init__(self, file: IO[bytes]) -> None:
        self.fault: str | None = None
        self._file = file
        self._lines = self._split()
        self.columns = [heading.strip() for heading in next(self._lines, ["step"])]
        if "step" not in self.columns:
            self.fault = "its first line has no column step between commas"
            self.columns, self._lines = ["step"], iter(())

    def _decoded(self) -> Iterator[str]:
        for line in self._file:
            if b"\0" in line:
                self.fault = self.fault or "it holds NUL bytes"
            else:
                yield line.decode("utf-8-sig")

    def _split(self) -> Iterator[list[str]]:
        try:
            lines = csv.reader(self._decoded(), strict=True, skipinitialspace=True)
            yield from (cells for cells in lines if "".join(cells).strip())
        except (csv.Error, UnicodeDecodeError) as error:
            self.fault = self.fault or str(error)

    def __iter__(self) -> Iterator[Row]:
        newest = -1
        for cells in self._lines:
            row = dict(zip(self.columns, cells, strict=False))
            step = row.get("step", "")
            if (
                step.isdecimal()
                and int(step) > newest
                and len(cells) <= len(self.columns)
                and not row.get("")
            ):
                newest = int(step)
                yield row
            else:
                self.fault = (
                    self.fault or f"the line {','.join(cells)[:40]!r} is not the next step's row"
                )


class MetricsFile:
    """Appends rows to the file. Values for the newest row's step, or an earlier one, join that row.

    It keeps a private copy of all rows, from which it puts the file right if another program rewrites it.
    """

    def __init__(
        self, path: Path, through: int | None, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        """Keeps the rows up to step `through`, and sets the later ones aside: the run will log those steps again."""
        self.path = path
        self._warn = warn
        self._columns = ["step"]
        self._row: Row = {}  # the newest
        self._row_start = 0
        self._copy = self._filled([])
        if path.exists():
            self._take_over(-1 if through is None else through)
        self._publish()

    def _take_over(self, through: int) -> None:
        with open(self.path, "rb") as file:
            reader = _Reader(file)
            self._columns = list(dict.fromkeys(["step", *filter(None, reader.columns)]))
            later = self._spool()

            def kept() -> Iterator[Row]:
                for row in reader:
                    if int(row["step"]) <= through:
                        yield row
                    else:
                        later.write(self._format(row))

            self._copy = self._filled(kept())
            if reader.fault:
                aside = self._set_aside(file)
                self._warn(
                    f"{shown(self.path)} cannot be read in full: {reader.fault}.\n"
                    f"It goes on with the rows that could be read. The file as it was is {aside}."
                )
            elif later.tell():
                aside = self._set_aside(later, header=_line(self._columns))
                if through < 0:
                    self._warn(
                        f"with no checkpoint, the run begins again at step 0. Its earlier rows are in {aside}."
                    )

    def _spool(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(_IN_MEMORY, prefix=".", dir=str(self.path.parent))

    def _format(self, row: Row) -> bytes:
        return _line(row.get(column, "") for column in self._columns)

    def _filled(self, rows: Iterable[Row]) -> IO[bytes]:
        """A new private copy that holds these rows."""
        copy = self._spool()
        copy.write(_line(self._columns))
        for row in rows:
            self._row, self._row_start = row, copy.tell()
            copy.write(self._format(row))
        return copy

    def _set_aside(self, content: IO[bytes], header: bytes = b"") -> str:
        folder = self.path.parent / SET_ASIDE
        folder.mkdir(exist_ok=True)
        target = unused_name(folder, "metrics-{}.csv")
        content.seek(0)
        with replacing(target) as file:
            file.write(header)
            shutil.copyfileobj(content, file)
        return shown(target)

    def _publish(self) -> None:
        """Replaces the file with the private copy."""
        self._copy.seek(0)
        with replacing(self.path) as file:
            shutil.copyfileobj(self._copy, file)
            self._written = os.fstat(file.fileno()).st_ino, file.tell()

    def _open(self) -> IO[bytes]:
        if not self.path.exists():
            time.sleep(_EDITOR_PAUSE)
        return open(self.path, "r+b")

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Raises OSError if the file is gone or cannot be written."""
        cells = {_heading(name): repr(value) for name, value in values.items() if name != "step"}
        new_columns = [name for name in cells if name not in self._columns]
        if new_columns:
            self._columns += new_columns
            self._copy.seek(0)
            self._copy = self._filled(_Reader(self._copy))
        if step > int(self._row.get("step", -1)):
            self._row, self._row_start = {"step": str(step)}, self._copy.seek(0, os.SEEK_END)
        self._row.update(cells)
        self._write_newest_row(self._copy)
        with self._open() as file:
            status = os.fstat(file.fileno())
            if (status.st_ino, status.st_size) != self._written:
                aside = self._set_aside(file)
                self._warn(
                    f"another program rewrote {shown(self.path)}. It is put right, and that version is {aside}."
                )
            elif not new_columns:
                self._written = status.st_ino, self._write_newest_row(file)
                return
        self._publish()

    def _write_newest_row(self, file: IO[bytes]) -> int:
        """Returns the file's new size."""
        file.seek(self._row_start)
        file.write(self._format(self._row))
        file.truncate()
        return file.tell()
