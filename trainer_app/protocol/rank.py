"""All that a rank is told, and its ways of answering."""

from dataclasses import dataclass
from typing import Protocol

from trainer_app.config.schema import Config
from trainer_app.protocol import messages
from trainer_app.protocol.console import Event, Progress, Text
from trainer_app.protocol.heartbeat import Heartbeat, Phase

# Set-up, compiling, validation batches and saves may take this many times trainer.hang_timeout.
SLOW = 10


@dataclass(frozen=True)
class Place:
    """Where a rank stands in its job, and what it has to work with."""

    rank: int
    local_rank: int
    node: int
    nodes: int
    devices: int  # per node
    gpu: int | None
    cores: int  # this rank's share
    launcher: str
    address: str  # of the store, which rank 0 serves
    port: int
    listener: int | None  # rank 0's descriptor of the store's listening socket
    gpu_kind: str = "cuda"  # or mps or xpu; it means nothing without a `gpu`

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.nodes * self.devices


class Listener(Protocol):
    """What a rank speaks to: the channel to its agent, or the agent's own output."""

    def send(self, message: Event | messages.Report) -> None:
        """Passes a message on."""


class Rank:
    """What an entry function gets in a rank's process.

    Every rank may call every method. Of what they show, warn and report, only rank 0's is heard.
    """

    def __init__(
        self, place: Place, config: Config, heartbeat: Heartbeat, channel: Listener
    ) -> None:
        self.place = place
        self.config = config
        self.heartbeat = heartbeat
        self._channel = channel
        self._begun = False

    @property
    def begun(self) -> bool:
        """Whether `begin` has been called."""
        return self._begun

    def begin(self) -> None:
        """Notes that the work has begun, so that from here on a `Refused` counts as a failure."""
        self._begun = True

    def mark(self, phase: Phase, slow: bool = False) -> None:
        """Records progress. With `slow`, the next may take longer than trainer.hang_timeout."""
        timeout = self.config.trainer.hang_timeout
        if timeout and slow:
            timeout *= SLOW
        self.heartbeat.mark(phase, timeout)

    def show(self, text: str) -> None:
        """Shows a line on the user's console."""
        self._send(Text("line", text))

    def warn(self, text: str) -> None:
        """Shows a warning on the user's console."""
        self._send(Text("warn", text))

    def show_progress(self, step: int, total: int | None, text: str) -> None:
        """Moves the progress bar. `total` is None where the length is not known."""
        self._send(Progress(step, total, text))

    def report(self, message: messages.Report) -> None:
        """Tells the supervisor something that is to outlast a crash of this process."""
        self._send(message)

    def _send(self, message: Event | messages.Report) -> None:
        if self.place.rank == 0:
            self._channel.send(message)
