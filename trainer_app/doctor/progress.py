"""What a rank tells its agent about the trial all-reduce."""

from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["importing", "connecting", "reducing", "timing", "done"]

STUCK_SECONDS = 90.0  # a rank that spends this long in one stage is not waited for


@dataclass(frozen=True)
class LinkSpeed:
    """How fast one node sends to a neighbour."""

    sender: int
    receiver: int
    bytes_per_second: float


@dataclass(frozen=True)
class Bandwidth:
    """A speed, and the size in bytes of the tensor that it was measured with."""

    bytes_per_second: float
    size: int


@dataclass(frozen=True)
class RankProgress:
    """How far a rank came, and what it had measured by then."""

    stage: Stage = "importing"
    seconds_in_stage: float = 0.0
    error: str | None = None
    backend: str = ""
    world_size: int = 0
    latency: float | None = None  # seconds
    links: list[LinkSpeed] = field(default_factory=list)
    bus_bandwidth: Bandwidth | None = None
