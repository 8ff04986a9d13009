"""The plan: what a run will do, as plan.json and as the first lines that it prints."""

from dataclasses import dataclass, field
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.phrases import count
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.plan.whole_batches import AnyBatch

FORMAT_VERSION = 1
_LAUNCHER_DESCRIPTIONS = {
    "local": "on this machine",
    "rehearsal": "every node on this machine",
    "manual": "each node started by hand",
    "env": "started by RANK and WORLD_SIZE",
}
_LABEL_WIDTH = 8


@dataclass
class Plan:
    """What a run will do. None stands for what only the data or the hardware can tell.

    Attributes:
        launcher: What starts the job, as `Topology.launcher` names it.
        nodes: The number of nodes.
        devices: The number of devices on each node.
        batch: The global batch and its split.
        workers: The DataLoader workers of each rank, by split.
        undecided_split: Whether memory has yet to say how many microbatches a step takes.
        backend: The backend of torch.distributed.
        rows: Further rows to print, each a label and a text.
        planned_ranks: The ranks before any node was lost, if the job has launcher.min_nodes.
        lost_nodes: The nodes that the run has lost and gone on without.
        sharded_within: `job` or `node`, with trainer.strategy=fsdp.
    """

    launcher: str
    nodes: int | None
    devices: int | None
    batch: AnyBatch | None
    workers: dict[str, int | None]
    undecided_split: bool = False
    backend: str | None = None
    rows: list[tuple[str, str]] = field(default_factory=list)
    planned_ranks: int | None = None
    lost_nodes: list[LostNode] = field(default_factory=list)
    sharded_within: str | None = None

    @property
    def world(self) -> int | None:
        """The number of ranks."""
        if self.nodes and self.devices:
            return self.nodes * self.devices
        return None

    def as_json(self) -> dict[str, Any]:
        """Returns the entries of plan.json."""
        content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "num_nodes": self.nodes,
            "devices": self.devices,
            "world_size": self.world,
            "global_batch_size": None,
            "per_device_batch_size": None,
            "accumulate_grad_batches": None,
            "num_workers": self.workers,
            "launcher": self.launcher,
        }
        if self.batch:
            content["global_batch_size"] = self.batch.size
        if self.batch and not self.undecided_split:
            content["per_device_batch_size"] = self.batch.micro
            content["accumulate_grad_batches"] = self.batch.accumulation
        if self.batch and (self.batch.fixed or self.batch.size is None):
            content["microbatches_per_step"] = self.batch.microbatches
        if self.sharded_within:
            content["strategy"] = "fsdp"
            content["shard_within"] = self.sharded_within
        if self.planned_ranks:
            content["planned_ranks"] = self.planned_ranks
        if self.lost_nodes:
            content["lost_nodes"] = [node.as_json() for node in self.lost_nodes]
        return content

    def as_text(self) -> str:
        """Returns the table that a run prints before it starts."""
        return table([("layout", self.layout()), ("batch", self._describe_batch()), *self.rows])

    def layout(self) -> str:
        """Returns one line on the nodes, the devices, the strategy and the launcher."""
        nodes = _count_or_auto(self.nodes, "node")
        devices = _count_or_auto(self.devices, "device")
        ranks = _count_or_auto(self.world, "rank")
        strategy = self._describe_strategy()
        launcher = _LAUNCHER_DESCRIPTIONS.get(self.launcher, f"started by {self.launcher}")
        return f"{nodes} × {devices} = {ranks} · {strategy} · {launcher}"

    def _describe_strategy(self) -> str:
        if self.world == 1:
            return "one process"
        name = "ddp"
        if self.sharded_within == "job":
            name = "fsdp"
        elif self.sharded_within == "node" and self.devices != 1:
            name = "fsdp within each node"
        return f"{name} over {self.backend or 'auto'}"

    def _describe_batch(self) -> str:
        if self.batch is None:
            return "auto"
        if not self.undecided_split or self.batch.size is None:
            return self.batch.describe()
        ranks = count(self.batch.world, "rank")
        return (
            f"{self.batch.size:,} per step = {ranks} × auto microbatches: as few as fit in memory"
        )


def table(rows: list[tuple[str, str]]) -> str:
    """Returns labels and texts as two columns. The later lines of a text are indented to match."""
    indent = " " * (_LABEL_WIDTH + 1)
    lines = []
    for label, text in rows:
        indented_text = text.replace("\n", "\n" + indent)
        lines.append(f"{label:<{_LABEL_WIDTH}} {indented_text}")
    return "\n".join(lines)


def stated_workers(config: Config) -> dict[str, int | None]:
    """Returns `data.num_workers` by split, with None where it is auto."""
    workers: dict[str, int | None] = {}
    for split in ("train", "val", "test"):
        number = config.data.num_workers[split]
        workers[split] = None if number == "auto" else number
    return workers


def describe_length(config: Config) -> str:
    """Returns the run's limits in words, such as "200 steps or 3 epochs"."""
    max_steps, max_epochs = config.length
    limits = []
    if max_steps:
        limits.append(count(max_steps, "step"))
    if max_epochs:
        limits.append(count(max_epochs, "epoch"))
    return " or ".join(limits) or "until stopped"


def _count_or_auto(number: int | None, noun: str) -> str:
    if number:
        return count(number, noun)
    return f"auto {noun}s"
