"""Whether the run folder could be written, and whether the nodes share it. No folder is made for that."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Marker:
    """A small file in the run folder, or in the nearest folder above it that exists."""

    folder: Path
    token: str

    def _place(self, writer: int) -> tuple[Path, str]:
        """The file, and the way from there to the run folder."""
        folder = self.folder.absolute()
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        return existing / f".doctor-{self.token}-{writer}", str(folder.relative_to(existing))

    def write(self, writer: int) -> str:
        """Returns what stood in the way, if anything did."""
        path, rest = self._place(writer)
        try:
            with open(path, "xb") as file:
                file.write(os.fsencode(rest))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            return f"{path.parent}: {error.strerror}"
        return ""

    def sees(self, writer: int) -> bool:
        path, rest = self._place(writer)
        with suppress(OSError):
            return path.read_bytes() == os.fsencode(rest)
        return False

    def remove(self, writer: int) -> None:
        with suppress(OSError):
            self._place(writer)[0].unlink()
