"""One ssh or srun process, through which agents are started and heard."""

import os
import subprocess
from collections import deque
from contextlib import suppress
from typing import IO, cast

from trainer_app.launch.starters.remote_agent import (
    AgentEnded,
    FolderTaken,
    ForwardedSignal,
    FromAgent,
    KeepAlive,
    Orders,
)
from trainer_app.protocol.channel import READ_SIZE, FrameReader, Noise, frame
from trainer_app.protocol.console import Console, Progress, Text
from trainer_app.protocol.outcome import Outcome

_KEPT_LINES = 20


class Connection:
    """Starts the process, and keeps what the agents behind it have said."""

    def __init__(
        self, name: str, command: list[str], orders: Orders, env: dict[str, str] | None = None
    ) -> None:
        self.index = orders.index  # of its one agent; None for an srun that leads to all
        self.outcomes: dict[int, Outcome] = {}  # of the agents that have ended
        self.cut_off: dict[int, Outcome] = {}  # those of agents that could no longer hear us
        self.folder: str | None = None  # the job's, once agent 0 has told it
        self._name = name
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env or dict(os.environ),
            start_new_session=True,
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        stdout = cast(IO[bytes], self._process.stdout).fileno()
        stderr = cast(IO[bytes], self._process.stderr).fileno()
        self._readers = {stdout: FrameReader(FromAgent), stderr: FrameReader(FromAgent)}
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)  # of what was not a message
        self.send(orders)

    @property
    def open_descriptors(self) -> list[int]:
        """The output streams that have not ended yet."""
        return list(self._readers)

    @property
    def is_broken(self) -> bool:
        """Whether the process has gone without any agent saying how it ended."""
        return not (self._readers or self.outcomes or self.cut_off)

    def send(self, message: Orders | ForwardedSignal | KeepAlive) -> None:
        """Sends a message to the agents, unless they are gone."""
        with suppress(OSError):
            self._stdin.write(frame(message).encode())
            self._stdin.flush()

    def read(self, descriptor: int, console: Console) -> None:
        """Reads from a stream that is readable, and shows the events in it."""
        data = os.read(descriptor, READ_SIZE)
        reader = self._readers[descriptor]
        if not data:
            del self._readers[descriptor]
            data = b"\n"  # completes a last line
        for item in reader.feed(data):
            match item:
                case Text() | Progress():
                    console.show(item)
                case FolderTaken():
                    self.folder = item.path
                case AgentEnded(is_cut_off=True):
                    self.cut_off[item.index] = item.outcome
                case AgentEnded():
                    self.outcomes[item.index] = item.outcome
                case Noise():
                    self._last_lines.append(item.text)

    def failure(self, all_had_joined: bool) -> Outcome:
        """Returns the outcome for a connection that is broken, with what ssh or srun said of it."""
        output = "\n".join(self._last_lines) or f"exit status {self._process.wait()}"
        error = f"{self._name} could not be reached or was lost:\n{output}"
        if not all_had_joined:
            error += (
                "\nEach node needs this Python and this directory at the same paths; "
                "ssh must log in without a prompt."
            )
        return Outcome("failed", error, "lost")

    def close(self) -> None:
        """Kills the process, which cuts its agents' lifeline."""
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()
