"""Runs one side of a comparison, in processes and a folder of its own, and reads its clock."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import psutil
from commands import MAX_STEPS, TIMEOUT_SECONDS, environment


class Side:
    """A command, and the `settings` that work.py reads. It can be started many times."""

    def __init__(self, command: list[str], terminal: bool = False, **settings: Any) -> None:
        self.command = command
        self.terminal = terminal
        self.settings = settings

    @contextmanager
    def start(self) -> Iterator["RunningSide"]:
        """Starts the command in a new folder, and on exit ends it with all that it started."""
        with tempfile.TemporaryDirectory() as folder:
            running = RunningSide(self, Path(folder))
            try:
                yield running
            finally:
                running.kill()


class RunningSide:
    """The processes of a side that was started, and the times of its steps so far."""

    def __init__(self, side: Side, folder: Path) -> None:
        self._command = side.command
        self._output_path = folder / "output"
        # work.Clock maps the same file: the number of steps begun, and then when each began.
        self._clock = np.memmap(folder / "clock", np.float64, "w+", shape=MAX_STEPS + 1)
        self._suspended: list[psutil.Process] = []
        self.start_time = time.monotonic()
        with _open_output(self._output_path, side.terminal) as output:
            self._process = psutil.Popen(
                side.command,
                cwd=folder,
                env=environment(**side.settings),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self) -> str:
        """Returns what the side has printed so far."""
        return self._output_path.read_text(errors="replace")

    @property
    def step_times(self) -> np.ndarray:
        """Returns when each step so far began on rank 0."""
        steps = int(self._clock[0])
        return np.array(self._clock[1 : 1 + steps])

    def has_begun(self, steps: int) -> bool:
        """Returns whether so many steps have begun. Exits if the side has ended or timed out."""
        timed_out = time.monotonic() - self.start_time > TIMEOUT_SECONDS
        if self._process.poll() is not None or timed_out:
            command = " ".join(self._command)
            sys.exit(f"{command} failed after {len(self.step_times)} steps:\n{self.output}")
        return self._clock[0] >= steps

    def wait_for_steps(self, steps: int) -> np.ndarray:
        """Waits until so many steps have begun, and returns when each of them did."""
        while not self.has_begun(steps):
            time.sleep(0.05)
        return self.step_times[:steps]

    def wait_for_end(self) -> None:
        """Waits for a side that ends by itself, and exits if it fails."""
        if self._process.wait(TIMEOUT_SECONDS):
            sys.exit(f"{' '.join(self._command)} failed:\n{self.output}")

    def memory_mb(self) -> float:
        """Returns the proportional set size (PSS) of all the side's processes."""
        return sum(process.memory_full_info().pss for process in self._processes()) / 2**20

    def peak_memory_mb(self) -> float:
        """Returns the highest resident set size of any of its processes, with mapped files."""
        return _highest_peak_mb(self._processes())

    def largest_rank_mb(self) -> float:
        """Returns the same without the first process, whose size would hide a small rank's."""
        return _highest_peak_mb(self._processes()[1:])

    def watch_memory_mb(self) -> float:
        """Waits for the side to end. Returns its first process's peak plus its largest rank's."""
        first = rank = 0.0
        while self._process.poll() is None and time.monotonic() < self.start_time + TIMEOUT_SECONDS:
            first = max(first, _highest_peak_mb([self._process]))
            rank = max(rank, self.largest_rank_mb())
            time.sleep(0.005)
        self.wait_for_end()
        return first + rank

    def suspend(self) -> None:
        """Pauses all the side's processes.

        They are listed only the first time, because listing them later would disturb timed steps.
        """
        if not self._suspended:
            self._suspended = self._processes()
        _apply(psutil.Process.suspend, self._suspended)

    def resume(self) -> None:
        """Continues the processes that `suspend` paused."""
        _apply(psutil.Process.resume, self._suspended)

    def kill(self) -> None:
        """Ends all the side's processes."""
        _apply(psutil.Process.kill, self._processes())
        self._process.wait()

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self._process, *self._process.children(recursive=True)]
        return []


def _highest_peak_mb(processes: list[psutil.Process]) -> float:
    """Returns the highest resident set size of those of the processes that still run, or 0."""
    peaks = [0]
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks += map(int, re.findall(r"VmHWM:\s+(\d+)", status))
    return max(peaks) / 2**10


def _apply(action: Callable[[psutil.Process], None], processes: list[psutil.Process]) -> None:
    """Calls `action` on those of the processes that still exist."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _open_output(path: Path, terminal: bool) -> TextIO:
    """Opens `path` for writing or, with `terminal`, a terminal whose screen is copied to it."""
    if not terminal:
        return open(path, "w")
    screen_fd, program_fd = os.openpty()

    def copy_screen() -> None:
        with suppress(OSError), open(screen_fd, "rb", 0) as screen, open(path, "wb", 0) as file:
            shutil.copyfileobj(screen, file)

    threading.Thread(target=copy_screen, daemon=True).start()
    return open(program_fd, "w")
