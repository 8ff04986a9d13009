"""What the user sees: lines, warnings, one progress bar and the outcome."""

import shutil
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

from trainer_app.config import secrets
from trainer_app.protocol import codec
from trainer_app.protocol.outcome import Outcome

EVENT = "\x1etrainer_app "
_LINE_EVERY = 10.0
_PLAIN = str.maketrans("×·→", "x->")


def labelled(label: str, text: str) -> str:
    """A warning or an error as it is shown: indented under its label, with secrets masked."""
    masked: str = secrets.mask(text)
    return f"{label}: " + masked.replace("\n", "\n" + " " * (len(label) + 2)) + "\n"


class Console:
    """Events are `line`, `warn`, `stdout` and `stderr` with a text, and `progress` with step, total and text."""

    def __init__(self, out: TextIO | None = None, err: TextIO | None = None) -> None:
        self.out, self.err = out or sys.stdout, err or out or sys.stderr
        self._bar = False  # one is on the last line of the terminal
        self._mid_line = False  # a rank's output is
        self._first: tuple[float, int] | None = None
        self._last_line = -_LINE_EVERY

    def line(self, text: str) -> None:
        self.show("line", text)

    def warn(self, text: str) -> None:
        self.show("warn", text)

    def show(self, kind: str, content: Any) -> None:
        if kind == "progress":
            self._progress(**content)
            return
        text = (
            content + "\n"
            if kind == "line"
            else labelled("warning", content)
            if kind == "warn"
            else content
        )
        self._write(self.err if kind in ("warn", "stderr") else self.out, text)
        self._mid_line = not text.endswith("\n")

    def conclude(self, outcome: Outcome) -> None:
        if outcome.error and outcome.trace:
            self.show("stderr", f"error: {secrets.mask(outcome.trace)}")
        elif outcome.error:
            self.show("stderr", labelled("error", outcome.error))
        if outcome.text:
            self.line(outcome.text)

    def _write(self, stream: TextIO, text: str) -> None:
        with suppress(OSError):  # a closed terminal or a full log must not end the run
            if self._bar:
                self._bar = False
                self.out.write("\r\x1b[K")
                self.out.flush()
            encoding = stream.encoding or "utf-8"
            text = text if encoding.lower().startswith("utf") else text.translate(_PLAIN)
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()

    def _progress(self, step: int, total: int | None, text: str) -> None:
        now = time.monotonic()
        if self._first is None or step < self._first[1]:
            self._first = now, step
        if not self.out.isatty():
            if now - self._last_line >= _LINE_EVERY or step == total:
                self._last_line = now
                self.line(
                    f"step {step:,}" + (f" of {total:,}" if total else "") + (text and f" · {text}")
                )
        elif not self._mid_line:
            from tqdm import tqdm

            shape = (
                "step {n:,} of {total:,} |{bar:20}| {remaining} left"
                if total
                else "step {n:,} · {elapsed}"
            )
            meter = tqdm.format_meter(
                step, total or 0, now - self._first[0], bar_format=shape, initial=self._first[1]
            )
            self._write(self.out, f"{meter} · {text}"[: shutil.get_terminal_size().columns - 1])
            self._bar = True


class Quiet(Console):
    """For an agent other than the first, whose ranks speak in their logs."""

    def __init__(self, errors: bool = False) -> None:
        super().__init__()
        self.errors = errors

    def show(self, kind: str, content: Any) -> None:
        pass

    def conclude(self, outcome: Outcome) -> None:
        if self.errors and outcome.error:
            self._write(self.err, labelled("error", outcome.error))


class Relay(Console):
    """Passes events to the process that started this node through ssh or srun."""

    def show(self, kind: str, content: Any) -> None:
        self._write(self.out, EVENT + codec.dumps([kind, content]) + "\n")

    def conclude(self, outcome: Outcome) -> None:
        self.show("outcome", outcome)


class BriefRelay(Relay):
    """For the other nodes, which pass on only their outcome. It is short, since srun splits long lines."""

    def show(self, kind: str, content: Any) -> None:
        pass

    def conclude(self, outcome: Outcome) -> None:
        brief = Outcome(
            outcome.status,
            outcome.error and outcome.error[:600],
            outcome.cause,
            signal=outcome.signal,
        )
        self._write(self.err, EVENT + codec.dumps(["outcome", brief]) + "\n")
