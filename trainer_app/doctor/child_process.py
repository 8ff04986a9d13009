"""Runs a check that may hang or crash in a child process, so that the agent outlives it."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, TypeVar, cast

from trainer_app.launch import processes
from trainer_app.protocol import codec
from trainer_app.protocol.channel import Channel

T = TypeVar("T")


@dataclass(frozen=True)
class _Returned:
    """The message in which the child sends the function's value."""

    value: Any


def call_in_child(function: Callable[[], T], deadline: float, as_type: Any = Any) -> T | None:
    """Returns the function's value, or None if the child crashed or `deadline` came first.

    The value travels as JSON. Give `as_type` for one that is not plain JSON, such as a dataclass.
    """
    parent_end, child_end = socket.socketpair()
    with parent_end, child_end:
        child = processes.fork(lambda: Channel(child_end).send(_Returned(function())))
        child_end.close()  # so that the stream ends when the child does
        try:
            message = _receive(Channel(parent_end, _Returned), deadline)
        finally:
            processes.end(child)
    if message is None:
        return None
    return cast(T, codec.convert(message.value, as_type))


def _receive(channel: Channel, deadline: float) -> _Returned | None:
    while channel.open:
        time_left = max(0.0, deadline - time.monotonic())
        if not wait([channel.socket], time_left):
            break
        if messages := channel.receive():
            return messages[0]
    return None
