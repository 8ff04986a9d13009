"""A rank's heartbeat and its stop request, in memory that it shares with its supervisor."""

import ctypes
import math
import mmap
import time
from enum import IntEnum


class Phase(IntEnum):
    """In the order in which a rank passes them, so that the rank that others wait for is the furthest behind."""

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
    _fields_ = [
        ("beat", ctypes.c_double),  # when the rank last made progress
        ("allowed", ctypes.c_double),  # seconds that it may take until the next
        ("turn", ctypes.c_int64),  # microbatches begun in this start
        ("phase", ctypes.c_int64),
        ("step", ctypes.c_int64),  # steps done in the run
        ("samples", ctypes.c_int64),
        ("signal", ctypes.c_int64),  # a request to stop, from either side
        ("writing", ctypes.c_bool),  # a checkpoint is on its way to the disk
    ]

    @classmethod
    def shared(cls, allowed: float) -> "Heartbeat":
        heartbeat = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        heartbeat.mark(Phase.CONNECTING, allowed)
        return heartbeat

    def mark(self, phase: Phase, allowed: float | None) -> None:
        self.beat, self.allowed, self.phase = time.monotonic(), allowed or math.inf, phase

    @property
    def silence(self) -> float:
        return float(time.monotonic() - self.beat)
