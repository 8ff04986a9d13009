"""What the user sees: lines, warnings, one progress bar and the outcome."""

import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TextIO

from trainer_app.config import secrets
from trainer_app.protocol.outcome import Outcome

_SECONDS_BETWEEN_PROGRESS_LINES = 10.0
_ERASE_LINE = "\r\x1b[K"
_TO_ASCII = str.maketrans("×·→", "x->")


@dataclass(frozen=True)
class Text:
    """A line or a warning of ours, or a piece of what a rank wrote to one of its streams."""

    kind: Literal["line", "warn", "stdout", "stderr"]
    text: str


@dataclass(frozen=True)
class Progress:
    """The state of the progress bar."""

    step: int
    total: int | None
    text: str


Event = Text | Progress


def _labelled(label: str, text: str) -> str:
    """Returns a warning or an error as it is shown: indented under its label, secrets masked."""
    prefix = f"{label}: "
    masked: str = secrets.mask(text)
    return prefix + masked.replace("\n", "\n" + " " * len(prefix)) + "\n"


class Console:
    """Writes events to a terminal, or to a file such as a log."""

    def __init__(self, out: TextIO | None = None, err: TextIO | None = None) -> None:
        """With only `out` given, warnings and errors go there too."""
        self.out = out or sys.stdout
        self.err = err or out or sys.stderr
        self._bar_is_shown = False  # on the last line of the terminal
        self._line_is_unfinished = False  # a rank's output has not ended with a newline
        self._bar_start_step: int | None = None
        self._bar_start_time = 0.0
        self._last_progress_line = -_SECONDS_BETWEEN_PROGRESS_LINES

    def line(self, text: str) -> None:
        """Shows a line."""
        self.show(Text("line", text))

    def warn(self, text: str) -> None:
        """Shows a warning."""
        self.show(Text("warn", text))

    def show(self, event: Event) -> None:
        """Shows any event. Subclasses override it to drop events, or to pass them on."""
        if isinstance(event, Progress):
            self._show_progress(event)
        else:
            self._show_text(event)

    def conclude(self, outcome: Outcome) -> None:
        """Shows an outcome's error and its closing lines."""
        if outcome.error and outcome.trace:
            self.show(Text("stderr", f"error: {secrets.mask(outcome.trace)}"))
        elif outcome.error:
            self.show(Text("stderr", _labelled("error", outcome.error)))
        if outcome.text:
            self.line(outcome.text)

    def note_folder(self, path: str) -> None:
        """Hears which folder the job has taken. Only a console that passes things on needs it."""

    def _show_text(self, event: Text) -> None:
        text = event.text
        if event.kind == "line":
            text += "\n"
        elif event.kind == "warn":
            text = _labelled("warning", text)
        if event.kind in ("warn", "stderr"):
            self._write(self.err, text)
        else:
            self._write(self.out, text)
        self._line_is_unfinished = not text.endswith("\n")

    def _write(self, stream: TextIO, text: str) -> None:
        """Writes in place of the progress bar, in characters that the stream can take."""
        with suppress(OSError):  # a closed terminal or a full log must not end the run
            if self._bar_is_shown:
                self._bar_is_shown = False
                self.out.write(_ERASE_LINE)
                self.out.flush()
            encoding = stream.encoding or "utf-8"
            if not encoding.lower().startswith("utf"):
                text = text.translate(_TO_ASCII)
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()

    def _show_progress(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._bar_start_step is None or progress.step < self._bar_start_step:
            self._bar_start_step = progress.step
            self._bar_start_time = now
        if not self.out.isatty():
            self._show_progress_line(progress, now)
        elif not self._line_is_unfinished:
            self._draw_bar(progress, self._bar_start_step, now - self._bar_start_time)

    def _show_progress_line(self, progress: Progress, now: float) -> None:
        """Stands in for the bar in a file: writes a line now and then, and at the last step."""
        is_due = now - self._last_progress_line >= _SECONDS_BETWEEN_PROGRESS_LINES
        if not is_due and progress.step != progress.total:
            return
        self._last_progress_line = now
        line = f"step {progress.step:,}"
        if progress.total:
            line += f" of {progress.total:,}"
        if progress.text:
            line += f" · {progress.text}"
        self.line(line)

    def _draw_bar(self, progress: Progress, start_step: int, elapsed: float) -> None:
        from tqdm import tqdm

        if progress.total:
            bar_format = "step {n:,} of {total:,} |{bar:20}| {remaining} left"
        else:
            bar_format = "step {n:,} · {elapsed}"
        meter = tqdm.format_meter(
            progress.step, progress.total or 0, elapsed, bar_format=bar_format, initial=start_step
        )
        width = shutil.get_terminal_size().columns - 1
        self._write(self.out, f"{meter} · {progress.text}"[:width])
        self._bar_is_shown = True


class QuietConsole(Console):
    """Shows nothing, or only the final error. It suits every agent but the first.

    The ranks of those agents speak in their logs.
    """

    def __init__(self, errors: bool = False) -> None:
        super().__init__()
        self.errors = errors

    def mute(self) -> None:
        """Leaves out the final error too."""
        self.errors = False

    def show(self, event: Event) -> None:
        """Drops the event."""

    def conclude(self, outcome: Outcome) -> None:
        """Shows the error without its traceback, if this console shows errors."""
        if self.errors and outcome.error:
            self._write(self.err, _labelled("error", outcome.error))
