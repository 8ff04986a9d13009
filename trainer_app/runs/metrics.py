"""Keeps metrics.csv at one row per logged step, across restarts.

Whatever is taken out of the file goes to the folder set-aside/.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from trainer_app.runs.files import display_path, replacing, unused_name
from trainer_app.runs.metrics_csv import Row, RowReader, column_name, format_line

SET_ASIDE = "set-aside"
_MAX_BYTES_IN_MEMORY = 8 * 2**20  # Beyond this, the private copy moves to a file without a name.
_EDITOR_SAVE_SECONDS = 1.0  # The file may be missing for this long while an editor saves it.


class MetricsFile:
    """Appends rows to metrics.csv.

    It keeps a private copy of all rows, from which it restores the file if another program
    rewrites it.

    Args:
        path: The file, which need not exist.
        through: The step that the run goes on from, or None if it begins. Later rows are set
            aside, because the run will log those steps again.
        warn: Shows a warning to the user.
    """

    def __init__(
        self, path: Path, through: int | None, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self.path = path
        self._warn = warn
        self._columns = ["step"]
        self._newest_row: Row = {}
        self._newest_row_offset = 0  # It is the same in the file and in the private copy.
        self._private_copy = self._new_private_copy()
        if path.exists():
            self._load_existing_file(through)
        self._expected_inode_and_size = self._publish()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Writes a step's values. Those of the newest row's step, or an earlier one, join that row.

        Raises OSError if the file is gone or cannot be written.
        """
        cells = {column_name(name): repr(value) for name, value in values.items() if name != "step"}
        new_columns = [name for name in cells if name not in self._columns]
        if new_columns:
            self._add_columns(new_columns)
        if step > int(self._newest_row.get("step", -1)):
            self._newest_row = {"step": str(step)}
            self._newest_row_offset = self._private_copy.seek(0, os.SEEK_END)
        self._newest_row.update(cells)
        self._write_newest_row(self._private_copy)
        self._update_file(header_changed=bool(new_columns))

    def _update_file(self, header_changed: bool) -> None:
        """Writes the newest row to the file, or the whole private copy if that is not enough."""
        if not self.path.exists():
            time.sleep(_EDITOR_SAVE_SECONDS)
        with open(self.path, "r+b") as file:
            status = os.fstat(file.fileno())
            if (status.st_ino, status.st_size) != self._expected_inode_and_size:
                backup = self._set_aside(file)
                self._warn(
                    f"another program rewrote {display_path(self.path)}. "
                    f"It is put right, and that version is {backup}."
                )
            elif not header_changed:
                size = self._write_newest_row(file)
                self._expected_inode_and_size = (status.st_ino, size)
                return
        self._expected_inode_and_size = self._publish()

    def _load_existing_file(self, last_step: int | None) -> None:
        """Takes the rows up to `last_step` into the private copy, and sets the rest aside."""
        with open(self.path, "rb") as file, self._new_buffer() as later_rows:
            reader = RowReader(file)
            for column in reader.columns:
                if column and column not in self._columns:
                    self._columns.append(column)

            def rows_to_keep() -> Iterator[Row]:
                for row in reader:
                    if last_step is not None and int(row["step"]) <= last_step:
                        yield row
                    else:
                        later_rows.write(self._format_row(row))

            self._rebuild_private_copy(rows_to_keep())

            if reader.fault:
                backup = self._set_aside(file)
                self._warn(
                    f"{display_path(self.path)} cannot be read in full: {reader.fault}.\n"
                    f"It goes on with the rows that could be read. The file as it was is {backup}."
                )
            elif later_rows.tell() > 0:
                backup = self._set_aside(later_rows, header=format_line(self._columns))
                if last_step is None:
                    self._warn(
                        "with no checkpoint, the run begins again at step 0. "
                        f"Its earlier rows are in {backup}."
                    )

    def _add_columns(self, new_columns: list[str]) -> None:
        """Rewrites the private copy with more columns."""
        self._columns += new_columns
        self._private_copy.seek(0)
        self._rebuild_private_copy(RowReader(self._private_copy))

    def _new_buffer(self) -> IO[bytes]:
        folder = str(self.path.parent)
        return tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, prefix=".", dir=folder)

    def _new_private_copy(self) -> IO[bytes]:
        """Returns a buffer that holds the header and no rows."""
        buffer = self._new_buffer()
        buffer.write(format_line(self._columns))
        return buffer

    def _rebuild_private_copy(self, rows: Iterable[Row]) -> None:
        """Replaces the private copy with these rows, once all of them have been written."""
        private_copy = self._new_private_copy()
        for row in rows:
            self._newest_row = row
            self._newest_row_offset = private_copy.tell()
            private_copy.write(self._format_row(row))
        self._private_copy = private_copy

    def _format_row(self, row: Row) -> bytes:
        return format_line(row.get(column, "") for column in self._columns)

    def _write_newest_row(self, file: IO[bytes]) -> int:
        """Writes the newest row over its earlier version, and returns the file's new size."""
        file.seek(self._newest_row_offset)
        file.write(self._format_row(self._newest_row))
        file.truncate()
        return file.tell()

    def _publish(self) -> tuple[int, int]:
        """Replaces the file with the private copy, and returns its inode and its size."""
        self._private_copy.seek(0)
        with replacing(self.path) as file:
            shutil.copyfileobj(self._private_copy, file)
            inode = os.fstat(file.fileno()).st_ino
            size = file.tell()
        return inode, size

    def _set_aside(self, content: IO[bytes], header: bytes = b"") -> str:
        """Copies `content` to a new file in set-aside/, and returns that file's name."""
        folder = self.path.parent / SET_ASIDE
        folder.mkdir(exist_ok=True)
        target = unused_name(folder, "metrics-{}.csv")
        content.seek(0)
        with replacing(target) as file:
            file.write(header)
            shutil.copyfileobj(content, file)
        return display_path(target)
