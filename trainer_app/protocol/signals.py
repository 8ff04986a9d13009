"""Signals that ask a job to stop."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
REQUEUE = (signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class Interrupted(BaseException):
    """A signal came while there was nothing to save."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def handled(
    handler: Callable[[int], None], numbers: tuple[signal.Signals, ...] = STOP
) -> Iterator[None]:
    """Calls `handler` with the number of each signal that comes during the block.

    Under nohup, SIGHUP stays ignored. Outside the main thread, which gets no signals, it does
    nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    previous_handlers = {}
    for number in numbers:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue
        previous_handlers[number] = signal.signal(number, lambda caught, _: handler(caught))
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def blocked() -> Iterator[None]:
    """Holds the stop signals back. A process that is forked meanwhile inherits the block."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def unblock() -> None:
    """Lets the stop signals through, in a process that was started with them blocked."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)


class StopRequests:
    """Records what this process was asked by signal. `record` is the signal handler."""

    def __init__(self, interrupts: bool = True) -> None:
        """With `interrupts`, a signal raises `Interrupted`, until `stop_interrupting` is called."""
        self.number = 0  # of the latest signal
        self.at_once = False  # Ctrl-C came after another request
        self._interrupts = interrupts

    def stop_interrupting(self) -> None:
        """Only records signals from here on, because there is work to save or to finish."""
        self._interrupts = False

    def record(self, number: int) -> None:
        """Takes in a signal."""
        if number == signal.SIGINT and self.number:
            self.at_once = True
        self.number = number
        # A job that is about to be requeued goes on to its first step, or it might never make one.
        if self._interrupts and number not in REQUEUE:
            self._interrupts = False
            raise Interrupted(number)


def name(number: int) -> str:
    """Returns a signal's name, such as SIGTERM."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def can_die_with_parent() -> bool:
    """Returns whether `die_with_parent` does anything here. It needs Linux."""
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "prctl")


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, where the kernel can."""
    if can_die_with_parent():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
