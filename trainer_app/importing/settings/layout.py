"""Reads the source's devices, nodes and accumulation."""

from dataclasses import dataclass
from typing import Any

from trainer_app.config.kinds import COUNT, DEVICES
from trainer_app.errors import Refused
from trainer_app.importing.experiment import Experiment
from trainer_app.importing.tree import Key, dotted


@dataclass(frozen=True)
class Layout:
    """The layout that the source trains on.

    Attributes:
        counts: The numbers of `devices`, `num_nodes` and `accumulate_grad_batches`.
        keys: Where the source sets each of those, after following references.
        takes_all_devices: Whether the source leaves the number of devices to the machine.
    """

    counts: dict[str, int]
    keys: dict[str, Key]
    takes_all_devices: bool

    @property
    def ranks(self) -> int:
        """Devices times nodes."""
        return self.counts["devices"] * self.counts["num_nodes"]

    @property
    def accumulation(self) -> int:
        """The batches in a step, on each rank."""
        return self.counts["accumulate_grad_batches"]


def read(experiment: Experiment, trainer: Key | None) -> Layout:
    """Returns the layout, and sets `trainer.devices` and `trainer.num_nodes` where above 1."""
    counts = {"devices": 1, "num_nodes": 1, "accumulate_grad_batches": 1}
    keys = {}
    takes_all_devices = True
    for name, role in [*zip(counts, counts, strict=True), ("gpus", "devices")]:
        key = (*(trainer or ()), name)
        if trainer is None or not experiment.source.has(key):
            continue
        origin = experiment.source.origin(key)
        experiment.layout_keys += [key, origin]
        experiment.account_for(key)
        experiment.account_for(origin)
        value = experiment.value(key)
        if not value:
            continue
        keys[role] = origin
        if role != "devices":
            counts[role] = _count(value, key)
        elif (devices := _devices(experiment, value, key)) is not None:
            counts[role] = devices
            takes_all_devices = False
        else:
            experiment.source.set(origin, 1)  # for the arithmetic that reads it

    for name in ("devices", "num_nodes"):
        if counts[name] > 1:
            experiment.set(("trainer", name), counts[name])
    is_on_cpu = trainer and experiment.source.get((*trainer, "accelerator")) == "cpu"
    return Layout(counts, keys, takes_all_devices and not is_on_cpu)


def _count(value: Any, key: Key) -> int:
    if not COUNT.accepts(value):
        raise Refused(
            f"{dotted(key)} is {value}, from which no global batch follows.\n"
            f"Add a whole number to this command: {dotted(key)}=1."
        )
    return COUNT.read(value)


def _devices(experiment: Experiment, value: Any, key: Key) -> int | None:
    """Returns the number of devices, or None for all that the machine has."""
    if not DEVICES.accepts(value):
        return _count(value, key)
    devices = DEVICES.read(value)
    if isinstance(devices, list):
        experiment.notes.change(
            f"{dotted(key)} is a count, {len(devices)}: choose GPUs with CUDA_VISIBLE_DEVICES"
        )
        return len(devices)
    if devices == "auto":
        return None
    return devices
