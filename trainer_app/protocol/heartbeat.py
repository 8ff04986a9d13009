"""A rank's heartbeat and its stop request, in memory that it shares with its supervisor."""

import ctypes
import math
import mmap
import time
from enum import IntEnum


class Phase(IntEnum):
    """What a rank is doing.

    The phases are in the order in which a rank passes them, so the rank that the others wait for
    is the one furthest behind.
    """

    CONNECTING = 0
    STARTING = 1
    LOADING = 2
    FORWARD = 3
    BACKWARD = 4
    UPDATING = 5
    EVALUATING = 6
    GATHERING = 7
    AGREEING = 8
    SAVING = 9
    ENDING = 10


class Heartbeat(ctypes.Structure):
    """Tells the supervisor how far a rank has come, at the cost of a write to memory."""

    _fields_ = [
        ("beat", ctypes.c_double),  # when the rank last made progress
        ("timeout", ctypes.c_double),  # seconds that it may take until it next does
        ("microbatches", ctypes.c_int64),  # begun since this process started
        ("phase", ctypes.c_int64),
        ("step", ctypes.c_int64),  # steps done in the run
        ("samples", ctypes.c_int64),
        ("signal", ctypes.c_int64),  # a request to stop, from either side
        ("writing", ctypes.c_bool),  # a checkpoint is on its way to the disk
        ("waiting", ctypes.c_bool),  # for the other ranks, to agree on an exchange of shards
    ]

    @classmethod
    def shared(cls, descriptor: int = -1) -> "Heartbeat":
        """Returns a heartbeat that is shared with forks, and with all who map the same file."""
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))

    def mark(self, phase: Phase, timeout: float | None) -> None:
        """Records progress, and the seconds allowed until the next. None allows any time."""
        self.beat = time.monotonic()
        self.timeout = timeout or math.inf
        self.phase = phase

    @property
    def silence(self) -> float:
        """The seconds since the rank last made progress."""
        return float(time.monotonic() - self.beat)

    @property
    def overdue(self) -> bool:
        """Whether the rank has been silent for longer than it may."""
        return bool(self.silence > self.timeout)
