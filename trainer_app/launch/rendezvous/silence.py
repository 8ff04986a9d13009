"""Finds a node whose processes stand still. TCP does not, since its kernel still answers."""

import time

FROZEN_AFTER = 30.0  # seconds
_LONGEST_GAP = 2.0  # between two looks. A longer one means that this process stood still itself.


class Silence:
    """Counts the time for which a peer has said nothing, while this process was listening.

    So a job that is suspended as a whole, as by `scontrol suspend`, takes no node for frozen.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_look = time.monotonic()

    def end(self) -> None:
        """Notes that the peer has spoken."""
        self._seconds = 0.0
        self._last_look = time.monotonic()

    def is_too_long(self) -> bool:
        """Returns whether the peer counts as frozen. Call it about once a second, or more often."""
        now = time.monotonic()
        self._seconds += min(now - self._last_look, _LONGEST_GAP)
        self._last_look = now
        return self._seconds > FROZEN_AFTER
