"""The plan: what a run will do, as plan.json and as the first lines that it prints."""

from dataclasses import dataclass, field
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.plan.batch import Batch, count

FORMAT_VERSION = 1
_STARTED = {
    "local": "on this machine",
    "rehearsal": "every node on this machine",
    "manual": "each node started by hand",
    "env": "started by RANK and WORLD_SIZE",
}


@dataclass
class Plan:
    """None stands for what only the data or the hardware can tell."""

    launcher: str
    nodes: int | None
    devices: int | None
    batch: Batch | None
    workers: dict[str, int | None]
    undecided_split: bool = False  # memory has yet to say how many microbatches
    backend: str | None = None
    rows: list[tuple[str, str]] = field(default_factory=list)

    @property
    def world(self) -> int | None:
        return self.nodes * self.devices if self.nodes and self.devices else None

    def as_json(self) -> dict[str, Any]:
        split = None if self.undecided_split else self.batch
        return {
            "format_version": FORMAT_VERSION,
            "num_nodes": self.nodes,
            "devices": self.devices,
            "world_size": self.world,
            "global_batch_size": self.batch and self.batch.size,
            "per_device_batch_size": split and split.micro,
            "accumulate_grad_batches": split and split.accumulation,
            "num_workers": self.workers,
            "launcher": self.launcher,
        }

    def layout(self) -> str:
        nodes, devices, world = (
            count(number, noun) if number else f"auto {noun}s"
            for number, noun in (
                (self.nodes, "node"),
                (self.devices, "device"),
                (self.world, "rank"),
            )
        )
        how = f"ddp over {self.backend or 'auto'}" if self.world != 1 else "one process"
        return f"{nodes} × {devices} = {world} · {how} · {_STARTED.get(self.launcher, f'started by {self.launcher}')}"

    def as_text(self) -> str:
        batch = self.batch.describe() if self.batch else "auto"
        if self.batch and self.undecided_split:
            ranks = count(self.batch.world, "rank")
            batch = f"{self.batch.size:,} per step = {ranks} × auto microbatches: as few as fit in memory"
        return table([("layout", self.layout()), ("batch", batch), *self.rows])


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<8} " + text.replace("\n", "\n" + " " * 9) for label, text in rows)


def stated_workers(config: Config) -> dict[str, int | None]:
    stated = config.data.num_workers
    return {
        split: None if (number := stated[split]) == "auto" else int(number)
        for split in ("train", "val", "test")
    }


def describe_length(config: Config) -> str:
    steps, epochs = config.length
    limits = [
        count(number, noun) for number, noun in ((steps, "step"), (epochs, "epoch")) if number
    ]
    return " or ".join(limits) or "until stopped"
