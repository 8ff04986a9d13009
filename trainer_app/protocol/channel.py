"""Messages as lines of JSON on a socket. Nothing that arrives from the network is unpickled."""

import json
import socket
from contextlib import suppress
from typing import Any

from trainer_app.protocol import codec

Message = dict[str, Any]
_LONGEST = 16 * 2**20


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.open = True
        self._pending = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, **message: Any) -> None:
        """A peer that is gone shows up in `receive`."""
        with suppress(OSError):
            self.socket.sendall(codec.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """Reads once, so call it when the socket is readable. The end of the stream, or noise, clears `open`."""
        try:
            data = self.socket.recv(2**16)
            *lines, self._pending = (self._pending + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError):
            data, messages = b"", []
        self.open = (
            bool(data)
            and len(self._pending) < _LONGEST
            and all(isinstance(m, dict) for m in messages)
        )
        return messages if self.open else []

    def close(self) -> None:
        self.open = False
        self.socket.close()
