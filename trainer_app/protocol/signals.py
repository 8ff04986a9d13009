"""Signals that ask a job to stop."""

import ctypes
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
REQUEUE = (signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class Interrupted(BaseException):
    """A signal came while there was nothing to save."""


@contextmanager
def handled(
    handler: Callable[[int], None], numbers: tuple[signal.Signals, ...] = STOP
) -> Iterator[None]:
    """SIGHUP stays ignored under nohup."""
    wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def blocked() -> Iterator[None]:
    """Holds the signals back. A process forked meanwhile never gets them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Requests:
    """What this process was asked by signal."""

    def __init__(self, patient: bool = False) -> None:
        self.number = 0
        self.at_once = False
        self.patient = patient  # whether there is work to save

    def note(self, number: int) -> None:
        self.at_once |= number == signal.SIGINT and self.number != 0
        self.number = number
        # A job about to be requeued goes on to its first step, or it might never make one.
        if not self.patient and number not in REQUEUE:
            self.patient = True
            raise Interrupted(number)


def name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
