"""The one framing in which our processes talk, over a socket, a pipe or a standard stream.

A message is a dataclass. Its frame is one line: a marker, and then the message as JSON. The marker
tells it from whatever else shares the stream, such as the output of a login script under ssh.
"""

import json
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from trainer_app.protocol import codec

READ_SIZE = 2**16
_MARKER = "\x1etrainer_app "
_LONGEST_FRAME = 16 * 2**20


@dataclass(frozen=True)
class Noise:
    """Text on the stream that is not a frame."""

    text: str


@dataclass(frozen=True)
class BrokenFrame:
    """A frame that was cut short, or that holds no message which the reader accepts."""

    reason: str


def frame(message: object) -> str:
    """Returns the line that carries a message. It is all ASCII."""
    return f"{_MARKER}{codec.dumps(message)}\n"


class FrameReader:
    """Turns the bytes of a stream, in whatever pieces they come, back into messages."""

    def __init__(self, accepted: Any) -> None:
        """`accepted` is the class of the messages to expect, or a union of such classes."""
        self._classes = get_args(accepted)
        if isinstance(accepted, type):
            self._classes = (accepted,)
        self._unfinished_line = b""

    def feed(self, data: bytes) -> list[Any]:
        """Returns what the lines that `data` completes hold: messages, `Noise` or `BrokenFrame`."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        items: list[Any] = []
        for line in lines:
            text, marker, content = line.decode(errors="replace").partition(_MARKER)
            if text.strip():
                items.append(Noise(text.strip()))
            if marker:
                items.append(self._parse(content))
        if len(self._unfinished_line) >= _LONGEST_FRAME:
            self._unfinished_line = b""
            items.append(BrokenFrame("the line is too long"))
        return items

    def _parse(self, content: str) -> Any:
        try:
            return codec.convert_to_one_of(json.loads(content), self._classes)
        except (ValueError, RecursionError) as error:
            return BrokenFrame(str(error))


class Channel:
    """Sends and receives messages on a socket, which carries nothing else."""

    def __init__(self, connection: socket.socket, accepted: Any = None) -> None:
        """`accepted` is as for `FrameReader`. Leave it out on an end that only sends."""
        self.socket = connection
        self.open = True
        self.unreadable: Noise | BrokenFrame | None = None  # what it was closed for, if anything
        self._reader = FrameReader(accepted)

    def fileno(self) -> int:
        """Returns the socket's descriptor, so that a selector can wait for the channel."""
        return self.socket.fileno()

    def send(self, message: object) -> None:
        """Sends a message. It never raises for a peer that is gone, which `receive` notices."""
        with suppress(OSError):
            self.socket.sendall(frame(message).encode())

    def receive(self) -> list[Any]:
        """Reads once, and returns the messages that are complete.

        Call it when the socket is readable. The end of the stream clears `open`, and so does
        anything that is not an accepted message.
        """
        try:
            data = self.socket.recv(READ_SIZE)
        except OSError:
            data = b""
        self.open = bool(data)
        items = self._reader.feed(data)
        for item in items:
            if isinstance(item, Noise | BrokenFrame):
                self.open = False
                self.unreadable = item
                return []
        return items

    def close(self) -> None:
        """Closes the socket."""
        self.open = False
        self.socket.close()
