"""All that a rank is told, and its ways of answering."""

from dataclasses import dataclass
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.heartbeat import Heartbeat, Phase

SLOW = 10  # set-up, compiling, validation batches and saves may take this many times trainer.hang_timeout


@dataclass(frozen=True)
class Place:
    rank: int
    local_rank: int
    node: int
    nodes: int
    devices: int
    gpu: int | None
    cores: int  # this rank's share
    launcher: str
    address: str  # of the store, which rank 0 serves
    port: int
    listener: int | None  # rank 0's descriptor for it

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices


@dataclass
class Rank:
    place: Place
    config: Config
    heartbeat: Heartbeat
    channel: Channel
    begun: bool = False  # from here on, bad input is a failure and no longer a refusal

    def mark(self, phase: Phase, slow: bool = False) -> None:
        """Reports progress."""
        timeout = self.config.trainer.hang_timeout
        self.heartbeat.mark(phase, timeout and timeout * (SLOW if slow else 1))

    def tell(self, kind: str, content: Any) -> None:
        """A console event, or `facts` that are to outlast a crash. Only rank 0 is heard."""
        if self.place.rank == 0:
            self.channel.send(kind=kind, content=content)

    def warn(self, text: str) -> None:
        self.tell("warn", text)
